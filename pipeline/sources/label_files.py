"""Labels from a side file keyed by sample: Parquet, CSV, JSON, JSON Lines, or ImageNet ReaL's real.json."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.index.scans import LABEL_COLUMNS, label_columns
from vitrail.pipeline.sources import files
from vitrail.pipeline.sources.labels import Label, Labels, from_text, from_value, plain_name
from vitrail.pipeline.sources.samples import IMAGE_FIELDS

KEY_COLUMNS = ("key", "__key__", "file_name", "filename", "file", "path", "image_id", "image", "id")
LABEL_COLUMN_NAMES = ("label", "labels", "cls", "class", "target")
_TITLE_ROWS = 20
_IMAGENET_VALIDATION = re.compile(r"ILSVRC2012_val_(\d{8})")

Row = tuple[str, object, object]  # where it is, for messages; the key; the label


class SideLabels:
    """A whole side file, in memory while an index is built."""

    def __init__(self, url: str, column: str | None) -> None:
        self._name = storage.redact(url)
        self._by_position = False
        self._labels: dict[str, Label] = {}
        self._wanted = (column.removeprefix("json:").lower(),) if column else LABEL_COLUMN_NAMES
        suffix = url.rpartition(".")[2].lower()
        readers = {"parquet": self._parquet, "json": self._json, "jsonl": self._lines}
        readers |= {"csv": self._csv, "tsv": self._csv}
        if suffix not in readers:
            raise UserError(f"{self._name}: a label file's name ends in .{', .'.join(readers)}.")
        for where, key, value in readers[suffix](url):
            try:
                label = _from_cell(str(value)) if suffix in ("csv", "tsv") else from_value(value)
            except ValueError as error:
                raise UserError(f"{self._name}, {where}: the label of {key!r} cannot be read: {error}.") from None
            if self._labels.setdefault(_plain_key(str(key)), label) != label:
                raise UserError(f"{self._name}, {where}: the key {key!r} comes twice, with different labels.")
        if not self._labels:
            raise UserError(f"{self._name} holds no labels.")
        several = [label for label in self._labels.values() if isinstance(label, Labels)]
        self.multi_label = bool(several)
        self.classes = max((labels.classes for labels in several), default=0)

    def attach(self, table: pa.Table, shard: str) -> pa.Table:
        """A shard's samples, with this file's labels."""
        labels = [self.label(key, shard) for key in table["key"].to_pylist()]
        for field, column in zip(LABEL_COLUMNS, label_columns(labels), strict=True):
            table = table.set_column(table.schema.get_field_index(field.name), field, column)
        return table

    def label(self, key: str, shard: str) -> Label:
        if self._by_position:
            if not (match := _IMAGENET_VALIDATION.search(key)):
                raise UserError(
                    f"{self._name} is a plain list, as ReaL's real.json is, so keys must hold ILSVRC2012_val_<number>, "
                    f"and sample {key!r} of {shard} does not. Give the labels as an object keyed by sample."
                )
            spellings = [str(int(match[1]))]
        else:
            path = plain_name(key).removeprefix("./")
            name = path.rpartition("/")[2]
            # A spreadsheet drops the zeros in front of a number.
            spellings = [path, name, name.lstrip("0") or "0" if name.isdecimal() else name]
        for spelling in spellings:
            if (label := self._labels.get(spelling)) is not None:
                return label
        raise UserError(
            f"{self._name} has no label for sample {key!r} of {shard}. Its keys look like "
            f"{next(iter(self._labels))!r}. Give a sample the label -1 to leave it out."
        )

    def _columns(self, names: Iterable[object]) -> tuple[int, int] | None:
        plain = [str(name).strip().lower() for name in names]
        key = next((name for name in KEY_COLUMNS if name in plain), None)
        label = next((name for name in self._wanted if name in plain), None)
        if key is None or label is None:
            return None
        if plain.count(key) > 1 or plain.count(label) > 1:
            raise UserError(f"{self._name} has two columns with the same name: {', '.join(plain)}.")
        return plain.index(key), plain.index(label)

    def _no_columns(self, names: Iterable[object]) -> UserError:
        return UserError(
            f"{self._name} needs a column `key` and a column `{self._wanted[0]}`, and has: "
            f"{', '.join(map(str, names))[:300]!r}. The dataset key `label:` (--label) picks another label column."
        )

    def _parquet(self, url: str) -> Iterator[Row]:
        fs, path = storage.filesystem(url)
        try:
            with fs.open(path, "rb") as file:
                parquet = pq.ParquetFile(file)
                names = parquet.schema_arrow.names
                if not (places := self._columns(names)):
                    raise self._no_columns(names)
                key, label = (names[place] for place in places)
                batches = parquet.iter_batches(columns=[key, label])
                for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    yield f"row {number}", row[key], row[label]
        except pa.ArrowException as error:
            raise UserError(f"{self._name} cannot be read as Parquet: {error}") from None

    def _csv(self, url: str) -> Iterator[Row]:
        text = files.read_text(url)
        try:
            # The header is the first row that names both columns, which also settles the delimiter.
            for delimiter in ",;\t|":
                rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
                for _, header in zip(range(_TITLE_ROWS), rows, strict=False):
                    if places := self._columns(header):
                        yield from self._csv_rows(rows, header, *places)
                        return
        except csv.Error as error:
            raise UserError(f"{self._name}, line {rows.line_num}: {error}") from None
        raise self._no_columns(text.strip().splitlines()[:1])

    def _csv_rows(self, rows: Any, header: list[str], key: int, label: int) -> Iterator[Row]:
        for row in rows:
            if any(cell.strip() for cell in row[len(header) :]):
                raise UserError(f"{self._name}, line {rows.line_num}: there are more cells than the header has.")
            cells = [cell.strip() for cell in row] + [""] * len(header)
            if row != header and cells[key] and (len(row) > 1 or not cells[key].startswith("#")):
                yield f"line {rows.line_num}", cells[key], cells[label]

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
            raise UserError(f"{self._name}{where} is not valid JSON: {error}") from None

    def _json(self, url: str) -> Iterator[Row]:
        content = self._parse(files.read_text(url), "")
        if isinstance(content, dict):
            yield from ((f"key {key!r}", key, value) for key, value in content.items())
        elif isinstance(content, list) and content and isinstance(content[0], list):
            self._by_position = True
            yield from ((f"entry {number}", number, value) for number, value in enumerate(content, 1))
        elif isinstance(content, list):
            yield from (self._record(record, f"entry {number}") for number, record in enumerate(content, 1))
        else:
            raise UserError(f"{self._name} should hold an object from key to label, or a list of records.")

    def _lines(self, url: str) -> Iterator[Row]:
        for number, line in enumerate(files.read_text(url).split("\n"), 1):
            if line.strip():
                yield self._record(self._parse(line, f", line {number},"), f"line {number}")

    def _record(self, record: object, where: str) -> Row:
        if not isinstance(record, dict) or not (places := self._columns(record)):
            raise self._no_columns(record if isinstance(record, dict) else [record])
        values = list(record.values())
        return where, values[places[0]], values[places[1]]


def _plain_key(key: str) -> str:
    """A key as shards have it, from one that may be written as a file's name."""
    stem, dot, suffix = plain_name(key).replace("\\", "/").removeprefix("./").rpartition(".")
    return stem if dot and suffix.lower() in IMAGE_FIELDS else stem + dot + suffix


def _from_cell(text: str) -> Label:
    """A CSV cell: one class, or several class numbers as `3 17` or `[3, 17]`."""
    if text.startswith("["):
        return from_value(json.loads(text))
    if re.fullmatch(r"[0-9]+( +[0-9]+)+", text):
        return from_value([int(number) for number in text.split()])
    return from_text(text)
