"""What a source holds, as `pack` reads it: its splits, its classes with their numbers, and what is left out."""

import tempfile
from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.pack import inputs, layout
from vitrail.pipeline.pack.contents import Contents, label_member, read_containers, read_tree
from vitrail.pipeline.pack.inputs import Entry, Found
from vitrail.pipeline.pack.labelling import FOLDERS, NO_LABELS, Labelling, Skip
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import Numbered, Origin, Plan
from vitrail.pipeline.sources import class_names, files, labels
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.labels import MAX_CLASSES, Label, Labels, plain_name
from vitrail.pipeline.sources.shards import check_label_settings
from vitrail.pipeline.sources.splits import is_split
from vitrail.pipeline.tasks import StartRay


@dataclass(frozen=True)
class Split:
    samples: int
    class_counts: list[int]  # empty with no labels
    multi_label: bool


@dataclass(frozen=True)
class Survey:
    splits: dict[str, Split]  # an undivided source has the one split ""
    class_names: list[str] | None  # None where labels are numbers, or there are none
    labels_from: str  # in words
    account: Account

    @property
    def samples(self) -> int:
        return sum(split.samples for split in self.splits.values())

    @property
    def classes(self) -> int:
        """0 with no labels."""
        return max(len(split.class_counts) for split in self.splits.values())

    @property
    def multi_label(self) -> bool:
        return any(split.multi_label for split in self.splits.values())

    @property
    def warnings(self) -> list[str]:
        return self.account.warnings

    def to_json(self) -> dict[str, Any]:
        splits = {name: asdict(split) for name, split in self.splits.items()}
        return {**vars(self), "splits": splits, "account": self.account.to_json()}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Survey":
        splits = {name: Split(**split) for name, split in stored["splits"].items()}
        return cls(splits, stored["class_names"], stored["labels_from"], Account.from_json(stored["account"]))


def survey(source: str, options: PackOptions, without: Collection[str] = ()) -> Survey:
    """What `pack` would find. No image is decoded or copied, though archives are read through."""
    found = find(source, options, without)
    with tempfile.TemporaryDirectory() as folder, reading(source, found, options, folder, spools=False) as read:
        return read.survey


def find(source: str, options: PackOptions, without: Collection[str]) -> Found:
    """The source's files, once the options are seen to fit together."""
    check_label_settings(options.label, options.labels, options.key, options.label_separator)
    if options.layout is not None:
        layout.Pattern(options.layout)
    if options.labels and not files.file_at(options.labels):
        raise UserError(f"The label file {storage.redact(options.labels)} does not exist.")
    member = label_member(options)
    return inputs.find(source, without, member and f".{member.member}")


@contextmanager
def reading(
    source: str, found: Found, options: PackOptions, folder: str, spools: bool, start_ray: StartRay | None = None
) -> Iterator["Reading"]:
    """`folder` is for what `read_containers` writes."""
    with closing(Plan(options.seed)) as plan:
        if found.containers:
            contents = read_containers(found, options, plan, folder, spools, start_ray)
            inputs.account_for_others(found, source, contents.account, options.labels)
        else:
            contents = read_tree(found, options, plan)
        yield Reading(contents, options)


class Reading:
    """A source's images with their splits and numbered labels."""

    def __init__(self, contents: Contents, options: PackOptions) -> None:
        self.plan, self._contents, self._account = contents.plan, contents, contents.account
        self._separator = options.label_separator
        try:
            self._labelling = labelling = Labelling(contents, options)
        except layout.TwoReadings as error:
            raise UserError(f"{contents.where}: {error}") from None
        forms = (
            labels.forms(e.label for _, e in self.plan.entries() if e.label is not None) if contents.own_labels else ()
        )
        self._vectors = labels.pairs_are_vectors(forms)
        self._account.doubt(*labels.pair_doubts(forms))
        self._several: set[str] = set()  # the splits that are multi-label
        samples, counts = self._count()
        names = self._class_names({value for its in counts.values() for value in its})
        self._number_of = {name: number for number, name in enumerate(names or ())}
        classes = len(names) if names else 1 + max((int(value) for its in counts.values() for value in its), default=-1)
        if not classes and labelling.labels_from != NO_LABELS:
            raise UserError(f"No image in {contents.where} has a label: all are empty. Give --label none for that.")
        splits = {}
        for split in sorted(samples):
            numbered = {
                self._number_of.get(str(value)) if isinstance(value, str) else value: n
                for value, n in counts[split].items()
            }
            splits[split] = Split(samples[split], [numbered.get(n, 0) for n in range(classes)], split in self._several)
        self._doubt_splits(counts)
        self.survey = Survey(splits, list(names) if names else None, labelling.labels_from, self._account)

    def _labelled(self, origin: Origin, entry: Entry) -> tuple[str, Label | None] | Skip:
        found = self._labelling.of(origin, entry)
        if isinstance(found, Skip) or not isinstance(found[1], Labels):
            return found
        return found[0], labels.settled(found[1], self._vectors)

    def assign(self, origin: Origin, entry: Entry) -> tuple[str, Numbered] | None:
        if isinstance(found := self._labelled(origin, entry), Skip):
            return None
        split, label = found
        if split not in self._several and not isinstance(label, Labels):
            return split, self._number_of[label] if isinstance(label, str) else label
        return split, tuple(self._number_of[value] if isinstance(value, str) else value for value in _values(label))

    def _count(self) -> tuple[Counter[str], dict[str, Counter[int | str]]]:
        """For each split, its images and those of each label."""
        contents, account = self._contents, self._account
        samples, counts = Counter[str](), defaultdict[str, Counter[int | str]](Counter)
        for origin, entry in self.plan.entries():
            if isinstance(found := self._labelled(origin, entry), Skip):
                account.leave_out("image", found.reason, contents.prefix(origin.source) + (entry.file or entry.path))
                continue
            split, label = found
            samples[split] += 1
            if isinstance(label, Labels):
                self._several.add(split)
                counts[split].update(label.values)
            elif label is not None:
                counts[split][label] += 1
        account.used += samples.total()
        for side in self._labelling.files.values():
            account.add(side.account())
        if not samples:
            raise UserError(" ".join([self._why_nothing(), *account.warnings]))
        return samples, counts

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

    def _class_names(self, values: set[int | str]) -> Sequence[str] | None:
        contents, labelling, where = self._contents, self._labelling, self._contents.where
        if labelling.labels_from == NO_LABELS:
            return None
        names = {value for value in values if isinstance(value, str)}
        largest = max((value for value in values if isinstance(value, int)), default=-1)
        given = contents.class_names or next((s.class_names for s in labelling.files.values() if s.class_names), None)
        if contents.class_names_file and labelling.labels_from == FOLDERS:
            self._account.doubt("classnames.txt is not read, since the folders name the classes.")
        elif contents.class_names_file:
            given = labels.read_class_names(contents.class_names_file)
        if names and largest >= 0:
            raise UserError(
                f"{self._owner(largest)} has the label {largest}. {self._owner(min(names))} has the label "
                f"{min(names)!r}. Labels are all numbers or all names. In a JSON file, a number in quotes is a name."
            )
        if given and largest >= len(given):
            raise UserError(f"{where} has the label {largest}, but names only {len(given)} classes.")
        self._account.doubt(*class_names.spelt_twice(names or given or ()))
        if labelling.files and not given and largest > 2 * len(values) + 10:
            self._account.doubt(
                f"The labels are class numbers up to {largest:,}, and only {len(values):,} of them are used. "
                f"If they are codes, make them names, such as c{largest}."
            )
        if not names or (given and names <= set(given)):
            return given
        if given:
            self._account.doubt(
                f"The class names that came with the data are not used: they lack {some(sorted(names - set(given)))}."
            )
        if labelling.labels_from == FOLDERS:
            names |= set(map(plain_name, contents.siblings))
            self._doubt_folders(names)
        else:
            self._account.doubt(*class_names.check_labels(names, self._separator, self._owner))
        if len(names) > MAX_CLASSES:
            raise UserError(f"{where} is past the limit of {MAX_CLASSES:,} classes.")
        numbers = list(map(str, range(len(names))))
        return numbers if labelling.labels_from == FOLDERS and names == set(numbers) else sorted(names)

    def _owner(self, value: int | str) -> str:
        """Words for the first image that has a label."""
        found = ((entry, self._labelled(origin, entry)) for origin, entry in self.plan.entries())
        entry = next(entry for entry, its in found if not isinstance(its, Skip) and value in _values(its[1]))
        within = self._labelling.labels_from if self._labelling.files else self._contents.where
        return f"The image {entry.file or entry.path!r}, in {within},"

    def _doubt_folders(self, names: set[str]) -> None:
        if self._labelling.has_pattern:
            return
        remedy = "--labels, --label and --layout say where the classes are; --layout also ends this warning."
        if layout.are_parts(names):
            self._account.doubt(f"The classes {some(sorted(names))} look like the parts of a download. {remedy}")
        elif odd := sorted(filter(_is_no_class, names)):
            self._account.doubt(f"The folders {some(odd)} are read as classes, and may be none. {remedy}")
        elif len(names) == 1:
            self._account.doubt(f"There is only one class, {some(list(names))}. {remedy}")

    def _doubt_splits(self, counts: dict[str, Counter[int | str]]) -> None:
        largest = max(counts, key=lambda split: counts[split].total(), default="")
        for split in sorted(counts):
            if strange := sorted(map(str, counts[split].keys() - counts[largest].keys())):
                self._account.doubt(
                    f"The split {split or 'other'!r} has classes that {largest or 'other'!r} lacks: {some(strange)}."
                )


def _is_no_class(folder: str) -> bool:
    return (layout.is_placeholder(folder) and not is_split(folder)) or class_names.is_no_name(folder)


def _values(label: Label | None) -> Sequence[int | str]:
    return label.values if isinstance(label, Labels) else () if label is None else (label,)
