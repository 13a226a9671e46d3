"""Finding the index of a dataset's captions, or building it. The images' index stays as it is."""

import hashlib
import json
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.captions import TABLE_FILE, Captions
from vitrail.pipeline.index.indexing import IndexRequest, scans_of
from vitrail.pipeline.index.layout import RECORD
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sources import files, shards
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.captions import TEXT, CaptionField, choose_field
from vitrail.pipeline.sources.shards import Source
from vitrail.pipeline.tasks import StartRay

if TYPE_CHECKING:
    from vitrail.pipeline.index.scans import Scan
    from vitrail.pipeline.sources.label_files import SideLabels

_Rows = tuple[NDArray[np.void], NDArray[np.bool_]]  # records, and which of them have a usable caption
_AT_ONCE = 1 << 16


def open_captions(
    source: Source, index: Index, *, write_under: str | None, start_ray: StartRay | None = None
) -> Captions | None:
    """Return the captions of the source's `index`, or None if it has none and the source names none.

    A label file's column goes before the shards' members. The other arguments are as for `find_index`.
    """
    field = choose_field(source.caption, index.manifest["fields"])
    if not (field or source.labels or source.caption):
        return None
    request = IndexRequest(source, shards.list_shards(source))
    name = hashlib.sha256(json.dumps([index.manifest["check"], source.caption or TEXT]).encode()).hexdigest()[:20]
    places = request.places(write_under)
    folders = [f"{place}/captions-{name}" for place in places]
    folder = next((folder for folder in folders if files.file_at(f"{folder}/manifest.json")), None)
    if folder is None:
        folder, side = folders[-1], request.side_file()
        if side and side.has_captions:
            _index_table(folder, index, side)
        elif field:
            scans = scans_of(request, places, start_ray, with_captions=True)
            _write(folder, index, _rows_of_shards(index, scans), index.shard_table())
        elif source.caption:
            raise _no_captions(source, index)
        else:
            return None
    if field is None or files.file_at(f"{folder}/{TABLE_FILE}"):
        captions = Captions(Index(folder, folder), CaptionField(TEXT), in_shards=False)
    else:
        captions = Captions(Index(folder, index.home, signed=request.listing.signed()), field, in_shards=True)
    if captions.empty < index.samples:
        return captions
    if source.caption:
        raise _no_captions(source, index)
    return None


def _no_captions(source: Source, index: Index) -> UserError:
    return UserError(
        f"No sample of {source} has a caption in `{source.caption}`. Its fields are "
        f"{', '.join(index.manifest['fields'])}. `caption:` (--caption) is txt, json:<field> or a label file's column."
    )


def _rows_of_shards(index: Index, scans: list["Scan"]) -> Iterator[_Rows]:
    """Yield the captions' addresses for each shard. An index may leave samples out, so offsets pair the two up."""
    from vitrail.pipeline.index.scans import rows_of

    counts = index.shard_table()["samples"]
    starts = dict(zip((scan.name for scan in scans), np.cumsum([0, *counts]).tolist(), strict=False))
    used = {scan.name: count for scan, count in zip(scans, counts, strict=True)}
    for scan, table in rows_of([scan for scan in scans if used[scan.name]]):
        indexed = index.locate(np.arange(used[scan.name]) + starts[scan.name]).offset
        table = table.filter(np.isin(table["offset"].to_numpy().astype(np.int64), indexed))
        records = np.zeros(len(table), RECORD)
        for column in ("offset", "length", "checksum"):
            records[column] = table[f"caption_{column}"].to_numpy()
        yield records, table["has_caption"].to_numpy()


def _index_table(folder: str, index: Index, side: "SideLabels") -> None:
    """Copy a label file's captions into TABLE_FILE in the order of the samples, and index them there."""

    def rows() -> Iterator[_Rows]:
        location = f"{folder}/{TABLE_FILE}"
        with storage.staged(location, storage.readers_of([side.url], location)) as draft, draft.open("wb") as file:
            for start in range(0, index.samples, _AT_ONCE):
                names = index.names(np.arange(start, min(start + _AT_ONCE, index.samples))).to_pylist()
                records = np.zeros(len(names), RECORD)
                for place, name in enumerate(names):
                    row = side.find(name["file"] or name["key"], name["shard"]) or side.find(name["key"], name["shard"])
                    data = "\n".join(row.captions if row else ()).encode()
                    records[place] = file.tell(), len(data), zlib.crc32(data), 0, 0
                    file.write(data)
                yield records, records["length"] > 0

    _write(folder, index, rows(), {"name": [TABLE_FILE], "samples": [index.samples]})


def _write(folder: str, index: Index, rows: Iterator[_Rows], shard_table: dict[str, list[Any]]) -> None:
    import pyarrow as pa

    from vitrail.pipeline.index.writer import IndexWriter, Numbering

    with IndexWriter(folder, index.manifest["salt"], Numbering(classes=2)) as writer:
        for records, is_usable in rows:
            writer.add(records, is_usable.astype(np.int32)[:, None], pa.nulls(len(records), pa.string()))
        writer.finish(shard_table, {}, 0, Account())
