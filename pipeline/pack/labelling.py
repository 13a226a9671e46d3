"""Each image's split and label: from its folders, from a label file, from what it brings along, or none."""

import re
from collections import defaultdict
from contextlib import suppress
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.pack import folder_names, layout
from vitrail.pipeline.pack.contents import SourceContents
from vitrail.pipeline.pack.inputs import Entry
from vitrail.pipeline.pack.layout import Place, Skip
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import Origin
from vitrail.pipeline.pack.texts import with_cells
from vitrail.pipeline.sources.account import some
from vitrail.pipeline.sources.label_files import LabelRow, SideLabels
from vitrail.pipeline.sources.label_tables import NoColumns
from vitrail.pipeline.sources.labels import Label, is_negative, is_none, plain_name
from vitrail.pipeline.sources.splits import find_split, is_split_name, split_of

FOLDERS, OWN, NO_LABELS = "folders", "the samples", "none"
_NO_CLASS = Skip("in no class folder. --labels, --layout or --label none can take them in")


class Labelled(NamedTuple):
    """An image's split and label, and the reason if it is to be left out."""

    split: str
    label: Label | None
    skip: Skip | None = None


class Labelling:
    """Decides where a source's labels come from, and then gives each image its split and label.

    `labels_from` is the decision: FOLDERS, OWN (each sample carries its label), NO_LABELS or the label files' names.
    """

    def __init__(self, contents: SourceContents, options: PackOptions) -> None:
        self._contents, self._options, self._account = contents, options, contents.account
        self._pattern = None if options.layout is None else layout.Pattern(options.layout)
        self._folder_sizes: dict[str, dict[str, int]] = defaultdict(dict)  # the images in each folder
        for number, (source, folder) in enumerate(contents.plan.origins):
            if folder is not None:
                self._folder_sizes[source][folder] = contents.plan.sizes[number]
        for (source, folder), count in contents.unusable.items():
            self._folder_sizes[source].setdefault(folder or "", count)
        self.places: dict[Origin, Place] = {}
        self._used_label_files: set[str] = set()  # of `contents.label_files`
        self.files: dict[str, SideLabels] = {}  # by the folder whose images each labels, with a closing slash
        self._files_give_labels = True  # else they give only the splits
        self.labels_from = self._choose_label_source()
        if self.labels_from != FOLDERS:
            self.places = self._place_all(classes=False)
        self._split_names: dict[str, str] = {}  # from each spelling to the first
        for split in sorted({place.split for place in self.places.values()}):
            self.spelling_of(split)
        for path in contents.label_files:
            if path in self._used_label_files or contents.label_files[path][0] == options.labels:
                self._account.used += 1
            else:
                self._account.pass_over(path, f"the labels in use: {self.labels_from}. --labels reads a label file")

    def spelling_of(self, split: str) -> str:
        """Return one name for a split's spellings, such as the folder `Valid` and a label file's `val`."""
        if split not in self._split_names:
            self._split_names[split] = find_split(set(self._split_names.values()), split) or split
        return self._split_names[split]

    def _choose_label_source(self) -> str:
        """Return the value of `labels_from`, and load the label files that it needs."""
        contents, options, pattern = self._contents, self._options, self._pattern
        has_label_options = options.label or options.key or options.label_separator
        if pattern and contents.plan.origins and not self._folder_sizes:
            raise UserError(f"--layout tells folders of images apart, and {contents.where} holds shards or Parquet.")
        if pattern and pattern.has_classes and (options.labels or has_label_options):
            raise UserError(
                f"The layout {pattern.text!r} takes the classes from folders, so --label, --labels, --key and "
                "--label-separator have no use. Put * in place of {class}, or leave them out."
            )
        if is_none(options.label):
            with suppress(UserError):  # they are wanted only for their captions, and need be no label files
                self._use_label_files()
            if not self._files_have_captions:
                self.files, self._used_label_files = {}, set()
            return NO_LABELS
        if options.labels:
            self.files[""] = self._read_file(options.labels, None, guess=True)
            return storage.redact(options.labels) if self.files[""].has_labels else self._use_folders()
        if contents.own_labels and options.key:
            raise UserError("--key picks a column of a label file. Name the file with --labels.")
        if contents.own_labels and (has_label_options or not self._folder_sizes):
            return OWN
        if has_label_options or (pattern and not pattern.has_classes):
            if not contents.label_files:
                raise UserError(
                    f"{contents.where} has no labels.csv or metadata.csv, and no label beside its images, for the "
                    "options given. Name a label file with --labels, give --layout a {class}, or give --label none."
                )
            names = self._use_label_files()
            has_labels = any(side.has_labels for side in self.files.values())
            return self._use_folders() if self._files_have_captions and not has_labels else names
        if pattern or contents.own_labels or not contents.label_files:
            if not (pattern and "{split}" in pattern.text):
                with suppress(UserError):  # they are wanted only for their splits, and need be no label files
                    self._use_label_files()
            return self._use_folders()
        return self._folders_or_files()

    def _use_folders(self) -> str:
        """Take the classes from the folders, and from the label files only their splits and captions."""
        self._files_give_labels = False
        if not (self._files_have_captions or any(side.has_splits for side in self.files.values())):
            self.files, self._used_label_files = {}, set()
        has_captions = self._files_have_captions or self._contents.plan.captioned
        if has_captions and not (self._pattern or self._contents.own_labels or self._has_class_folders()):
            return NO_LABELS
        self.places = self.places or self._place_all(classes=True)
        return FOLDERS

    @property
    def _files_have_captions(self) -> bool:
        return any(side.has_captions for side in self.files.values())

    def _has_class_folders(self) -> bool:
        """Return whether images lie in folders of several names. Splits and img2dataset's `00000` do not count."""
        names = {folder.rpartition("/")[2] for sizes in self._folder_sizes.values() for folder in sizes}
        names = {name for name in names if name and not (is_split_name(name) or folder_names.is_placeholder(name))}
        return len(names) > 1 and not all(re.fullmatch(r"\d{5}", name) for name in names)

    def _read_file(self, url: str, data: bytes | None, guess: bool) -> SideLabels:
        options = self._options
        label = None if is_none(options.label) else options.label
        return SideLabels(url, label, options.key, options.label_separator, data, guess, options.caption)

    def _use_label_files(self) -> str:
        """Load the label files and return their names.

        Each file labels the images below its folder. Of two in one folder, `labels.*` goes before `metadata.*`.
        """
        for path, (url, data) in sorted(self._contents.label_files.items()):
            folder = path[: path.rfind("/") + 1]
            if folder not in self.files:
                guess = "metadata" not in path[len(folder) :].lower()  # which may hold captions
                self.files[folder] = self._read_file(url, data, guess)
                self._used_label_files.add(path)
        return some(sorted(self._used_label_files))

    def _folders_or_files(self) -> str:
        """Choose between class folders and a label file: the folders, unless the file sorts the images otherwise."""
        with suppress(layout.TwoReadings):
            self.places = self._place_all(classes=True)
        classes = {place.name for place in self.places.values() if place.name}
        try:
            names = self._use_label_files()
            if not any(side.has_labels for side in self.files.values()):
                return self._use_folders()
            if len(classes) < 2:
                return names
            pairs, covered, labels_outside_folders = self._compare(len(classes))
        except UserError as error:
            if len(classes) < 2:
                raise
            if not isinstance(error, NoColumns):
                raise UserError(f"{error} For the classes of the folders instead, give --layout.") from None
            self._account.doubt(f"The classes are the folders, since the label file cannot be used. {error}")
            return self._use_folders()
        is_one_to_one = len(pairs) == len({name for name, _ in pairs}) == len({label for _, label in pairs})
        if not is_one_to_one:
            differ = f"The folders and {names} give different classes."
            if covered <= 0.5:
                raise layout.TwoReadings(f"{differ} For the folders, give --layout. For the file, give --labels.")
            self._account.doubt(f"{differ} The file is used. For the folders, give --layout.")
            return names
        # A file may still label a split that has no class folders, as Tiny ImageNet's does.
        names_differ = any(name != label for name, label in pairs)
        file_labels_nothing = not pairs and not labels_outside_folders
        if names_differ or file_labels_nothing or not labels_outside_folders.issubset(classes):
            return self._use_folders()
        return FOLDERS

    def _compare(self, classes: int) -> tuple[set[tuple[str, Label]], float, set[Label]]:
        """Compare the classes of the folders with the labels of the label files.

        Returns the (folder's class, file's label) pairs that occur, the share of the images in class folders that the
        files label, and the labels of the images that are in no class folder.
        """
        pairs: set[tuple[str, Label]] = set()
        labels_outside_folders: set[Label] = set()
        in_folders = in_both = 0
        for origin, entry in self._contents.plan.entries():
            row, name = self._row_of(origin, entry), self.places[origin].name
            label = row.label if row else None
            if name:
                in_folders += 1
                if label is not None:
                    in_both += 1
            if label is None or is_negative(label):
                continue
            if name and len(pairs) <= classes:  # one more than that already shows a difference
                pairs.add((name, label))
            elif not name and len(labels_outside_folders) <= classes:
                labels_outside_folders.add(label)
        return pairs, in_both / max(1, in_folders), labels_outside_folders

    def _place_all(self, classes: bool) -> dict[Origin, Place]:
        """Return the split of every folder and container, and with `classes` each folder's class too."""
        contents = self._contents
        places: dict[Origin, Place] = {}
        for source, container in contents.containers.items():
            places[Origin(source, None)] = Place(container.split, None)
        for source, sizes in self._folder_sizes.items():
            outer = contents.containers[source].split if source else ""
            for folder, (split, name, skip) in self._place(source, sizes, classes).items():
                places[Origin(source, folder)] = Place(split or outer, plain_name(name or "") or None, skip)
        if not classes or self._pattern:
            return places
        real = layout.keep_real_classes(set(places.values()))
        return {origin: real[place] for origin, place in places.items()}

    def _place(self, source: str, sizes: dict[str, int], classes: bool) -> layout.Places:
        """Return the split and class of each folder of one archive, or of the tree of loose images."""
        prefix = self._contents.prefix(source)
        if self._pattern:
            return {folder: self._pattern.place(prefix + folder) for folder in sizes}
        if not classes:
            return layout.split_layout(sizes)
        places = layout.class_layout(sizes)
        # A folder of archives that hold bare images, as ImageNet's n01440764.tar, has an archive a class.
        stem = source.rpartition("/")[2].partition(".")[0]
        bare = all(not place.name or folder_names.is_placeholder(place.name) for place in places.values())
        if prefix and bare and not stem.isdecimal() and not split_of(stem):
            return {folder: Place(place.split, stem) for folder, place in places.items()}
        return places

    def _file_for(self, origin: Origin, entry: Entry) -> tuple[SideLabels | None, str]:
        """Return the label file that is nearest above an image, and the image's path from there."""
        path = self._contents.prefix(origin.source) + (entry.file or entry.path)
        end = len(path)
        while end > 0:
            end = path.rfind("/", 0, end)
            if side := self.files.get(path[: end + 1]):
                return side, path[end + 1 :]
        return self.files.get(""), path

    def _row_of(self, origin: Origin, entry: Entry) -> LabelRow | None:
        side, path = self._file_for(origin, entry)
        return side.find(path) if side else None

    def with_captions(self, origin: Origin, entry: Entry) -> Entry:
        """Return the entry with the captions and fields of its row, if a label file has any."""
        row = self._row_of(origin, entry) if self.files else None
        return with_cells(entry, row.captions, row.fields or {}) if row and row.captions else entry

    def of(self, origin: Origin, entry: Entry) -> Labelled:
        """Return an image's split and label, or why it is left out."""
        place = self.places[origin]
        if place.skip:
            side, path = self._file_for(origin, entry)
            if side:
                side.excuse(path)
            return Labelled(self.spelling_of(place.split), None, place.skip)
        row = self._row_of(origin, entry) if self.files else None
        row_split = row.split if row else ""
        split = self.spelling_of(row_split or entry.split or place.split)
        if self.labels_from == NO_LABELS:
            return Labelled(split, None)
        if self.files and self._files_give_labels and not place.name:
            label = row.label if row else None
            if_unlabelled = Skip("no row in the label file, or a null there")
        elif self.labels_from == OWN:
            label = entry.label
            if_unlabelled = Skip("no label beside it")
        else:
            label = place.name if entry.label is None else entry.label
            if_unlabelled = _NO_CLASS
        return Labelled(split, label, if_unlabelled if label is None else None)
