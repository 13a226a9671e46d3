"""A dataset as a stage sees it: a slice of an index, with its classes numbered as the model numbers them."""

import functools
import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError
from vitrail.pipeline.index.captions import Captions
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.index.targets import Targets
from vitrail.pipeline.numbering import Names, label_map, union_of_names
from vitrail.pipeline.sampling.left_out import SkippedPositions
from vitrail.pipeline.sampling.masks import Masked, SampleMask
from vitrail.pipeline.sampling.slices import CHUNK, POSITION, Blocks, Chosen, Hashed
from vitrail.pipeline.sources.captions import TEXT


@dataclass(frozen=True)
class Dataset:
    """A slice of an index, with a numbering of its classes.

    A position counts the slice's samples in stored order, and an id counts the whole index's.
    """

    name: str
    index: Index
    slice: tuple[float, float] = (0, 1)
    read_run: int | None = None
    label_map: tuple[int, ...] | None = None  # the index's label -> ours
    numbering: tuple[int, Names] | None = None  # the class count and names, where they are not the index's
    slice_by: str = POSITION
    limit: int | None = None
    masks: tuple[SampleMask, ...] = ()  # of its `only`, `except` and `where`, or of the stage that made it
    origin: str | None = None  # for a stage's dataset, the job's dataset whose index it shares
    keep_seen: bool = False  # whether images that the network was trained on are scored all the same
    bit_depth: int | None = None  # the bits that deep images really use; None takes the file's
    left_out: SkippedPositions | None = None  # the samples of the slice that are not scored, since they were trained on
    leave_one_out: bool = False  # whether a probe is fitted to some of these images, and must not use one on itself
    captions: Captions | None = None  # only for a stage that reads them
    targets: Targets | None = None  # the numbers to regress

    def __post_init__(self) -> None:
        if not 0 <= self.slice[0] < self.slice[1] <= 1:
            raise UserError(f"datasets.{self.name}.slice is {list(self.slice)}: it needs 0 <= start < end <= 1.")
        if self.read_run is not None and self.read_run < 1:
            raise UserError(f"datasets.{self.name}.read_run is {self.read_run}: it must be at least 1.")
        try:
            samples = self.samples
        except UserError as error:
            key = "" if self.masks else ".slice_by"
            raise UserError(f"datasets.{self.name}{key}: {error}") from None
        if not samples and self.masks:
            raise UserError(f"datasets.{self.name}: its `only`, `except` or `where` leaves no sample of its slice.")
        if not samples:
            groups = "" if self.slice_by == POSITION else ", or slice by something that takes more values"
            raise UserError(
                f"datasets.{self.name}.slice {list(self.slice)} keeps none of {self.index.samples} samples. "
                f"Widen it{groups}."
            )

    @functools.cached_property
    def subset(self) -> Blocks | Chosen:
        """The subset of the index: its slice, less what a mask leaves out."""
        version = self.index.manifest["check"]
        limit = None if self.masks else self.limit  # with masks, the limit counts the samples that they keep
        sliced: Blocks | Chosen
        if self.slice_by == POSITION or (self.slice == (0, 1) and not limit):
            sliced = Blocks.of(self.index.samples, self._bounds)
        else:
            sliced = Hashed(self.index, version, limit, self.slice_by, self.slice)
        return Masked(self.index, version, self.limit, sliced, self.masks) if self.masks else sliced

    @property
    def _bounds(self) -> tuple[float, float]:
        (start, end), total = self.slice, self.index.samples
        if self.limit and self.slice_by == POSITION and not self.masks:
            end = min(end, (round(start * total) + self.limit) / total)
        return start, end

    @functools.cached_property
    def samples(self) -> int:
        """The number of samples in the slice, less those that are left out."""
        return self.subset.samples - (self.left_out.count if self.left_out else 0)

    @property
    def labelled(self) -> bool:
        """Whether the samples have labels."""
        return self.index.classes > 0

    @property
    def multi_label(self) -> bool:
        """Whether a sample may have several labels."""
        return self.index.multi_label

    def expect_labels(self) -> None:
        """Raise UserError if the dataset has no labels."""
        if not self.labelled and self.targets:
            raise UserError(
                f"Dataset {self.name} has a `target` and no labels, and this stage needs labels. Learn the target with "
                "`objective: regress`."
            )
        if not self.labelled and TEXT in self.index.manifest["fields"]:
            raise UserError(
                f"Dataset {self.name} has captions and no labels, and this stage needs labels. Learn from the captions "
                "with `objective: siglip`, or name the field that holds the class: `label: txt` or `json:<field>`."
            )
        if not self.labelled:
            raise UserError(
                f"Dataset {self.name} has no labels (`label: none`), and this stage needs them. Give it labels, or "
                "use it where none are needed."
            )

    def expect_targets(self) -> Targets:
        """Return the numbers to regress, or raise UserError if there are none."""
        if not self.targets:
            raise UserError(f"Dataset {self.name} needs the key `target`: a column of `labels`, or json:<field>.")
        return self.targets

    def with_targets_as(self, count: int, names: Names) -> "Dataset":
        """Return this dataset with its targets in a network's order. A lone target may have any name."""
        own = self.expect_targets()
        if len(own.names) != count or (count > 1 and names and set(names) != set(own.names)):
            wanted = ", ".join(names) if names else f"{count} of them"
            raise UserError(f"Dataset {self.name} has the targets {', '.join(own.names)}; the network has {wanted}.")
        if count == 1 or not names:
            return self
        columns = tuple(own.columns[own.names.index(name)] for name in names)
        return replace(self, targets=replace(own, names=names, columns=columns))

    @property
    def classes(self) -> int:
        """The number of classes in this dataset's numbering."""
        return self.numbering[0] if self.numbering else self.index.classes

    @property
    def class_names(self) -> Names:
        """The class names in this dataset's numbering, or None if the labels are bare numbers."""
        return self.numbering[1] if self.numbering else self.index.class_names

    def ids(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the id in the index of the sample at each position."""
        return self.subset.ids(self.left_out.original_positions(positions) if self.left_out else positions)

    def chunks(self) -> Iterator[NDArray[np.int64]]:
        """Yield every id in stored order, `CHUNK` at a time."""
        return (self.ids(np.arange(start, min(start + CHUNK, self.samples))) for start in range(0, self.samples, CHUNK))

    def class_counts(self) -> NDArray[np.int64]:
        """Return how many samples carry each label, [classes]. A slice takes one pass over its labels."""
        counts = np.zeros(self.classes, np.int64)
        if self.samples == self.index.samples:
            index_counts = self.index.class_counts
            np.add.at(counts, np.array(self.label_map or range(len(index_counts)), np.int64), index_counts)
        else:
            for labels in map(self.labels, self.chunks()):
                np.add.at(counts, labels[labels >= 0], 1)
        return counts

    def labels(self, ids: NDArray[np.int64]) -> NDArray[np.int32]:
        """Return labels in this dataset's numbering, [len(ids), most labels on a sample], padded with -1."""
        labels = self.index.labels(ids)
        return labels if self.label_map is None else self._label_table[labels]

    @functools.cached_property
    def _label_table(self) -> NDArray[np.int32]:
        return np.array([*(self.label_map or ()), -1], dtype=np.int32)  # padding, -1, indexes the last entry: -1 again

    def identity(self) -> dict[str, Any]:
        """Return the values that decide this dataset's samples and labels. Its name and location are not among them."""
        mapped = self.label_map and hashlib.sha256(",".join(map(str, self.label_map)).encode()).hexdigest()
        identity: dict[str, Any] = {
            "digest": self.index.digest,
            "slice": list(map(float, self._bounds)),
            "label_map": mapped,
        }
        if isinstance(self.subset, Chosen):  # names are no part of the digest, and decide this slice
            identity |= {"slice_by": self.slice_by, "kept": self.subset.digest}
        if self.bit_depth:
            identity["bit_depth"] = self.bit_depth
        if self.left_out:
            identity["left_out"] = self.left_out.digest
        if self.leave_one_out:
            identity["leave_one_out"] = True
        if self.captions:
            identity["captions"] = self.captions.identity()
        if self.targets:
            identity["targets"] = [self.targets.digest, *self.targets.columns]
        return identity

    @functools.cached_property
    def digest(self) -> str:
        """A hash of which samples its slice and masks keep."""
        plain = replace(self, label_map=None, left_out=None, leave_one_out=False, captions=None, targets=None)
        return hashlib.sha256(repr(plain.identity()).encode()).hexdigest()[:32]

    def narrowed(self, name: str, mask: SampleMask | None) -> "Dataset":
        """Return the dataset that a stage makes of this one: the samples of `mask`, or for now all of them."""
        made = replace(self, name=name, origin=self.origin or self.name, captions=None)
        return replace(made, slice=(0, 1), slice_by=POSITION, limit=None, masks=(mask,)) if mask else made

    def numbered_as(self, classes: int, class_names: Sequence[str] | None) -> "Dataset":
        """Return this dataset with its labels mapped to a model's or a training set's classes."""
        self.expect_labels()
        names = None if class_names is None else tuple(class_names)
        return replace(self, label_map=label_map(self.name, self.index, classes, names), numbering=(classes, names))


def shared_numbering(datasets: Sequence[Dataset]) -> tuple[tuple[Dataset, ...], int, Names]:
    """Return a mix's datasets in one numbering, with its class count and names.

    The classes are the union of theirs if every dataset names its own, and else the plain numbers.
    """
    for dataset in datasets:
        dataset.expect_labels()
    named = [dataset.index.class_names for dataset in datasets if dataset.index.class_names]
    names: Names
    if len(named) == len(datasets) and len(set(named)) > 1:
        union = union_of_names(named)
        names = tuple(sorted(union) if all(dataset.index.string_labels for dataset in datasets) else union)
        classes = len(names)
    else:
        classes = max(dataset.index.classes for dataset in datasets)
        names = next((listed for listed in named if len(listed) == classes), None)
        strings = [dataset.name for dataset in datasets if dataset.index.string_labels]
        numbers = [dataset.name for dataset in datasets if not dataset.index.class_names]
        if strings and numbers:
            raise UserError(
                f"Cannot mix {strings[0]}, whose labels are names, with {numbers[0]}, whose labels are bare numbers. "
                f"Put a classnames.txt beside the shards of {numbers[0]}."
            )
    return tuple(dataset.numbered_as(classes, names) for dataset in datasets), classes, names
