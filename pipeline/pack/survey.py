"""What a source holds, as `pack` reads it: its splits, its classes with their numbers, and what is left out."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.pack import inputs, layout, losses
from vitrail.pipeline.pack.contents import SourceContents, label_member, read_containers, read_tree
from vitrail.pipeline.pack.folder_classes import folder_classes
from vitrail.pipeline.pack.inputs import Entry, Found
from vitrail.pipeline.pack.labelling import FOLDERS, NO_LABELS, Labelled, Labelling
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import Numbered, Origin, Plan
from vitrail.pipeline.pack.texts import text_members
from vitrail.pipeline.sources import files, labels
from vitrail.pipeline.sources.account import Account, Omission
from vitrail.pipeline.sources.classes import Classes, LabelSource, Value, settle_classes
from vitrail.pipeline.sources.labels import NEGATIVE, Labels, is_negative, values_of
from vitrail.pipeline.sources.shards import check_label_settings
from vitrail.pipeline.sources.splits import role_of
from vitrail.pipeline.tasks import StartRay

_NEGATIVE = layout.Skip(NEGATIVE, lost=False)


class NoClasses(UserError):
    """A source has images, and nothing that gives them labels."""


@dataclass(frozen=True)
class Split:
    """The number of images in one split, in all and by class."""

    samples: int
    class_counts: list[int]  # empty with no labels
    multi_label: bool


@dataclass(frozen=True)
class Survey:
    """A summary of a source: its splits, its classes, where its labels come from and what is left out."""

    splits: dict[str, Split]  # an undivided source has the one split ""
    class_names: list[str] | None  # None where labels are numbers, or there are none
    labels_from: str  # in words
    account: Account
    loss: str | None = None  # what is left out that takes `allow_left_out`
    captions: int = 0  # images that have one

    @property
    def samples(self) -> int:
        """The number of images in all splits together."""
        return sum(split.samples for split in self.splits.values())

    @property
    def classes(self) -> int:
        """The number of classes, which is 0 with no labels."""
        return max(len(split.class_counts) for split in self.splits.values())

    @property
    def multi_label(self) -> bool:
        """Whether any split is multi-label."""
        return any(split.multi_label for split in self.splits.values())

    @property
    def warnings(self) -> list[str]:
        """A sentence for each group of files that is left out, and for each doubt."""
        return self.account.warnings

    def to_json(self) -> dict[str, Any]:
        """Return the survey as plain values, for the destination's record."""
        splits = {name: asdict(split) for name, split in self.splits.items()}
        return {**vars(self), "splits": splits, "account": self.account.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Survey":
        """Return the survey that `to_json` stored."""
        splits = {name: Split(**split) for name, split in stored["splits"].items()}
        account, captions = Account.from_json(stored["account"]), stored.get("captions", 0)
        return cls(splits, stored["class_names"], stored["labels_from"], account, stored["loss"], captions)


def survey(source: str, options: PackOptions, without: Collection[str] = ()) -> Survey:
    """Return what `pack` would find. No image is decoded or copied, though archives are read through."""
    found = find(source, options, without)
    with tempfile.TemporaryDirectory() as folder, reading(source, found, options, folder, spools=False) as read:
        return read.survey


def find(source: str, options: PackOptions, without: Collection[str], dest: str | None = None) -> Found:
    """Check that the options fit together, and list the source's files. `dest` is where they will be packed."""
    check_label_settings(options.label, options.labels, options.key, options.label_separator)
    if options.layout is not None:
        layout.Pattern(options.layout)
    if options.labels and not files.file_at(options.labels):
        raise UserError(f"The label file {storage.redact(options.labels)} does not exist.")
    member = label_member(options)
    members = [*text_members(options), *([member.member] if member else [])]
    return inputs.find(source, without, tuple(f".{name}" for name in members), dest)


@contextmanager
def reading(
    source: str, found: Found, options: PackOptions, folder: str, spools: bool, start_ray: StartRay | None = None
) -> Iterator["Reading"]:
    """Read a source through, and yield its images with their labels. `folder` takes what `read_containers` writes."""
    with closing(Plan(options.seed)) as plan:
        if found.containers:
            contents = read_containers(found, options, plan, folder, spools, start_ray)
            contents.missing = inputs.account_for_others(found, source, contents.account, options.labels)
        else:
            contents = read_tree(found, options, plan)
        yield Reading(found, contents, options)


class Reading:
    """A source's images with their splits and numbered labels. Raises UserError rather than lose too many."""

    def __init__(self, found: Found, contents: SourceContents, options: PackOptions) -> None:
        self.plan, self._contents, self._account = contents.plan, contents, contents.account
        try:
            self._labelling = labelling = Labelling(contents, options)
        except layout.TwoReadings as error:
            raise UserError(f"{contents.where}: {error}") from None
        own = (entry.label for _, entry in self.plan.entries() if entry.label is not None)
        self._pairs_are_vectors = contents.own_labels and labels.pairs_are_vectors(labels.forms(own))
        self._multi_label_splits: set[str] = set()  # the splits that are multi-label
        self._multi_hot_width = 0  # of multi-hot vectors
        self._captioned = 0
        samples, counts, skipped = self._count()
        if options.caption and samples and not self._captioned:
            raise UserError(
                f"No image in {contents.where} has a caption in `{options.caption}`. --caption (`caption:`) is txt, "
                "json:<field> or a column."
            )
        classes = self._classes(counts, found, options) if samples else Classes()
        self._number_of = classes.numbers()
        self._leave_out_negative(samples, counts, skipped)
        lost = self._account_for(skipped, samples, found)
        loss = classes.loss or losses.describe_losses(contents, labelling, samples, lost, counts)
        if not samples:
            has_no_classes = labelling.labels_from == FOLDERS and self.plan.origins and not labelling.files
            kind = NoClasses if has_no_classes else UserError
            raise kind(" ".join([self._why_nothing(), *self._account.warnings]))
        if loss and not options.allow_left_out:
            raise self._account.refusal(f"{contents.where}: {loss}")
        self._account.doubt(*classes.doubts)
        names = list(classes.names) if classes.names else None
        splits = self._splits(samples, counts, names)
        self.survey = Survey(splits, names, labelling.labels_from, self._account, loss, self._captioned)

    def _labelled(self, origin: Origin, entry: Entry) -> Labelled:
        labelled = self._labelling.of(origin, entry)
        if isinstance(labelled.label, Labels):
            return labelled._replace(label=labels.settled(labelled.label, self._pairs_are_vectors))
        return labelled

    def _number(self, label: Value) -> int:
        return self._number_of[label] if label in self._number_of else int(label)

    def assign(self, origin: Origin, entry: Entry) -> tuple[str, Numbered, Entry] | None:
        """Return an image's split, its class numbers and its whole entry, or None if it is left out."""
        split, label, skip = self._labelled(origin, entry)
        if skip or (is_negative(label) and label not in self._number_of):
            return None
        entry = self._labelling.with_captions(origin, entry)
        if split in self._multi_label_splits or isinstance(label, Labels):
            return split, tuple(dict.fromkeys(map(self._number, values_of(label)))), entry
        return split, None if label is None else self._number(label), entry

    def _count(self) -> tuple[Counter[str], dict[str, Counter[Value]], dict[tuple[str, layout.Skip], Omission]]:
        """Return each split's images, those of each label, and those that are skipped for each reason."""
        samples, counts = Counter[str](), defaultdict[str, Counter[Value]](Counter)
        skipped = defaultdict[tuple[str, layout.Skip], Omission](Omission)
        for origin, entry in self.plan.entries():
            split, label, skip = self._labelled(origin, entry)
            if skip or is_negative(label):
                name = self._contents.prefix(origin.source) + (entry.file or entry.path)
                skipped[split, skip or _NEGATIVE].add([name], 1)
            if skip:
                continue
            samples[split] += 1
            if self._labelling.with_captions(origin, entry).caption:
                self._captioned += 1
            counts[split].update(values_of(label))
            if isinstance(label, Labels):
                self._multi_label_splits.add(split)
                self._multi_hot_width = max(self._multi_hot_width, label.classes)
        return samples, counts, skipped

    def _classes(self, counts: dict[str, Counter[Value]], found: Found, options: PackOptions) -> Classes:
        contents, labelling = self._contents, self._labelling
        if labelling.labels_from == NO_LABELS:
            return Classes()
        if labelling.labels_from == FOLDERS and not contents.own_labels:
            return folder_classes(counts, contents, found.root, found.siblings)
        sides = list(labelling.files.values())
        source = LabelSource(
            labelling.labels_from if sides else contents.where,
            self._owner,
            listed=contents.class_names or next((side.class_names for side in sides if side.class_names), None),
            listed_in=contents.class_names_file or "the list of classes that came with the data",
            in_file=bool(sides),
            column=sides[0].column if sides else None,
            guessed=any(side.guessed for side in sides),
            signed=not sides or any(side.has_negatives for side in sides),
            multi_label=bool(self._multi_label_splits),
            numbered=self._multi_hot_width > 0,
            separator=options.label_separator,
        )
        return settle_classes(counts, source)

    def _leave_out_negative(
        self, samples: Counter[str], counts: dict[str, Counter[Value]], skipped: dict[tuple[str, layout.Skip], Omission]
    ) -> None:
        """Take the negative labels that are no classes out of the counts, and those that are out of `skipped`."""
        for split in list(samples):
            for label in [label for label in counts[split] if is_negative(label) and label not in self._number_of]:
                samples[split] -= counts[split].pop(label)
            if (split, _NEGATIVE) in skipped:
                skipped[split, _NEGATIVE].count -= sum(n for label, n in counts[split].items() if is_negative(label))
                if not skipped[split, _NEGATIVE].count:
                    del skipped[split, _NEGATIVE]
            if not samples[split]:
                del samples[split], counts[split]

    def _account_for(
        self, skipped: dict[tuple[str, layout.Skip], Omission], samples: Counter[str], found: Found
    ) -> Counter[str]:
        """Complete the account, and return how many images each split loses."""
        lost = Counter[str]()
        for (split, skip), group in skipped.items():
            # A competition's test split comes with no labels.
            is_unlabelled_split = split and split not in samples and role_of(split) != "train"
            count = group.count if skip.lost and not is_unlabelled_split else 0
            self._account.leave_out("image", skip.reason, *group.examples, count=group.count, lost=count)
            lost[split] += count
        self._account.used += samples.total()
        for side in self._labelling.files.values():
            losses.excuse_rows_of_other_splits(side, found.root)
            self._account.add(side.account(rows_are_images=self._labelling.labels_from != FOLDERS))
        return lost

    def _splits(
        self, samples: Counter[str], counts: dict[str, Counter[Value]], names: list[str] | None
    ) -> dict[str, Split]:
        numbered = {split: Counter[int]() for split in samples}
        for split, split_counts in counts.items():
            for label, count in split_counts.items():
                numbered[split][self._number(label)] += count
        classes = (
            len(names)
            if names
            else 1 + max((number for split_counts in numbered.values() for number in split_counts), default=-1)
        )
        if not classes and self._labelling.labels_from != NO_LABELS:
            raise UserError(
                f"No image in {self._contents.where} has a label: all are empty. Give --label none for that."
            )
        return {
            split: Split(
                samples[split], [numbered[split][n] for n in range(classes)], split in self._multi_label_splits
            )
            for split in sorted(samples)
        }

    def _why_nothing(self) -> str:
        where = self._contents.where
        if side := next(iter(self._labelling.files.values()), None):
            return (
                f"No image in {where} has a label in {side.name}, whose keys look like {side.example!r}. "
                "--key picks the column that names the images."
            )
        if self._labelling.labels_from == NO_LABELS or not self.plan.origins:
            return f"{where} has no image to pack."
        return (
            f"No image in {where} has a class. Expected <class>/<image>.jpg, <split>/<class>/<image>.jpg, a label file "
            "(--labels), or WebDataset shards with labels (--label picks the field). --layout says which folders are "
            "the classes, and --label none packs images with no labels."
        )

    def _owner(self, value: Value) -> str:
        """Return words that name the first image with this label, for a message."""
        images = ((entry, self._labelled(origin, entry)) for origin, entry in self.plan.entries())
        entry = next(entry for entry, labelled in images if value in values_of(labelled.label))
        within = self._labelling.labels_from if self._labelling.files else self._contents.where
        return f"The image {entry.file or entry.path!r}, in {within},"
