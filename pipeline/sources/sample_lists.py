"""The entries of a list of samples: text with one a line, or a CSV or Parquet table with `key` or `file`."""

import csv
import io
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources import files, kinds

UID = "uid"  # how DataComp names a sample, in its tables and in each sample's .json

_ROWS_AT_ONCE = 2**16
_NAME_COLUMNS = ("key", "__key__", "file", "file_name", "filename", "path", UID)
_TITLE_ROWS = 20
_YES, _NO = ("true", "1", "1.0", "yes", "y", "x"), ("false", "0", "0.0", "no", "n", "")


class Entries(NamedTuple):
    """Some of a list's entries."""

    names: pa.Array  # keys, source paths or uids
    shards: pa.Array | None  # if the list gives them
    are_uids: bool


def files_of(location: str) -> list[str]:
    """Return the list's file, or the Parquet files in its folder."""
    if files.file_at(location):
        return [location]
    parts = [storage.join(location, name) for name in storage.names(location) if kinds.extension(name) == "parquet"]
    if not parts:
        raise UserError(f"The list {storage.redact(location)} does not exist, or is a folder with no Parquet file.")
    return parts


def read_list(location: str) -> Iterator[Entries]:
    """Yield a list's entries, some thousands at a time."""
    for path in files_of(location):
        name, kind = storage.redact(path), kinds.extension(path)
        try:
            with storage.open_file(path) as file:
                if kind == "parquet":
                    batches = _parquet(pq.ParquetFile(file), name)
                else:
                    lines = io.TextIOWrapper(file, "utf-8-sig")
                    batches = _csv(lines, name) if kind in ("csv", "tsv") else _in_batches(["key"], zip(lines))
                yield from filter(lambda entries: len(entries.names), (_cleaned(batch, name) for batch in batches))
        except UnicodeDecodeError:
            raise UserError(f"{name} is not UTF-8 text. Save it as that, or as Parquet.") from None
        except (pa.ArrowException, csv.Error) as error:
            raise UserError(f"{name} cannot be read: {error}") from None


def shard_stems(shards: pa.Array) -> pa.Array:
    """Return each shard's file name without `.tar`, so that a list may give it with any folder, or none."""
    return pc.replace_substring_regex(pc.utf8_trim_whitespace(shards), r"^.*[/\\]|\.tar(\?.*)?$", "")


def _cleaned(columns: dict[str, pa.Array], name: str) -> Entries:
    """Return the entries of the rows that have a name, and that the table does not itself leave out."""
    names = pc.utf8_trim_whitespace(next(iter(columns.values())).cast(pa.string()))
    if b"\\" in (text := bytes(names.buffers()[2] or b"")) or b"./" in text:
        names = pc.replace_substring_regex(pc.replace_substring(names, "\\", "/"), r"^(\./)+", "")
    wanted = pc.not_equal(names, "").fill_null(False)
    if "keep" in columns:
        wanted = pc.and_(wanted, _truths(columns["keep"], name))
    if "status" in columns:  # img2dataset lists the images that it could not get too
        wanted = pc.and_not(wanted, pc.starts_with(columns["status"].cast(pa.string()), "failed_to_").fill_null(False))
    shards = columns["shard"].cast(pa.string()).filter(wanted) if "shard" in columns else None
    return Entries(names.filter(wanted), shards, UID in columns)


def _truths(column: pa.Array, name: str) -> pa.Array:
    if pa.types.is_boolean(column.type):
        return column.fill_null(False)
    words = pc.utf8_lower(pc.utf8_trim_whitespace(column.cast(pa.string()).fill_null("")))
    if unknown := set(words.unique().to_pylist()) - {*_YES, *_NO}:
        raise UserError(f"{name}: its column `keep` should be true or false, not {min(unknown)[:60]!r}.")
    return pc.is_in(words, pa.array(_YES))


def _columns(header: Sequence[str]) -> dict[str, int]:
    """Return the places of the names' column and then of the others that matter, or none if it lacks the first."""
    plain = [cell.strip().lower().replace(" ", "_") for cell in header]
    names = [column for column in _NAME_COLUMNS if column in plain][:1]
    others = ["keep", "status"] if names == [UID] else ["keep", "status", "shard"]
    return {column: plain.index(column) for column in names + others if names and column in plain}


def _no_column(name: str, header: Sequence[str]) -> UserError:
    return UserError(f"{name} needs a column `key` or `file`, and has: {', '.join(header)[:300]!r}.")


def _parquet(table: pq.ParquetFile, name: str) -> Iterator[dict[str, pa.Array]]:
    header = table.schema_arrow.names
    if not (places := _columns(header)):
        raise _no_column(name, header)
    for group in range(table.num_row_groups):  # one at a time, or the reader keeps what it has read
        for batch in table.iter_batches(_ROWS_AT_ONCE, [group], [header[place] for place in places.values()]):
            yield {column: batch[header[place]] for column, place in places.items()}


def _csv(lines: Iterator[str], name: str) -> Iterator[dict[str, pa.Array]]:
    """Return a table's batches. Its header is the first row that names the column, which also settles the delimiter."""
    first_line = ""
    for line in itertools.islice(lines, _TITLE_ROWS):
        first_line = first_line or line.strip()
        for delimiter in sorted(",;\t|", key=line.count, reverse=True):
            if places := _columns(next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])):
                rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
                return _in_batches(
                    places, ([row[at] if at < len(row) else "" for at in places.values()] for row in rows)
                )
    raise _no_column(name, [first_line])


def _in_batches(header: Iterable[str], rows: Iterator[Sequence[str]]) -> Iterator[dict[str, pa.Array]]:
    while batch := list(itertools.islice(rows, _ROWS_AT_ONCE)):
        yield {name: pa.array(cells, pa.string()) for name, cells in zip(header, zip(*batch, strict=True), strict=True)}
