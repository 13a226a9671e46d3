"""Reading an index: where each sample's image lies, and its labels."""

import itertools
import mmap
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vitrail.cluster import storage
from vitrail.errors import Outage
from vitrail.pipeline.index.files import IndexFiles
from vitrail.pipeline.index.layout import KEYS_A_GROUP, RECORD, label_seals, seals
from vitrail.pipeline.sources import shards
from vitrail.pipeline.sources.account import Account

if TYPE_CHECKING:
    import pyarrow as pa

_OPAQUE = np.dtype((np.void, RECORD.itemsize))
_GROUPS_AT_ONCE = 8
_SORTED_BELOW = 0.9  # of `mixing`


@dataclass(frozen=True)
class Addresses:
    """Where images lie: each array has one entry a sample."""

    shard: NDArray[np.int64]
    offset: NDArray[np.int64]
    length: NDArray[np.int64]
    checksum: NDArray[np.uint32]  # zlib.crc32 of the image's bytes


def _advice(ids: NDArray[np.int64]) -> int:
    """Return the `madvise` flag for reading these records.

    The kernel reads far around a missing page. That speeds a scan up, but costs a shuffled batch gigabytes.
    """
    pages = np.ptp(ids) * RECORD.itemsize // mmap.PAGESIZE if len(ids) else 0
    return mmap.MADV_RANDOM if pages > len(ids) else mmap.MADV_NORMAL


class Index:
    """The samples of a list of shards, numbered from 0 in stored order. Nothing is read until it is asked for."""

    def __init__(self, folder: str, home: str, digest: str | None = None, signed: dict[int, str] | None = None) -> None:
        self.folder = folder
        self.home = home  # shards are named from here
        self.signed = signed or {}  # the shards whose URLs are not stored, since they hold secrets
        self.files = IndexFiles(folder, home, digest)
        self.digest: str = digest or self.manifest["digest"]

    def __reduce__(self) -> tuple[type["Index"], tuple[str, str, str, dict[int, str]]]:
        return Index, (self.folder, self.home, self.digest, self.signed)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Index) and self.__reduce__() == other.__reduce__()

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"Index({storage.redact(self.folder)!r})"

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The contents of `manifest.json`."""
        return self.files.manifest

    @property
    def samples(self) -> int:
        """The number of samples."""
        return int(self.manifest["samples"])

    @property
    def classes(self) -> int:
        """The number of classes, which is 0 with no labels."""
        return int(self.manifest["classes"])

    @property
    def account(self) -> Account:
        """The account of what the shards and the label file held beside the samples. It is empty if none is stored."""
        return Account.from_json(self.manifest["account"]) if "account" in self.manifest else Account()

    @property
    def string_labels(self) -> bool:
        """Whether the labels were written as names, and not as numbers."""
        return bool(self.manifest["string_labels"])

    @property
    def multi_label(self) -> bool:
        """Whether a sample may have several labels."""
        return bool(self.manifest["multi_label"])

    @property
    def mean_bytes(self) -> float:
        """The mean size of an encoded image."""
        return float(self.manifest["image_bytes"] / self.samples)

    @property
    def class_sorted(self) -> bool:
        """Whether neighbouring samples share a class clearly more often than they would after a shuffle."""
        return bool(self.manifest["mixing"] < _SORTED_BELOW)

    @property
    def shard_count(self) -> int:
        return int(self.manifest["shards"])

    @cached_property
    def class_names(self) -> tuple[str, ...] | None:
        """The class names in order, or None if the labels are bare numbers."""
        names = self.files.json("classes.json")["names"]
        return None if names is None else tuple(names)

    @cached_property
    def class_counts(self) -> NDArray[np.int64]:
        """The number of samples that carry each label, [classes]."""
        return np.array(self.files.json("classes.json")["counts"], np.int64)

    def shard_table(self) -> dict[str, list[Any]]:
        """Return columns with a row for each shard: name, size, stamp, content, probe, samples and problem."""
        return self.files.json("shards.json")

    @cached_property
    def _shards(self) -> tuple[list[str], NDArray[np.int64], list[int]]:
        table = self.shard_table()
        return table["name"], np.cumsum(table["samples"], dtype=np.int64), table.get("size", [])

    def shard_url(self, shard: int) -> str:
        """Return the location of the shard with this number."""
        return self.signed.get(shard) or shards.locate(self.home, self._shards[0][shard])

    def shard_size(self, shard: int) -> int:
        """Return the bytes of the shard with this number."""
        return self._shards[2][shard]

    def ids_in(self, shard: int) -> range:
        """Return the ids of a shard's samples."""
        ends = self._shards[1]
        return range(ends[shard - 1] if shard else 0, ends[shard])

    def shards_of(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the number of each sample's shard."""
        return np.searchsorted(self._shards[1], ids, side="right").astype(np.int64, copy=False)

    def locate(self, ids: ArrayLike) -> Addresses:
        """Return the shard, offset, length and checksum of each sample's image."""
        wanted = self._ids(ids)
        records = self._records(wanted)
        return Addresses(
            shard=self.shards_of(wanted),
            offset=records["offset"].astype(np.int64),
            length=records["length"].astype(np.int64),
            checksum=records["checksum"].copy(),
        )

    def labels(self, ids: ArrayLike) -> NDArray[np.int32]:
        """Return the labels, [n, K], padded with -1. K is the most labels that any sample has."""
        wanted = self._ids(ids)
        first = self._records(wanted)["label"]
        if not self.multi_label:
            return first.astype(np.int32).reshape(-1, 1)
        # The record points at [seal, count, labels...] in its part's flat array.
        columns = np.arange(self.manifest["most_labels"] + 2)
        rows = np.empty((len(wanted), len(columns)), np.int32)
        advice = _advice(wanted)
        for part, places in self._by_part(wanted):
            flat = self.files.array(f"labels-{part:05}.bin", "<i4", advice)
            rows[places] = flat.take(first[places, None] + columns, mode="clip")
        labels = np.where(columns[:-2] < rows[:, 1:2], rows[:, 2:], np.int32(-1))
        self._expect(rows[:, 0] == label_seals(labels, wanted, self.manifest["salt"]), wanted)
        return labels

    def keys(self, ids: ArrayLike) -> list[str]:
        """Return each sample's WebDataset key."""
        keys: list[str] = self.names(ids)["key"].to_pylist()
        return keys

    def names(self, ids: ArrayLike) -> "pa.Table":
        """Return a table with a row for each id: `shard`, `key` and `file` (the source path, if `pack` knew it)."""
        import pyarrow as pa

        wanted = self._ids(ids)
        ordered, places = np.unique(wanted, return_inverse=True)
        tables = [pa.table(dict.fromkeys(("key", "file"), pa.array([], pa.string())))]
        for part, in_part in self._by_part(ordered):
            tables += self._names_in(part, ordered[in_part])
        used, shard = np.unique(self.shards_of(wanted), return_inverse=True)
        urls = pa.array([storage.redact(self.shard_url(number)) for number in used.tolist()], pa.string())
        return pa.concat_tables(tables).take(places).add_column(0, "shard", urls.take(shard))

    def every_name(self) -> Iterator[list["pa.Array"]]:
        """Yield the keys and the source paths of all samples in stored order, some thousands at a time."""
        size = self.manifest["part_samples"]
        for part in range(-(-self.samples // size)):
            with self._keys_file(part) as parquet:
                for first in range(0, parquet.num_row_groups, _GROUPS_AT_ONCE):
                    groups = range(first, min(first + _GROUPS_AT_ONCE, parquet.num_row_groups))
                    table = parquet.read_row_groups(groups, use_threads=False)
                    ids = np.arange(len(table)) + part * size + first * KEYS_A_GROUP
                    yield [column.combine_chunks() for column in self._checked_names(table, ids).columns]

    def _names_in(self, part: int, ids: NDArray[np.int64]) -> list["pa.Table"]:
        """Return the keys and paths of sorted ids in one part, as a table for each row group that they touch."""
        groups, rows = np.divmod(ids % self.manifest["part_samples"], KEYS_A_GROUP)
        starts, tables = np.flatnonzero(np.diff(groups, prepend=-1)).tolist(), []
        with self._keys_file(part) as parquet:
            for start, end in itertools.pairwise([*starts, len(ids)]):
                table = parquet.read_row_group(groups[start], use_threads=False).take(rows[start:end])
                tables.append(self._checked_names(table, ids[start:end]))
        return tables

    def _checked_names(self, table: "pa.Table", ids: NDArray[np.int64]) -> "pa.Table":
        import pyarrow as pa

        self._expect(table["id"].to_numpy() == ids, ids)
        paths = table["file"] if "file" in table.column_names else pa.nulls(len(table), pa.string())
        return pa.table({"key": table["key"], "file": paths}).cast(pa.schema({"key": "string", "file": "string"}))

    @contextmanager
    def _keys_file(self, part: int) -> Iterator[Any]:
        import pyarrow as pa
        import pyarrow.parquet as pq

        name = f"keys-{part:05}.parquet"
        try:
            with storage.open_file(self.files.url(name), block=1) as file:
                yield pq.ParquetFile(file, page_checksum_verification=True)
        except (Outage, PermissionError):
            raise
        except (pa.ArrowException, OSError, KeyError, ValueError) as error:
            raise self.files.damaged(f"{name} cannot be read ({error})") from None

    def fingerprints(self, ids: ArrayLike) -> NDArray[np.uint64]:
        """Return each image's length and CRC-32 as one number. Seals are not checked, so that a long scan is quick."""
        wanted = self._ids(ids)
        fingerprints, advice = np.empty(len(wanted), np.uint64), _advice(wanted)
        for part, places in self._by_part(wanted):
            words = self.files.array(f"records-{part:05}.bin", "<u8", advice)[1::3]
            fingerprints[places] = words[wanted[places] - part * self.manifest["part_samples"]]
        return fingerprints

    def origin(self, id: int) -> tuple[str, str]:
        """Return a sample's shard and key, for a message."""
        return storage.redact(self.shard_url(int(self.locate([id]).shard[0]))), self.keys([id])[0]

    def _ids(self, ids: ArrayLike) -> NDArray[np.int64]:
        wanted = np.asarray(ids, np.int64).reshape(-1)
        if len(wanted) and not 0 <= wanted.min() <= wanted.max() < self.samples:
            raise IndexError(f"sample ids run from 0 to {self.samples - 1}, not {wanted.min()} to {wanted.max()}")
        return wanted

    def _by_part(self, ids: NDArray[np.int64]) -> list[tuple[int, NDArray[np.intp]]]:
        """Return each part of the index that the ids touch, with the positions in `ids` of those that lie in it."""
        parts = ids // self.manifest["part_samples"]
        counts = np.bincount(parts).tolist()
        order = np.argsort(parts.astype(np.uint16) if len(counts) <= 1 << 16 else parts, kind="stable")  # a radix sort
        spans = zip(counts, itertools.accumulate(counts), strict=True)
        return [(part, order[end - count : end]) for part, (count, end) in enumerate(spans) if count]

    def _records(self, ids: NDArray[np.int64]) -> NDArray[np.void]:
        # Opaque items are copied much faster than structured records.
        opaque, within = np.empty(len(ids), _OPAQUE), ids % self.manifest["part_samples"]
        advice = _advice(ids)
        for part, places in self._by_part(ids):
            opaque[places] = self.files.array(f"records-{part:05}.bin", _OPAQUE, advice).take(within[places])
        records = opaque.view(RECORD)
        self._expect(records["seal"] == seals(records, ids, self.manifest["salt"]), ids)
        return records

    def _expect(self, sound: NDArray[np.bool_], ids: NDArray[np.int64]) -> None:
        if not sound.all():
            raise self.files.damaged(f"the entry of sample {ids[~sound][0]} does not match its checksum")
