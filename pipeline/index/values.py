"""Fields of the samples' `.json` members, in files beside the index. One pass over the shards finds any new ones."""

import functools
import hashlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index import freshness
from vitrail.pipeline.index.indexing import TASK_BYTES, TASK_SHARDS
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources import tar
from vitrail.pipeline.sources.captions import JSON
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import field_of
from vitrail.pipeline.sources.samples import Fields, samples_of
from vitrail.pipeline.tasks import StartRay, run_tasks

FORMAT = 1
_COLUMNS = pa.schema({"number": pa.float64(), "text": pa.string()})


@dataclass(frozen=True)
class FieldValues:
    """Reads fields of an index's samples. A value is a `number`, a `text`, or both; a missing one is neither."""

    index: Index
    folder: str  # where they are kept
    image: str | None = None  # the dataset key
    start_ray: StartRay | None = None

    def read(self, paths: Sequence[str]) -> Iterator[list[pa.Table]]:
        """Yield a table for each of `paths`, with a row for each sample in stored order, a few shards at a time."""
        if JSON not in (fields := self.index.manifest["fields"]):
            raise UserError(f"`{paths[0]}` is read from each sample's .json, and they have only {', '.join(fields)}.")
        folders = {path: self._folder_of(path) for path in paths}
        groups = list(self._groups())
        stored = set.intersection(*(set(storage.names(folder)) for folder in folders.values()))
        if unread := [group for group in groups if _file_name(group) not in stored]:
            work = functools.partial(_extract, self.index, self.image, folders)
            is_large = sum(self.index.shard_table()["size"]) > freshness.IN_PROCESS_BYTES
            with progress(f"Reading {', '.join(paths)}", sum(map(len, unread)), "shards") as advance:
                for count in run_tasks(work, unread, self.start_ray if is_large else None):
                    advance(count)
        for group in groups:
            files = (storage.read(storage.join(folders[path], _file_name(group))) for path in paths)
            yield [pq.read_table(pa.BufferReader(data), use_threads=False) for data in files]

    def example_fields(self) -> list[str]:
        """Return the fields of the first sample's `.json`, for a message."""
        document = _documents(self.index, self.image, int(self.index.shards_of(np.zeros(1, np.int64))[0]))[0]
        return list(document)[:30] if isinstance(document, dict) else []

    def _folder_of(self, path: str) -> str:
        name = hashlib.sha256(json.dumps([FORMAT, self.index.manifest["check"], path]).encode()).hexdigest()[:20]
        return storage.join(self.folder, f"values-{name}")

    def _groups(self) -> Iterator[range]:
        sizes, first, size = self.index.shard_table()["size"], 0, 0
        for shard, shard_size in enumerate(sizes):
            size += shard_size
            if size >= TASK_BYTES or shard + 1 in (first + TASK_SHARDS, len(sizes)):
                yield range(first, shard + 1)
                first, size = shard + 1, 0


def _file_name(shards: range) -> str:
    return f"{shards.start:07}-{shards.stop:07}.parquet"


def _extract(index: Index, image: str | None, folders: dict[str, str], shards: range) -> int:
    """Read some shards, and store each field's values in its folder. Return the number of shards."""
    tables: dict[str, list[pa.Table]] = {path: [] for path in folders}
    for shard in shards:
        documents = _documents(index, image, shard)
        for path in folders:
            rows = [_as_row(document, path) for document in documents]
            tables[path].append(pa.table([[row[0] for row in rows], [row[1] for row in rows]], schema=_COLUMNS))
    for path, folder in folders.items():
        location = storage.join(folder, _file_name(shards))
        with storage.staged(location, storage.readers_of(map(index.shard_url, shards), location)) as draft:
            pq.write_table(pa.concat_tables(tables[path]), draft, compression="zstd")
    return len(shards)


def _documents(index: Index, image: str | None, shard: int) -> list[object]:
    """Return the parsed `.json` of each indexed sample of a shard, or None where it is missing or no JSON."""
    ids, url = index.ids_in(shard), index.shard_url(shard)
    if not ids:
        return []
    members = tar.members(freshness.chunks(File(url, index.shard_size(shard), 0)))
    by_offset = {}
    try:
        for sample in samples_of(members, Fields.of(image, None, labelled=False), Counter()):
            with suppress(KeyError, ValueError, RecursionError):
                by_offset[sample.offset] = json.loads(sample.texts[JSON].data)
    except tar.BadShard as error:
        raise UserError(f"{storage.redact(url)} {error}. Run `vitrail index` on the dataset again.") from None
    return [by_offset.get(offset) for offset in index.locate(ids).offset.tolist()]


def _as_row(document: object, path: str) -> tuple[float | None, str | None]:
    try:
        value = field_of(document, path)
    except ValueError:
        return None, None
    if isinstance(value, bool):
        return None, str(value).lower()
    if not isinstance(value, str | int | float):
        return None, None
    text = value.encode(errors="replace").decode() if isinstance(value, str) else None
    with suppress(ValueError, OverflowError):
        if math.isfinite(number := float(value)):
            return number, text
    return None, text
