"""Labels, splits and captions from a side file, and which of its rows belongs to which image."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import labels
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.captions import captions_in
from vitrail.pipeline.sources.label_keys import ByPath, loosely, parted, path_in_url
from vitrail.pipeline.sources.label_tables import LabelTable, TableRow
from vitrail.pipeline.sources.labels import Label, Labels, LabelSetting
from vitrail.pipeline.sources.split_column import SplitColumn
from vitrail.pipeline.sources.splits import is_split_name

_IMAGENET_VALIDATION = re.compile(r"ILSVRC2012_val_(\d{8})")
_ONES, _ZEROS, _MINUS = {"1", "true", "yes"}, {"0", "false", "no"}, "-1"
_BLANKS = {"", "none", "nan"}  # an empty cell of a text file, of JSON, and of pandas


@dataclass(slots=True)
class LabelRow:
    """One row of a label file, and the image that it has been matched with so far."""

    key: str  # as written
    where: str
    label: Label | None  # None for a null, and in a file that has no labels. A negative number stays as written
    split: str = ""
    extension: str = ""
    image: str | None = None  # the one that took this row
    shard: str = ""  # and where it lies
    elsewhere: bool = False  # whether its image exists, and is not being read
    captions: tuple[str, ...] = ()
    fields: dict[str, object] | None = None  # the other cells of a row that has captions


class SideLabels:
    """A whole label file in memory, whose rows are looked up by image path.

    `data` is the file's content where it lies in an archive.
    """

    def __init__(
        self,
        url: str,
        label: LabelSetting = None,
        key: str | None = None,
        separator: str | None = None,
        data: bytes | None = None,
        guess: bool = True,
        caption: str | None = None,
    ) -> None:
        self._account = Account()
        self._table = table = LabelTable(url, data, key, label, guess, self._account, caption)
        self.url, self.name = url, table.name
        self._one_hot_cells: dict[str, set[str]] = defaultdict(set)  # the values that each column holds
        self.has_negatives = False  # as written numbers, and not as empty cells
        rows, split_column = self._read_rows(separator)
        self.has_splits = split_column is not None
        self.has_labels = any(row.label is not None for row in rows)
        self.has_captions = table.caption_column is not None
        if not rows:
            raise UserError(" ".join([f"{self.name} holds no labels.", *self._account.warnings]))
        if not (self.has_labels or self.has_splits or self.has_captions):
            raise table.no_columns([*table.columns, *table.unused])
        self._account_for_columns(split_column)
        self.column = table.columns[1] if len(table.columns) == 2 else None
        self.guessed = table.guessed
        self.class_names = tuple(table.one_hot if label else sorted(table.one_hot)) or None
        self._settle_lists(rows)
        several = [row.label for row in rows if isinstance(row.label, Labels)]
        self.multi_label = bool(several)
        self.classes = max((row_labels.classes for row_labels in several), default=0)
        self._rows = ByPath[LabelRow]()
        self._index(rows)

    def _read_rows(self, separator: str | None) -> tuple[list[LabelRow], str | None]:
        """Return the rows, and the name of the column that their splits come from."""
        rows, splits, finder = [], [], SplitColumn(self.name)
        blank_rows, has_gaps = [], False
        for row in self._table.rows():
            if labels.is_null(row.key) or row.key == "":
                self._account.leave_out("label row", "no key", row.where)
                continue
            rows.append(LabelRow(str(row.key), row.where, self._label_of(row, separator)))
            if column := self._table.caption_column:
                rows[-1].captions = captions_in(row.others.get(column))
                rows[-1].fields = {name: cell for name, cell in row.others.items() if name != column}
            splits.append(finder.see(row.others) or None)
            if self._table.one_hot:
                blanks = sum(_one_hot_text(cell) in _BLANKS for cell in row.cells)
                has_gaps |= 0 < blanks < len(row.cells)
                if blanks == len(row.cells):
                    blank_rows.append(rows[-1])
        if self._table.one_hot:
            self._check_one_hot()
        if not has_gaps:  # where zeros are written out, a row with none has not been labelled
            for blank in blank_rows:
                blank.label = None
        if column := finder.choose():
            for label_row, by_column in zip(rows, splits, strict=True):
                label_row.split = by_column.get(column, "") if by_column else ""
        return rows, column

    def _label_of(self, row: TableRow, separator: str | None) -> Label | None:
        if not row.cells:
            return None
        try:
            if self._table.one_hot:
                return self._one_hot_label(row.cells)
            [cell] = row.cells
            if labels.is_null(cell):
                return None
            if self._table.is_text and cell == "" and separator in (None, labels.NONE):
                raise ValueError("it is empty. Give it a class, or -1 to leave the image out")
            label = (
                labels.from_cell(str(cell), separator) if self._table.is_text else labels.from_value(cell, separator)
            )
        except ValueError as error:
            key = storage.redact(str(row.key))
            raise UserError(f"{self.name}, {row.where}: the label of {key!r} cannot be read: {error}.") from None
        if label == -1 and re.fullmatch(r"-\d{1,6}(\.0*)?", str(cell)):
            self.has_negatives = True
            return int(float(str(cell)))
        return label

    def _one_hot_label(self, cells: list[object]) -> Label:
        classes, texts = self._table.one_hot, list(map(_one_hot_text, cells))
        for name, text, cell in zip(classes, texts, cells, strict=True):
            if not (text in _ONES or text in _ZEROS or text in _BLANKS or text == _MINUS):
                raise ValueError(
                    f"the columns {some(classes)} are taken as one-hot, and {name} holds {str(cell)[:40]!r}, not 0 or "
                    "1. `label:` (--label) picks the label's column or columns"
                )
            self._one_hot_cells[name].add(text)
        return labels.from_value([name for name, text in zip(classes, texts, strict=True) if text in _ONES])

    def _check_one_hot(self) -> None:
        """Raise UserError if the one-hot columns are ambiguous, or if a guessed one is empty.

        -1 is "no" where nothing else is, as in CelebA. Beside zeros or blanks it is CheXpert's "uncertain".
        """
        used = set[str]().union(*self._one_hot_cells.values())
        if _MINUS in used and used & (_ZEROS | _BLANKS):
            column = next(name for name, texts in self._one_hot_cells.items() if _MINUS in texts)
            raise UserError(
                f"{self.name}: the column {column} holds -1 beside zeros or blank cells, so it may mean uncertain. "
                "Replace each -1 by 0 or 1."
            )
        empty = [name for name, texts in self._one_hot_cells.items() if texts.issubset(_BLANKS)]
        if self._table.guessed and empty:
            raise UserError(
                f"{self.name}: the columns {some(self._table.one_hot)} are taken as one-hot, and {empty[0]} is empty. "
                "`label:` (--label) picks the label's column or columns."
            )

    def _account_for_columns(self, split_column: str | None) -> None:
        table = self._table
        if table.guessed and len(table.columns) == 2:
            self._account.doubt(f"The labels are taken from {table.columns[1]!r}, the only column beside the key.")
        others = [name for name in table.unused if name != split_column]
        if others and not self.has_captions:
            read = f"the key is {table.columns[0]!r} and the label {some(table.columns[1:]) or 'none'!r}"
            self._account.leave_out("column", f"{read}. --key and --label pick others", *others)

    def _settle_lists(self, rows: list[LabelRow]) -> None:
        """Read pairs one way or the other, and one-hot rows as single labels if each has just one."""
        present = [row.label for row in rows if row.label is not None and not labels.is_negative(row.label)]
        vectors = labels.pairs_are_vectors(labels.forms(present))
        one_each = self._table.one_hot and all(
            isinstance(label, Labels) and len(label.values) == 1 for label in present
        )
        for row in rows:
            if isinstance(row.label, Labels):
                row.label = row.label.values[0] if one_each else labels.settled(row.label, vectors)

    def _index(self, rows: list[LabelRow]) -> None:
        # Where names start again in each split, the split stands for the folder.
        distinct = {(row.key, row.split.casefold()) for row in rows} if self.has_splits else set()
        names_repeat = len({key for key, _ in distinct}) < len(distinct)
        for row in rows:
            stem, row.extension = parted(row.key)
            if names_repeat and row.split and "/" not in stem:
                stem = f"{row.split}/{stem}"
            namesakes = self._rows.exact.setdefault(stem, [])
            for other in namesakes:
                if other.extension == row.extension or not other.extension or not row.extension:
                    self._expect_no_conflict(row, other)
                    other.captions = tuple(dict.fromkeys(other.captions + row.captions))  # a row for each caption
            if all(other.extension != row.extension for other in namesakes):
                namesakes.append(row)

    def _expect_no_conflict(self, row: LabelRow, other: LabelRow) -> None:
        twice = f"{self.name}, {row.where}: the key {storage.redact(row.key)!r} comes twice"
        if other.label != row.label:
            raise UserError(
                f"{twice}, with different labels. "
                "An image with several labels has them in one cell, with `label_separator` (--label-separator)."
            )
        if other.split.casefold() != row.split.casefold():
            raise UserError(f"{twice}, in different splits. Keep each image in one.")

    def _every_row(self) -> Iterator[LabelRow]:
        return (row for rows in self._rows.exact.values() for row in rows)

    def find(self, path: str, shard: str = "") -> LabelRow | None:
        """Return an image's row. It may lack the extension, and may have fewer or more of the folders in front."""
        stem, extension = parted(path)
        rows = self._fitting(stem)
        if not rows:
            return None
        rows = [row for row in rows if row.extension == extension] or rows
        row = rows[0]
        if any((other.label, other.split) != (row.label, row.split) for other in rows):
            keys = some([repr(storage.redact(candidate.key)) for candidate in rows])
            raise UserError(
                f"{self.name}: the rows {keys} all fit the image {path!r}, and their labels or splits differ. "
                "Give each key the image's own folders and extension."
            )
        image = f"{stem}.{extension}" if row.extension and extension else stem
        if row.image not in (None, image):
            raise UserError(
                f"{self.name}: the row {storage.redact(row.key)!r} fits two images, {row.image!r} and {image!r}. "
                "Give each key the image's own folders and extension, or read only the folder that the file is for."
            )
        if row.image is not None and row.shard != shard:
            raise UserError(
                f"{self.name}: the key {image!r} is in both {row.shard} and {shard}, and one row cannot label two "
                "samples. Give each sample a key of its own, or put the labels in the shards."
            )
        row.image, row.shard = image, shard
        for twin in rows[1:]:
            twin.elsewhere = True
        return row

    def excuse(self, path: str) -> None:
        """Note that an image exists but is not being read, so that its row is no loss."""
        for row in self._fitting(parted(path)[0]):
            row.elsewhere = True

    def _fitting(self, stem: str) -> list[LabelRow]:
        if not self._table.by_position:
            return self._rows.find(stem) or self._loose_rows.find(loosely(stem))
        if not (match := _IMAGENET_VALIDATION.search(stem)):
            raise UserError(
                f"{self.name} is a plain list, as ReaL's real.json is, so keys must hold ILSVRC2012_val_<number>, "
                f"and {stem!r} does not. Give the labels as an object keyed by sample."
            )
        return self._rows.exact.get(str(int(match[1])), [])

    @cached_property
    def _loose_rows(self) -> ByPath[LabelRow]:
        """The rows by their keys read as URLs, in any letter case, for an image that no key fits as it is written."""
        loose = ByPath[LabelRow]()
        for stem, rows in self._rows.exact.items():
            for row in rows:
                path = path_in_url(row.key)
                loose.exact.setdefault(loosely(stem if path == row.key else parted(path)[0]), []).append(row)
        return loose

    @property
    def example(self) -> str:
        """The first row's key, to show in a message."""
        return storage.redact(next(self._every_row()).key)

    def lost_rows(self) -> list[LabelRow]:
        """Return the labelled rows whose images are missing. Those of a split that has no image here are not."""
        splits = {_split_of_row(row) for row in self._every_row() if row.image is not None}
        unused = (row for row in self._every_row() if row.image is None and not row.elsewhere)
        return [
            row
            for row in unused
            if not labels.is_negative(row.label) and (not _split_of_row(row) or _split_of_row(row) in splits)
        ]

    def account(self, rows_are_images: bool = False) -> Account:
        """Return what was not used, once every image has been looked up. A row's missing image may count as lost."""
        account = Account()
        account.add(self._account)
        if unused := [storage.redact(row.key) for row in self._every_row() if row.image is None]:
            lost = len(self.lost_rows()) if rows_are_images else 0
            account.leave_out("label row", "no image has that name", *unused, lost=lost)
        return account


def _split_of_row(row: LabelRow) -> str:
    folders = row.key.replace("\\", "/").split("/")[:-1]
    return (row.split or next(filter(is_split_name, folders), "")).casefold()


def _one_hot_text(cell: object) -> str:
    return re.sub(r"\.0*(e[+-]?0+)?$", "", str(cell).lower())
