"""Each image's split and label: from its folders, from a label file, from what it brings along, or none."""

from collections import defaultdict
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.pack import layout
from vitrail.pipeline.pack.contents import Contents
from vitrail.pipeline.pack.inputs import Entry
from vitrail.pipeline.pack.layout import Place
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import Origin
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.label_files import SideLabels
from vitrail.pipeline.sources.labels import NEGATIVE, Label, is_none, plain_name
from vitrail.pipeline.sources.splits import split_of

FOLDERS, OWN, NO_LABELS = "folders", "the samples", "none"
_NO_SPLIT = "in none of the splits. --layout says which folders are what"
_NO_CLASS = "in no class folder. --labels, --layout or --label none can take them in"


class Skip(NamedTuple):
    reason: str


class Labelling:
    """`labels_from` is FOLDERS, OWN, NO_LABELS or the names of the label files."""

    def __init__(self, contents: Contents, options: PackOptions) -> None:
        self._contents, self._options, self._account = contents, options, contents.account
        self._pattern = None if options.layout is None else layout.Pattern(options.layout)
        self.has_pattern = self._pattern is not None
        self._by_source: dict[str, list[str]] = defaultdict(list)
        for source, folder in contents.plan.origins:
            if folder is not None:
                self._by_source[source].append(folder)
        self._places: dict[Origin, Place | None] = {}
        self._read: set[str] = set()  # of `contents.label_files`
        self.files: dict[str, SideLabels] = {}  # by the folder whose images each labels, with a closing slash
        self.labels_from = self._choose()
        if self.labels_from != FOLDERS:
            self._places = self._place_all(classes=False)
        for path in contents.label_files:
            if path in self._read or contents.label_files[path][0] == options.labels:
                self._account.used += 1
            else:
                self._account.pass_over(path, f"the labels in use: {self.labels_from}. --labels reads a label file")

    def _choose(self) -> str:
        contents, options, pattern = self._contents, self._options, self._pattern
        for_a_file = options.label or options.key or options.label_separator
        if pattern and contents.plan.origins and not self._by_source:
            raise UserError(f"--layout tells folders of images apart, and {contents.where} holds shards or Parquet.")
        if pattern and pattern.has_classes and (options.labels or for_a_file):
            raise UserError(
                f"The layout {pattern.text!r} takes the classes from folders, so --label, --labels, --key and "
                "--label-separator have no use. Put * in place of {class}, or leave them out."
            )
        if is_none(options.label):
            return NO_LABELS
        if options.labels:
            self.files[""] = SideLabels(options.labels, options.label, options.key, options.label_separator)
            return storage.redact(options.labels)
        if contents.own_labels and options.key:
            raise UserError("--key picks a column of a label file. Name the file with --labels.")
        if contents.own_labels and (for_a_file or not self._by_source):
            return OWN
        if for_a_file or (pattern and not pattern.has_classes):
            if not contents.label_files:
                raise UserError(
                    f"{contents.where} has no labels.csv or metadata.csv, and no label beside its images, for the "
                    "options given. Name a label file with --labels, give --layout a {class}, or give --label none."
                )
            return self._use_label_files()
        if pattern or contents.own_labels or not contents.label_files:
            self._places = self._place_all(classes=True)
            return FOLDERS
        return self._folders_or_files()

    def _use_label_files(self) -> str:
        """Each file named as a label file is labels the images below its folder. `labels` goes before `metadata`."""
        options = self._options
        for path, (url, data) in sorted(self._contents.label_files.items()):
            folder = path[: path.rfind("/") + 1]
            if folder not in self.files:
                guess = "metadata" not in path[len(folder) :].lower()  # which may hold captions
                self.files[folder] = SideLabels(url, options.label, options.key, options.label_separator, data, guess)
                self._read.add(path)
        return some(sorted(self._read))

    def _folders_or_files(self) -> str:
        """With both class folders and a label file: the folders, unless the file sorts the images otherwise."""
        account, self._account = self._account, Account()
        try:
            self._places = self._place_all(classes=True)
        except layout.TwoReadings:
            self._places = {}
        doubts, self._account = self._account, account
        classes = {place.name for place in self._places.values() if place and place.name}
        if len(classes) < 2 or layout.are_parts(classes) or any(map(layout.is_placeholder, classes)):
            return self._use_label_files()
        try:
            names = self._use_label_files()
            pairs, covered, unsorted = self._compare(len(classes))
        except UserError as error:
            pairs, covered, unsorted = set(), 0, set()
            account.doubt(f"The classes are the folders, since the label file cannot be used. {error}")
        if not len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs}):
            differ = f"The folders and {names} give different classes."
            if covered > 0.5:
                account.doubt(f"{differ} The file is used. For the folders, give --layout.")
                return names
            account.doubt(f"{differ} The folders are used, since the file lacks most images. For it, give --labels.")
        # A file may still label a split that has no class folders, as Tiny ImageNet's does.
        if any(name != label for name, label in pairs) or not (pairs or unsorted) or not unsorted <= classes:
            self.files, self._read = {}, set()
        account.add(doubts)
        return FOLDERS

    def _compare(self, classes: int) -> tuple[set[tuple[str, Label]], float, set[Label]]:
        """Folders' classes with the file's for the same images; the share of those that it has; its other labels."""
        pairs: set[tuple[str, Label]] = set()
        unsorted: set[Label] = set()
        in_folders = in_both = 0
        for origin, entry in self._contents.plan.entries():
            label, name = self._from_file(origin, entry), (place := self._places[origin]) and place.name
            in_folders += bool(name)
            in_both += bool(name) and label is not None
            if label is None or label == -1:
                continue
            if name and len(pairs) <= classes:  # one more than that already shows a difference
                pairs.add((name, label))
            elif not name and len(unsorted) <= classes:
                unsorted.add(label)
        return pairs, in_both / in_folders, unsorted

    def _place_all(self, classes: bool) -> dict[Origin, Place | None]:
        contents = self._contents
        places: dict[Origin, Place | None] = {}
        for source, container in contents.containers.items():
            places[Origin(source, None)] = Place(container.split, None)
        for source, folders in self._by_source.items():
            outer = contents.containers[source].split if source else ""
            for folder, place in self._place(source, folders, classes).items():
                name = place and plain_name(place.name or "")
                places[Origin(source, folder)] = place and Place(place.split or outer, name or None)
        return _without_placeholders(places) if classes and not self._pattern else places

    def _place(self, source: str, folders: list[str], classes: bool) -> layout.Places:
        prefix = self._contents.prefix(source)
        if self._pattern:
            return {folder: self._pattern.place(prefix + folder) for folder in folders}
        if not classes:
            return layout.split_layout(folders)
        places = layout.class_layout(folders, self._account)
        # A folder of archives that hold bare images, as ImageNet's n01440764.tar, has an archive a class.
        stem = source.rpartition("/")[2].partition(".")[0]
        bare = all(not place or not place.name or layout.is_placeholder(place.name) for place in places.values())
        if prefix and bare and not stem.isdecimal() and not split_of(stem):
            return {folder: Place(place.split if place else "", stem) for folder, place in places.items()}
        return places

    def _from_file(self, origin: Origin, entry: Entry) -> Label | None:
        path = self._contents.prefix(origin.source) + (entry.file or entry.path)
        end = len(path)
        while end > 0:
            end = path.rfind("/", 0, end)
            if side := self.files.get(path[: end + 1]):
                return side.find(path[end + 1 :])
        return self.files[""].find(path) if "" in self.files else None

    def of(self, origin: Origin, entry: Entry) -> tuple[str, Label | None] | Skip:
        """An image's split and label, or why it is left out."""
        if (place := self._places[origin]) is None:
            return Skip(f"outside the layout {self._pattern.text}" if self._pattern else _NO_SPLIT)
        if self.labels_from == NO_LABELS:
            return place.split, None
        if self.files and not place.name:
            label, lack = self._from_file(origin, entry), "no row in the label file"
        elif self.labels_from == OWN:
            label, lack = entry.label, "no label beside it"
        else:
            label, lack = place.name if entry.label is None else entry.label, _NO_CLASS
        return Skip(lack) if label is None else Skip(NEGATIVE) if label == -1 else (place.split, label)


def _without_placeholders(places: dict[Origin, Place | None]) -> dict[Origin, Place | None]:
    """`val/images` is no class, unless other classes lie beside a folder of that name."""
    by_split = defaultdict(set)
    for place in places.values():
        if place and place.name:
            by_split[place.split].add(place.name)
    real = {name for names in by_split.values() for name in names if len(names) > 1 or not layout.is_placeholder(name)}
    return {
        origin: place and (place if place.name in real else Place(place.split, None))
        for origin, place in places.items()
    }
