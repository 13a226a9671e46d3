"""A dataset as a stage sees it: a slice of an index, with its classes numbered as the model numbers them."""

import functools
import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster.errors import UserError
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sampling.slices import Blocks, stored_order

Names = tuple[str, ...] | None


@dataclass(frozen=True)
class Dataset:
    """A position counts the slice's samples in stored order; an id counts the whole index's."""

    name: str
    index: Index
    slice: tuple[float, float] = (0, 1)
    read_run: int | None = None
    label_map: tuple[int, ...] | None = None  # the index's label -> ours
    numbering: tuple[int, Names] | None = None  # the class count and names, where they are not the index's

    def __post_init__(self) -> None:
        if not 0 <= self.slice[0] < self.slice[1] <= 1:
            raise UserError(f"datasets.{self.name}.slice is {list(self.slice)}: it needs 0 <= start < end <= 1.")
        if self.read_run is not None and self.read_run < 1:
            raise UserError(f"datasets.{self.name}.read_run is {self.read_run}: it must be at least 1.")
        if not self._blocks.kept:
            raise UserError(
                f"datasets.{self.name}.slice {list(self.slice)} keeps none of {self.index.samples} samples. Widen it."
            )

    @functools.cached_property
    def _blocks(self) -> Blocks:
        size = max(1, self.index.samples // 2**20)
        count = -(-self.index.samples // size)
        return Blocks(self.index.samples, size, count, range(*(round(bound * count) for bound in self.slice)))

    @functools.cached_property
    def samples(self) -> int:
        blocks = self._blocks
        last_is_kept = blocks.holds(np.array([blocks.count - 1]))[0]
        return len(blocks.kept) * blocks.size - (blocks.count * blocks.size - blocks.total if last_is_kept else 0)

    @property
    def classes(self) -> int:
        return self.numbering[0] if self.numbering else self.index.classes

    @property
    def class_names(self) -> Names:
        return self.numbering[1] if self.numbering else self.index.class_names

    def ids(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        if self.samples == self.index.samples:
            return positions
        block, within = np.divmod(positions, self._blocks.size)
        return np.asarray(stored_order(self._blocks)[block].astype(np.int64) * self._blocks.size + within)

    def labels(self, ids: NDArray[np.int64]) -> NDArray[np.int32]:
        """[len(ids), most labels on a sample] in this dataset's numbering, padded with -1."""
        labels = self.index.labels(ids)
        return labels if self.label_map is None else self._label_table[labels]

    @functools.cached_property
    def _label_table(self) -> NDArray[np.int32]:
        return np.array([*(self.label_map or ()), -1], dtype=np.int32)  # the padding finds itself at the end

    def identity(self) -> dict[str, Any]:
        """What decides which samples and labels this is: no name and no location."""
        label_map = self.label_map and hashlib.sha256(",".join(map(str, self.label_map)).encode()).hexdigest()
        return {"digest": self.index.digest, "slice": [float(bound) for bound in self.slice], "label_map": label_map}

    def numbered_as(self, classes: int, class_names: Sequence[str] | None) -> "Dataset":
        """This dataset in a model's or a training set's numbering: by name where the names agree, else by number."""
        names = None if class_names is None else tuple(class_names)
        own = self.index.class_names
        if own and names and own != names[: len(own)]:
            numbers = {name: number for number, name in enumerate(names)}
            unknown = [name for name in own if name not in numbers]
            if not unknown:
                return replace(self, label_map=tuple(numbers[name] for name in own), numbering=(classes, names))
            # Numbered labels may have names from another vocabulary (n01440764, tench). The same vocabulary in
            # other places means that the numbers differ too.
            moved = sum(numbers.get(name, number) != number for number, name in enumerate(own))
            if self.index.string_labels or moved > 0.1 * len(own):
                raise UserError(
                    f"Dataset {self.name} has the class {unknown[0]!r}, which is not among the model's {classes} "
                    f"classes ({', '.join(names[:3])}, ...). Use data with the same classes, or fine-tune on this data."
                )
        if self.index.string_labels and not names and self.index.classes != classes:
            raise UserError(
                f"Dataset {self.name} has {self.index.classes} named classes, and the model's {classes} have no names "
                "to match them with. Give the dataset numbers as labels."
            )
        if self.index.classes > classes:
            raise UserError(
                f"Dataset {self.name} has labels up to {self.index.classes - 1}, but the model has {classes} classes "
                f"(0 to {classes - 1}). Check datasets.{self.name}.label, or fine-tune on this data."
            )
        return replace(self, label_map=None, numbering=(classes, names))


def shared_numbering(datasets: Sequence[Dataset]) -> tuple[tuple[Dataset, ...], int, Names]:
    """One numbering for a mix: the union of the classes if every dataset names its own, else the plain numbers."""
    named = [dataset.index.class_names for dataset in datasets if dataset.index.class_names]
    names: Names
    if len(named) == len(datasets) and len(set(named)) > 1:
        union = dict.fromkeys(name for each in named for name in each)
        names = tuple(sorted(union) if all(dataset.index.string_labels for dataset in datasets) else union)
        classes = len(names)
    else:
        classes = max(dataset.index.classes for dataset in datasets)
        names = next((each for each in named if len(each) == classes), None)
        strings = [dataset.name for dataset in datasets if dataset.index.string_labels]
        numbers = [dataset.name for dataset in datasets if not dataset.index.class_names]
        if strings and numbers:
            raise UserError(
                f"Cannot mix {strings[0]}, whose labels are names, with {numbers[0]}, whose labels are bare numbers. "
                f"Put a classnames.txt beside the shards of {numbers[0]}."
            )
    return tuple(dataset.numbered_as(classes, names) for dataset in datasets), classes, names
