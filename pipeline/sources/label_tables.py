"""The rows of a label file: Parquet, CSV, JSON, JSON Lines, or ImageNet ReaL's real.json."""

import csv
import functools
import io
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.sources import files, kinds
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.labels import LabelSetting, plain_name

# The first choice first.
KEY_COLUMNS = (
    *("key", "__key__", "file_name", "filename", "file", "path", "image_id", "image"),
    *("file_path", "image_path", "image_name", "image_file", "img_id", "img_path", "img_name", "img", "fname"),
    *("id", "name"),
)
LABEL_COLUMNS = ("label", "labels", "cls", "class", "target", "class_name", "label_name", "category", "tags")
_TITLE_ROWS = 20
_DELIMITERS = ",;\t|"


class Row(NamedTuple):
    where: str  # for messages
    key: object
    cells: list[object]  # the label, or a cell for each one-hot column


def _plain(column: object) -> str:
    """`File Name`, `file_name` and `FileName` are one name."""
    return re.sub(r"[\s_.-]", "", str(column).lower())


class LabelTable:
    """`guess` lets the columns beside the key be the label when none has a label's name."""

    def __init__(
        self, url: str, data: bytes | None, key: str | None, label: LabelSetting, guess: bool, account: Account
    ) -> None:
        self.name = storage.redact(url)
        self.one_hot: list[str] = []  # the classes, where each has a column
        self.by_position = False
        self.is_text = kinds.extension(url) in ("csv", "tsv", "txt")
        self._url, self._data, self._account = url, data, account
        self._key, self._label, self._guess = key, label, guess
        self._chosen = functools.cache(self._choose)
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}  # records may list their fields in any order

    def rows(self) -> Iterator[Row]:
        readers = {"parquet": self._parquet, "json": self._json, "jsonl": self._lines}
        readers |= dict.fromkeys(("csv", "tsv", "txt"), self._csv)
        if (suffix := kinds.extension(self._url)) not in readers:
            raise UserError(f"{self.name}: a label file's name ends in .{', .'.join(readers)}. Save it as CSV.")
        return readers[suffix]()

    def _place(self, names: Sequence[str], wanted: Sequence[str]) -> int | None:
        plain = list(map(_plain, names))
        for name in wanted:
            alike = [place for place, its in enumerate(plain) if its == _plain(name)]
            if len(alike) > 1:
                alike = [place for place in alike if names[place].strip() == name]
                if len(alike) != 1:
                    raise UserError(f"{self.name} has two columns with the same name: {', '.join(names)}.")
            if alike:
                return alike[0]
        return None

    def _columns(self, names: Sequence[str], guess: bool) -> list[int] | None:
        """The places of the key and of the label's columns, if these names have them."""
        key = self._place(names, [self._key] if self._key else KEY_COLUMNS)
        if key is None:
            return None
        if isinstance(self._label, str):
            labels = [self._place(names, [self._label.removeprefix("json:")])]
            if labels == [None] and "," in self._label:
                labels = [self._place(names, [name]) for name in self._label.split(",")]
        elif self._label:
            labels = [self._place(names, [name]) for name in self._label]
        else:
            labels = [self._place(names, LABEL_COLUMNS)]
            if labels == [None] and guess:
                labels = [place for place, name in enumerate(names) if place != key and _is_named(name)]
        found = [place for place in labels if place is not None]
        return [key, *found] if found and len(found) == len(labels) and key not in found else None

    def _choose(self, names: tuple[str, ...]) -> list[int]:
        named = self._columns(names, False)
        if not (places := named or self._columns(names, self._guess)):
            raise self._no_columns(names)
        if len(places) > 2:
            self.one_hot = [plain_name(names[place]) for place in places[1:]]
        elif not named:
            self._account.doubt(f"The labels are taken from {names[places[1]]!r}, the only column beside the key.")
        self._leave_out(names, places)
        return places

    def _leave_out(self, names: Sequence[str], places: list[int]) -> None:
        if others := [name.strip() for place, name in enumerate(names) if place not in places and _is_named(name)]:
            read = f"the key is {names[places[0]].strip()!r} and the label {some([names[p] for p in places[1:]])!r}"
            self._account.leave_out("column", f"{read}. --key and --label pick others", *others)

    def _no_columns(self, names: Sequence[object]) -> UserError:
        label = self._label if isinstance(self._label, str) else ", ".join(self._label or ["label"])
        return UserError(
            f"{self.name} needs a column `{self._key or 'key'}` and a column `{label}`, and has: "
            f"{', '.join(map(str, names))[:300]!r}. The dataset keys `key:` (--key) and `label:` (--label) pick "
            "columns by the names in the header."
        )

    def _parquet(self) -> Iterator[Row]:
        try:
            with storage.open_file(self._url) if self._data is None else io.BytesIO(self._data) as file:
                parquet = pq.ParquetFile(file)
                names = tuple(parquet.schema_arrow.names)
                key, *labels = (names[place] for place in self._chosen(names))
                batches = parquet.iter_batches(columns=[key, *labels])
                for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    yield Row(f"row {number}", row[key], [row[label] for label in labels])
        except pa.ArrowException as error:
            raise UserError(f"{self.name} cannot be read as Parquet: {error}") from None

    def _csv(self) -> Iterator[Row]:
        text = files.read_text(self._url, self._data)
        try:
            # The header is the first row that names the columns, which also settles the delimiter.
            for guess in (False, self._guess):
                for delimiter in _DELIMITERS:
                    rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
                    for _, header in zip(range(_TITLE_ROWS), rows, strict=False):
                        if self._columns(header, guess):
                            yield from self._csv_rows(rows, header, self._chosen(tuple(header)))
                            return
                        if any(kinds.is_image(cell.strip()) for cell in header):
                            break  # data already: a later row is no header
            for delimiter in _DELIMITERS + " " if self._guess and not (self._key or self._label) else "":
                rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
                first = next(csv.reader(text.strip().splitlines()[:1], delimiter=delimiter), [])
                # `a.jpg 3`, with no header. Tiny ImageNet's file has a box after each label.
                if len(first) in ((2, 6) if self.name.endswith("val_annotations.txt") else (2,)) and kinds.is_image(
                    first[0].strip()
                ):
                    header = [f"column {place + 1}" for place in range(len(first))]
                    self._leave_out(header, [0, 1])
                    yield from self._csv_rows(rows, header, [0, 1])
                    return
        except csv.Error as error:
            raise UserError(f"{self.name}, line {rows.line_num}: {error}") from None
        raise self._no_columns(text.strip().splitlines()[:1])

    def _csv_rows(self, rows: Any, header: list[str], places: list[int]) -> Iterator[Row]:
        width = max(place + 1 for place, name in enumerate(header) if name.strip() or place in places)
        for row in rows:
            cells = [cell.strip() for cell in row]
            if row == header or not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            where = f"line {rows.line_num}"
            if any(cells[width:]):
                raise UserError(
                    f"{self.name}, {where}: there are more cells than the header has. "
                    "A cell that holds the delimiter needs quotes around it."
                )
            key, *labels = (cells[place] if place < len(cells) else "" for place in places)
            if any("\n" in cell and not cell.startswith("[") for cell in (key, *labels)):
                raise UserError(f"{self.name}, {where}: a cell spans several lines. Is a quote above left open?")
            yield Row(where, key, list(labels))

    def _parse(self, text: str, where: str) -> object:
        def unique(pairs: list[tuple[str, object]]) -> dict[str, object]:
            content: dict[str, object] = {}
            for key, value in pairs:
                if key in content:
                    raise ValueError(f"the key {key!r} comes twice")
                content[key] = value
            return content

        try:
            return json.loads(text, object_pairs_hook=unique)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{self.name}{where} is not valid JSON: {error}") from None

    def _json(self) -> Iterator[Row]:
        content = self._parse(files.read_text(self._url, self._data), "")
        self.by_position = isinstance(content, list) and bool(content) and isinstance(content[0], list)
        if isinstance(content, list) and not self.by_position:
            yield from (self._record(record, f"entry {number}") for number, record in enumerate(content, 1))
        elif isinstance(content, dict) and (self._key or self._label):
            raise UserError(
                f"{self.name} is an object from key to label, with no columns for `key` or `label` to pick."
            )
        elif isinstance(content, dict):
            yield from (Row(f"key {key!r}", key, [value]) for key, value in content.items())
        elif isinstance(content, list):
            yield from (Row(f"entry {number}", number, [value]) for number, value in enumerate(content, 1))
        else:
            raise UserError(f"{self.name} should hold an object from key to label, or a list of records.")

    def _lines(self) -> Iterator[Row]:
        for number, line in enumerate(re.split(r"\r\n?|\n", files.read_text(self._url, self._data)), 1):
            if line.strip():
                yield self._record(self._parse(line, f", line {number},"), f"line {number}")

    def _record(self, record: object, where: str) -> Row:
        if not isinstance(record, dict):
            raise self._no_columns([record])
        names = self._orders.setdefault(frozenset(record), tuple(record))
        if names is not next(iter(self._orders.values())) and not self._columns(names, False):
            raise UserError(f"{self.name}, {where}: there is no key or no label among its fields, {some(names)}.")
        key, *labels = (record[names[place]] for place in self._chosen(names))
        return Row(where, key, labels)


def _is_named(column: str) -> bool:
    """pandas writes its index under no name, and reads that back as `Unnamed: 0`."""
    return re.fullmatch(r"\s*|Unnamed: \d+|__index_level_\d+__", column) is None
