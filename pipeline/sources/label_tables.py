"""The rows of a label file: Parquet, CSV, a spreadsheet, JSON, JSON Lines, or ImageNet ReaL's real.json."""

import csv
import functools
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import files, kinds, split_column, spreadsheets
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.captions import caption_columns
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
_ROW_WITHIN = re.compile(rf"\n[^\n]*\.(jpe?g|png|webp)[{_DELIMITERS}]", re.IGNORECASE)  # a caption that swallowed a row


class TableRow(NamedTuple):
    """One row of a label file, with its cells as they were written."""

    where: str  # for messages
    key: object
    cells: list[object]  # the label, a cell for each one-hot column, or none in a file that has no labels
    others: dict[str, object]  # the cells of the columns that may hold splits, and of all others beside captions


class NoColumns(UserError):
    """A file has no columns for a key and a label, so it may be no label file at all."""


_Lines = Iterator[tuple[str, list[str]]]  # each row's place in words, and its cells


def _plain(column: object) -> str:
    """Return a column's name in a form under which `File Name`, `file_name` and `FileName` are the same."""
    return re.sub(r"[\s_.-]", "", str(column).lower())


class LabelTable:
    """Reads the rows of a label file in any format, and works out which columns hold the key and the label.

    `guess` lets the columns beside the key be the label when none has a label's name.
    """

    def __init__(
        self,
        url: str,
        data: bytes | None,
        key: str | None,
        label: LabelSetting,
        guess: bool,
        account: Account,
        caption: str | None = None,
    ) -> None:
        self.name = storage.redact(url)
        self.one_hot: list[str] = []  # the classes, where each has a column
        self.by_position = False
        self.is_text = kinds.extension(url) in ("csv", "tsv", "txt", *kinds.SPREADSHEETS)
        self.columns: list[str] = []  # the key's, then the label's
        self.unused: list[str] = []  # the other columns
        self.caption_column: str | None = None  # which is among `unused`
        self._caption_names = caption_columns(caption)
        self.guessed = False  # whether the label's columns were taken for want of others
        self._url, self._data, self._account = url, data, account
        self._key, self._label, self._guess = key, label, guess
        self._chosen = functools.cache(self._choose)
        self._orders: dict[frozenset[str], tuple[str, ...]] = {}  # records may list their fields in any order

    def rows(self) -> Iterator[TableRow]:
        """Yield the file's rows. `columns`, `one_hot` and the like are filled in as they are read."""
        readers = {"parquet": self._parquet, "json": self._json, "jsonl": self._lines}
        readers |= dict.fromkeys(("csv", "tsv", "txt"), self._csv)
        readers |= dict.fromkeys(kinds.SPREADSHEETS, self._spreadsheet)
        if (suffix := kinds.extension(self._url)) not in readers:
            raise UserError(f"{self.name}: a label file's name ends in .{', .'.join(readers)}. Save it as CSV.")
        return readers[suffix]()

    def _place(self, names: Sequence[str], wanted: Sequence[str]) -> int | None:
        """Return the position in `names` of the first of `wanted` that is there, in any spelling."""
        plain = list(map(_plain, names))
        for name in wanted:
            alike = [place for place, plain_column in enumerate(plain) if plain_column == _plain(name)]
            if len(alike) > 1:
                alike = [place for place in alike if names[place].strip() == name]
                if len(alike) != 1:
                    raise UserError(f"{self.name} has two columns with the same name: {', '.join(names)}.")
            if alike:
                return alike[0]
        return None

    def _columns(self, names: Sequence[str], guess: bool) -> list[int] | None:
        """Return the positions of the key and of the label's columns, or None if the header `names` lacks them."""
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
            if labels == [None] and self._place(names, self._caption_names) not in (None, key):
                return [key]
            if labels == [None] and guess:
                others = [place for place, name in enumerate(names) if place != key and _is_named(name)]
                labels = [place for place in others if not split_column.is_likely(names[place])]
                if others and not labels:
                    return [key]
            elif labels == [None] and not self._guess and any(map(split_column.is_certain, names)):
                return [key]
        label_places = [place for place in labels if place is not None]
        if not label_places or len(label_places) < len(labels) or key in label_places:
            return None
        return [key, *label_places]

    def _choose(self, names: tuple[str, ...]) -> list[int]:
        named = self._columns(names, False)
        if not (places := named or self._columns(names, self._guess)):
            raise self.no_columns(names)
        if len(places) > 2:
            self.one_hot = [plain_name(names[place]) for place in places[1:]]
        self.guessed = not named
        self._use(names, places)
        return places

    def _use(self, names: Sequence[str], places: list[int]) -> None:
        self.columns = [names[place].strip() for place in places]
        others = (name.strip() for place, name in enumerate(names) if place not in places and _is_named(name))
        self.unused = list(dict.fromkeys([*self.unused, *others]))
        if (place := self._place(self.unused, self._caption_names)) is not None:
            self.caption_column = self.unused[place]

    def no_columns(self, names: Sequence[object]) -> UserError:
        """Return the error for a header that lacks the key's column or the label's."""
        label = self._label if isinstance(self._label, str) else ", ".join(self._label or ["label"])
        return NoColumns(
            f"{self.name} needs a column `{self._key or 'key'}` and a column `{label}`, and has: "
            f"{', '.join(map(str, names))[:300]!r}. The dataset keys `key:` (--key) and `label:` (--label) pick "
            "columns by the names in the header."
        )

    def _parquet(self) -> Iterator[TableRow]:
        try:
            with storage.open_file(self._url) if self._data is None else io.BytesIO(self._data) as file:
                parquet = pq.ParquetFile(file)
                names = tuple(parquet.schema_arrow.names)
                key, *labels = (names[place] for place in self._chosen(names))
                schema = parquet.schema_arrow
                others = [f.name for f in schema if f.name in self.unused and split_column.may_be(f.name, f.type)]
                if self.caption_column:
                    others = [name for name in names if name in self.unused]
                batches = parquet.iter_batches(columns=[key, *labels, *others])
                for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
                    yield TableRow(
                        f"row {number}",
                        row[key],
                        [row[label] for label in labels],
                        {name: row[name] for name in others},
                    )
        except pa.ArrowException as error:
            raise UserError(f"{self.name} cannot be read as Parquet: {error}") from None

    def _csv(self) -> Iterator[TableRow]:
        text = files.read_text(self._url, self._data)

        def lines(delimiter: str) -> _Lines:
            rows = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
            try:
                yield from ((f"line {rows.line_num}", row) for row in rows)
            except csv.Error as error:
                raise UserError(f"{self.name}, line {rows.line_num}: {error}") from None

        # The header is the first row that names the columns, which also settles the delimiter.
        for guess in (False, self._guess):
            for rows in map(lines, _DELIMITERS):
                if header := self._find_header(rows, guess):
                    return self._text_rows(rows, header, self._chosen(tuple(header)))
        for delimiter in _DELIMITERS + " ":
            if header := self._header_of_bare_rows(lines(delimiter)):
                return self._text_rows(lines(delimiter), header, [0, 1])
        raise self.no_columns(text.strip().splitlines()[:1])

    def _spreadsheet(self) -> Iterator[TableRow]:
        """Read the sheet of labels, and every other sheet with the same header. Their names may be the splits."""
        sheets = spreadsheets.read_sheets(self.name, storage.read(self._url) if self._data is None else self._data)

        def lines(name: str) -> _Lines:
            return ((f"sheet {name!r}, row {number}", row) for number, row in enumerate(sheets[name], 1))

        def names_images(name: str) -> bool:
            return any(kinds.is_image(cell.strip()) for row in sheets[name][: 2 * _TITLE_ROWS] for cell in row)

        tables = {}
        for name in list(filter(names_images, sheets)) or sheets:
            for guess in (False, self._guess):
                if header := self._find_header(rows := lines(name), guess):
                    tables[name] = rows, header, self._columns(header, guess) or []
                    break
            else:
                if header := self._header_of_bare_rows(lines(name)):
                    tables[name] = lines(name), header, [0, 1]
        if not tables:
            raise self.no_columns(next((row for rows in sheets.values() for row in rows if any(row)), []))
        used = {name: [_plain(header[place]) for place in places] for name, (_, header, places) in tables.items()}
        first = next(iter(tables))
        if self._columns(tables[first][1], self._guess):
            self._chosen(tuple(tables[first][1]))
        for name in sheets:
            if used.get(name) == used[first]:
                for row in self._text_rows(*tables[name]):
                    yield row._replace(others={**row.others, split_column.SHEET: name})
            elif any(map(any, sheets[name])):
                self._account.leave_out("sheet", f"its columns are not those of the sheet {first!r}", name)

    def _find_header(self, rows: _Lines, guess: bool) -> list[str] | None:
        """Return the first row that names the columns, and leave `rows` just after it."""
        for _, header in itertools.islice(rows, _TITLE_ROWS):
            if self._columns(header, guess):
                return header
            if any(kinds.is_image(cell.strip()) for cell in header):
                break  # data already: a later row is no header
        return None

    def _header_of_bare_rows(self, rows: _Lines) -> list[str] | None:
        """Return names for the columns of rows such as `a.jpg 3`. Tiny ImageNet's file has a box after each label."""
        if not self._guess or self._key or self._label:
            return None
        first = next((row for _, row in rows if any(cell.strip() for cell in row)), [])
        widths = (2, 6) if self.name.endswith("val_annotations.txt") else (2,)
        if len(first) not in widths or not kinds.is_image(first[0].strip()):
            return None
        header = [f"column {place + 1}" for place in range(len(first))]
        self._use(header, [0, 1])
        return header

    def _text_rows(
        self, rows: Iterable[tuple[str, list[str]]], header: list[str], places: list[int]
    ) -> Iterator[TableRow]:
        width = max(place + 1 for place, name in enumerate(header) if name.strip() or place in places)
        others = {name.strip(): place for place, name in enumerate(header) if place not in places and _is_named(name)}
        for where, row in rows:
            cells = [cell.strip() for cell in row] + [""] * (width - len(row))
            if row == header or not any(cells) or (cells[0].startswith("#") and not any(cells[1:])):
                continue
            if any(cells[width:]) and kinds.extension(self._url) not in kinds.SPREADSHEETS:
                raise UserError(
                    f"{self.name}, {where}: there are more cells than the header has. "
                    "A cell that holds the delimiter needs quotes around it."
                )
            key, *labels = (cells[place] for place in places)
            caption = cells[others[self.caption_column]] if self.caption_column in others else ""
            is_cut = any("\n" in cell and not cell.startswith("[") for cell in (key, *labels))
            if is_cut or _ROW_WITHIN.search(caption):
                raise UserError(f"{self.name}, {where}: a cell spans several lines. Is a quote above left open?")
            yield TableRow(where, key, list(labels), {name: cells[place] for name, place in others.items()})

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

    def _json(self) -> Iterator[TableRow]:
        content = self._parse(files.read_text(self._url, self._data), "")
        self.by_position = isinstance(content, list) and bool(content) and isinstance(content[0], list)
        if isinstance(content, list) and not self.by_position:
            yield from (self._record(record, f"entry {number}") for number, record in enumerate(content, 1))
        elif isinstance(content, dict) and (self._key or self._label):
            raise UserError(
                f"{self.name} is an object from key to label, with no columns for `key` or `label` to pick."
            )
        elif isinstance(content, dict):
            yield from (TableRow(f"key {key!r}", key, [value], {}) for key, value in content.items())
        elif isinstance(content, list):
            yield from (TableRow(f"entry {number}", number, [value], {}) for number, value in enumerate(content, 1))
        else:
            raise UserError(f"{self.name} should hold an object from key to label, or a list of records.")

    def _lines(self) -> Iterator[TableRow]:
        for number, line in enumerate(re.split(r"\r\n?|\n", files.read_text(self._url, self._data)), 1):
            if line.strip():
                yield self._record(self._parse(line, f", line {number},"), f"line {number}")

    def _record(self, record: object, where: str) -> TableRow:
        if not isinstance(record, dict):
            raise self.no_columns([record])
        names = self._orders.setdefault(frozenset(record), tuple(record))
        if names is not next(iter(self._orders.values())) and not self._columns(names, False):
            raise UserError(f"{self.name}, {where}: there is no key or no label among its fields, {some(names)}.")
        used = [names[place] for place in self._chosen(names)]
        key, *labels = (record[name] for name in used)
        return TableRow(where, key, labels, {name: value for name, value in record.items() if name not in used})


def _is_named(column: str) -> bool:
    """Return whether a column has a real name. pandas writes its index under none, and reads `Unnamed: 0` back."""
    return re.fullmatch(r"\s*|Unnamed: \d+|__index_level_\d+__", column) is None
