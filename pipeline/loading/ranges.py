"""Samples' bytes from their shards: neighbours in one read, read ahead of their use, and checked."""

import contextvars
import errno
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.cluster.errors import Outage, RunError, UserError
from vitrail.pipeline.index.reader import Addresses, Index
from vitrail.pipeline.loading.shard_cache import ShardCache, open_cache

# Reading through a gap this wide costs about as much as another read.
LOCAL_GAP = 16 * 2**10
REMOTE_GAP = 256 * 2**10
READ_BYTES = 4 * 2**20
AHEAD_BYTES = 32 * 2**20
AHEAD_READS = 32

_Image = tuple[int, memoryview | None]


@dataclass(frozen=True)
class _Read:
    shard: str
    start: int
    end: int
    samples: list[int]  # places in the ids asked for


def is_remote(index: Index) -> bool:
    return storage.is_remote(index.shard_url(0))


def fetch(index: Index, ids: NDArray[np.int64], cached: bool = False) -> Iterator[tuple[int, memoryview]]:
    """(i, the image bytes of ids[i]) for every i, in stored order. With `cached`, through this node's disk."""
    for i, image in fetch_or_none(index, ids, cached):
        if image is None:
            shard, key = index.origin(int(ids[i]))
            raise _changed(shard, f"sample {key} is not the one that was indexed")
        yield i, image


def fetch_or_none(index: Index, ids: NDArray[np.int64], cached: bool = False) -> Iterator[_Image]:
    """The same, with None for bytes that are not those that were indexed."""
    addresses = index.locate(ids)
    offsets, lengths, checksums = addresses.offset.tolist(), addresses.length.tolist(), addresses.checksum.tolist()

    def cut(read: _Read, data: bytes) -> Iterator[_Image]:
        view = memoryview(data)
        for i in read.samples:
            start = offsets[i] - read.start
            image = view[start : start + lengths[i]]
            yield i, image if zlib.crc32(image) == checksums[i] else None

    reads = _coalesce(index, addresses)
    if is_remote(index):
        yield from _read_ahead(reads, cut, open_cache() if cached else None)
    else:
        for read in reads:
            yield from cut(read, _read(read))


def _coalesce(index: Index, addresses: Addresses) -> list[_Read]:
    order = np.lexsort((addresses.offset, addresses.shard))
    shard, start = addresses.shard[order], addresses.offset[order].astype(np.int64)
    end = start + addresses.length[order].astype(np.int64)
    gap = REMOTE_GAP if is_remote(index) else LOCAL_GAP
    opens = np.ones(len(order), dtype=bool)
    opens[1:] = (shard[1:] != shard[:-1]) | (start[1:] - end[:-1] > gap)
    piece = (start - start[opens][opens.cumsum() - 1]) // READ_BYTES
    opens[1:] |= piece[1:] != piece[:-1]
    firsts = np.flatnonzero(opens)
    bounds, samples = [*firsts.tolist(), len(order)], order.tolist()
    shards, starts, ends = shard[firsts].tolist(), start[firsts].tolist(), np.maximum.reduceat(end, firsts).tolist()
    urls = {number: index.shard_url(number) for number in set(shards)}
    return [_Read(urls[shards[i]], starts[i], ends[i], samples[bounds[i] : bounds[i + 1]]) for i in range(len(firsts))]


def _read_ahead(
    reads: list[_Read], cut: Callable[[_Read, bytes], Iterator[_Image]], cache: ShardCache | None
) -> Iterator[_Image]:
    def from_store(read: _Read) -> Iterable[_Image]:
        data = _read(read)
        if cache:
            cache.keep(read.shard, read.start, data)
        return cut(read, data)

    def begin(read: _Read) -> Callable[[], Iterable[_Image]]:
        if cache:
            kept = cut(read, cache.read(read.shard, read.start, read.end))
            sound = list(itertools.takewhile(lambda image: image[1] is not None, kept))
            if len(sound) == len(read.samples):
                return lambda: sound
        return pool.submit(contextvars.copy_context().run, from_store, read).result  # with the caller's patience

    waiting = deque(reads)
    flying: deque[tuple[_Read, Callable[[], Iterable[_Image]]]] = deque()
    size = 0
    pool = ThreadPoolExecutor(AHEAD_READS, "vitrail-read")
    try:
        while waiting or flying:
            while waiting and size < AHEAD_BYTES and len(flying) < 2 * AHEAD_READS:
                read = waiting.popleft()
                flying.append((read, begin(read)))
                size += read.end - read.start
            read, images = flying.popleft()
            size -= read.end - read.start
            yield from images()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _read(read: _Read) -> bytes:
    try:
        return storage.read_ranges([(read.shard, read.start, read.end)])[0]
    except FileNotFoundError:
        raise _changed(read.shard, "it is gone, or this node cannot see it") from None
    except (Outage, PermissionError):
        raise
    except OSError as error:
        if error.errno == errno.EINVAL and "range" in str(error).lower():
            raise _changed(read.shard, "it is shorter") from None
        raise RunError(storage.redact(f"Cannot read {read.shard}: {error.strerror or error}")) from None


def _changed(shard: str, how: str) -> UserError:
    return UserError(
        f"{storage.redact(shard)} has changed since it was indexed: {how}. "
        "Put the old shard back, or run `vitrail index` on the dataset again."
    )
