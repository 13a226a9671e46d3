"""Samples' bytes from their shards: neighbours in one read, read ahead of their use, and checked."""

import errno
import itertools
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError
from vitrail.pipeline.index.captions import USABLE, Captions
from vitrail.pipeline.index.reader import Addresses, Index
from vitrail.pipeline.loading.shard_cache import ShardCache, open_cache

# Reading through a gap this wide costs about as much as another read.
LOCAL_GAP = 16 * 2**10
REMOTE_GAP = 256 * 2**10
READ_BYTES = 4 * 2**20
AHEAD_BYTES = 32 * 2**20
AHEAD_READS = 64

_Image = tuple[int, memoryview | None]


@dataclass(frozen=True)
class _Read:
    shard: str
    start: int
    end: int
    samples: list[int]  # places in the ids asked for


def is_remote(index: Index) -> bool:
    """Return whether the shards are read over a network."""
    return storage.is_remote(index.shard_url(0))


def fetch(
    index: Index, ids: NDArray[np.int64], cached: bool = False, captions: Index | None = None
) -> Iterator[tuple[int, memoryview]]:
    """Yield (i, the image bytes of ids[i]) for every i: in stored order, or in any if `cached` on this node's disk.

    With the index of their `captions`, it also yields (len(ids) + i, the caption's bytes), from the same reads.
    """
    addresses = index.locate(ids)
    if captions:
        pairs = zip(vars(addresses).values(), vars(captions.locate(ids)).values(), strict=True)
        addresses = Addresses(*map(np.concatenate, pairs))
    for i, data in _read(index, addresses, cached):
        if data is None:
            shard, key = index.origin(int(ids[i % len(ids)]))
            raise _changed(shard, f"sample {key} is not the one that was indexed")
        yield i, data


def fetch_or_none(index: Index, ids: NDArray[np.int64], cached: bool = False) -> Iterator[_Image]:
    """Yield the images as `fetch` does, with None for bytes that are not those that were indexed."""
    return _read(index, index.locate(ids), cached)


def read_captions(captions: Captions, ids: NDArray[np.int64]) -> list[tuple[str, ...]]:
    """Return each sample's captions, without its image. There are none where they are missing or no text."""
    if captions.in_shards:
        present = np.flatnonzero(captions.index.labels(ids)[:, 0] == USABLE)
        contents = [b""] * len(ids)
        for i, data in fetch_or_none(captions.index, ids[present]):
            if data is None:
                shard = captions.index.locate(ids[present[i]]).shard[0]
                raise _changed(captions.index.shard_url(int(shard)), "a caption is not the one that was indexed")
            contents[present[i]] = bytes(data)
    else:
        contents = list(captions.from_table(ids))
    return list(map(captions.field.captions_or_none, contents))


def _read(index: Index, addresses: Addresses, cached: bool) -> Iterator[_Image]:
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
            with _explained(read.shard):
                (data,) = storage.read_ranges([(read.shard, read.start, read.end)])
            yield from cut(read, data)


def _coalesce(index: Index, addresses: Addresses) -> list[_Read]:
    """Return the reads that cover these addresses, with neighbours joined."""
    if not len(addresses.offset):
        return []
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
    """Yield the samples of remote reads, with many in flight. Those that the cache has are yielded at once."""
    flying: deque[tuple[_Read, Future[bytes]]] = deque()
    size = 0

    def receive() -> Iterator[_Image]:
        nonlocal size
        read, future = flying[0]
        with _explained(read.shard):
            data = future.result()
        flying.popleft()
        size -= read.end - read.start
        if cache:
            cache.keep(read.shard, read.start, data)
        return cut(read, data)

    try:
        for read in reads:
            if cache and (kept := cache.read(read.shard, read.start, read.end)):
                sound = list(itertools.takewhile(lambda image: image[1] is not None, cut(read, kept)))
                if len(sound) == len(read.samples):
                    yield from sound
                    continue
            with _explained(read.shard):
                flying.append((read, storage.begin_read(read.shard, read.start, read.end)))
            size += read.end - read.start
            while size >= AHEAD_BYTES or len(flying) >= AHEAD_READS:
                yield from receive()
        while flying:
            yield from receive()
    finally:
        for _, future in flying:
            future.cancel()


@contextmanager
def _explained(shard: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise _changed(shard, "it is gone, or this node cannot see it") from None
    except (Outage, PermissionError):
        raise
    except OSError as error:
        if error.errno == errno.EINVAL and "range" in str(error).lower():
            raise _changed(shard, "it is shorter") from None
        raise RunError(storage.redact(f"Cannot read {shard}: {error.strerror or error}")) from None


def _changed(shard: str, how: str) -> UserError:
    return UserError(
        f"{storage.redact(shard)} has changed since it was indexed: {how}. "
        "Put the old shard back, or run `vitrail index` on the dataset again."
    )
