"""The entries of a list of samples: text with one a line, or a CSV or Parquet table with `key` or `file`."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import kinds

Entries = tuple[pa.Array, pa.Array | None]  # keys or source paths, and their shards if the list gives those

_ROWS_AT_ONCE = 2**16
_NAME_COLUMNS = ("key", "__key__", "file", "file_name", "filename", "path")
_TITLE_ROWS = 20


def read_list(location: str) -> Iterator[Entries]:
    """Yield a list's entries, some thousands at a time."""
    name, kind = storage.redact(location), kinds.extension(location)
    try:
        with storage.open_file(location) as file:
            if kind == "parquet":
                batches = _parquet(pq.ParquetFile(file), name)
            else:
                lines = io.TextIOWrapper(file, "utf-8-sig")
                batches = _in_batches(_csv(lines, name) if kind in ("csv", "tsv") else ([line] for line in lines))
            yield from filter(lambda entries: len(entries[0]), itertools.starmap(_cleaned, batches))
    except UnicodeDecodeError:
        raise UserError(f"{name} is not UTF-8 text. Save it as that, or as Parquet.") from None
    except (pa.ArrowException, csv.Error) as error:
        raise UserError(f"{name} cannot be read: {error}") from None


def shard_stems(shards: pa.Array) -> pa.Array:
    """Return each shard's file name without `.tar`, so that a list may give it with any folder, or none."""
    return pc.replace_substring_regex(shards, r"^.*[/\\]|\.tar(\?.*)?$", "")


def _cleaned(names: pa.Array, shards: pa.Array | None = None) -> Entries:
    names = pc.utf8_trim_whitespace(names.cast(pa.string()))
    names = pc.replace_substring_regex(pc.replace_substring(names, "\\", "/"), r"^(\./)+", "")
    has_name = pc.not_equal(names, "").fill_null(False)
    if shards is None:
        return names.filter(has_name), None
    stems = shard_stems(pc.utf8_trim_whitespace(shards.cast(pa.string()).fill_null("")))
    return names.filter(has_name), stems.filter(has_name)


def _columns(header: Sequence[str]) -> list[int]:
    """Return the place of the names' column and of any `shard` column, or none if the header lacks the first."""
    plain = [cell.strip().lower().replace(" ", "_") for cell in header]
    names = [plain.index(column) for column in _NAME_COLUMNS if column in plain]
    return names[:1] + ([plain.index("shard")] if names and "shard" in plain else [])


def _no_column(name: str, header: Sequence[str]) -> UserError:
    return UserError(f"{name} needs a column `key` or `file`, and has: {', '.join(header)[:300]!r}.")


def _parquet(table: pq.ParquetFile, name: str) -> Iterator[list[pa.Array]]:
    header = table.schema_arrow.names
    if not (places := _columns(header)):
        raise _no_column(name, header)
    for batch in table.iter_batches(_ROWS_AT_ONCE, columns=[header[place] for place in places]):
        yield [batch[header[place]] for place in places]


def _csv(lines: Iterator[str], name: str) -> Iterator[list[str]]:
    """Yield each row's name and any shard.

    The header is the first row that names the column, which also settles the delimiter.
    """
    first_line = ""
    for line in itertools.islice(lines, _TITLE_ROWS):
        first_line = first_line or line.strip()
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            if places := _columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                for row in csv.reader(lines, delimiter=delimiter, skipinitialspace=True):
                    yield [row[place] if place < len(row) else "" for place in places]
                return
    raise _no_column(name, [first_line])


def _in_batches(rows: Iterable[list[str]]) -> Iterator[list[pa.Array]]:
    rows = iter(rows)
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        yield [pa.array(column, pa.string()) for column in zip(*batch, strict=True)]
