"""Samples' bytes from their shards: neighbours in one read, read ahead of their use, and checked."""

import errno
import time
import zlib
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError
from vitrail.pipeline.index.captions import USABLE, Captions
from vitrail.pipeline.index.reader import Addresses, Index
from vitrail.pipeline.loading.download import Download, begin_unless_claimed, whole_blocks
from vitrail.pipeline.loading.shard_cache import ShardCache, open_cache

# Reading through a gap this wide costs about as much as another read.
LOCAL_GAP = 16 * 2**10
REMOTE_GAP = 256 * 2**10
READ_BYTES = 4 * 2**20
AHEAD_BYTES = 32 * 2**20
AHEAD_READS = 64
CLAIM_SECONDS = 2  # to wait for bytes that another reader is fetching. It may be frozen
POLL_SECONDS = 0.01

_Image = tuple[int, memoryview | None]
_Cut = Callable[["_Read", bytes | bytearray], Iterator[_Image]]


@dataclass(frozen=True)
class _Read:
    shard: str
    span: range
    samples: list[int]  # places in the ids asked for
    is_stale: bool = False  # the cache's bytes for it have failed their checksum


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

    def cut(read: _Read, data: bytes | bytearray) -> Iterator[_Image]:
        view = memoryview(data)
        for i in read.samples:
            start = offsets[i] - read.span.start
            image = view[start : start + lengths[i]]
            yield i, image if zlib.crc32(image) == checksums[i] else None

    if is_remote(index):
        cache = open_cache() if cached else None
        yield from _read_remote(_coalesce(index, addresses, in_blocks=cache is not None), cut, cache)
    else:
        for read in _coalesce(index, addresses):
            with _explained(read.shard):
                (data,) = storage.read_ranges([(read.shard, read.span.start, read.span.stop)])
            yield from cut(read, data)


def _coalesce(index: Index, addresses: Addresses, in_blocks: bool = False) -> list[_Read]:
    """Return the reads that cover these addresses, with neighbours joined. `in_blocks` widens them for the cache."""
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
    spans = list(
        map(whole_blocks, starts, ends, map(index.shard_size, shards)) if in_blocks else map(range, starts, ends)
    )
    return [_Read(urls[shards[i]], spans[i], samples[bounds[i] : bounds[i + 1]]) for i in range(len(firsts))]


def _read_remote(reads: list[_Read], cut: _Cut, cache: ShardCache | None) -> Iterator[_Image]:
    """Yield the samples of remote reads. Those that another reader is fetching come last, from the cache."""
    waited = 0.0
    while reads := (yield from _read_ahead(reads, cut, cache, heeds_claims=waited < CLAIM_SECONDS)):
        time.sleep(POLL_SECONDS)
        waited += POLL_SECONDS


def _read_ahead(
    reads: list[_Read], cut: _Cut, cache: ShardCache | None, heeds_claims: bool
) -> Generator[_Image, None, list[_Read]]:
    """Yield the samples of remote reads, with many in flight, and return the reads that must be tried again."""
    flying: deque[tuple[_Read, Download]] = deque()
    again: list[_Read] = []

    def receive() -> list[_Image]:
        read, download = flying[0]
        with _explained(read.shard):
            images = list(cut(read, download.result()))
        flying.popleft()
        if download.uses_cache and any(image is None for _, image in images):
            again.append(replace(read, is_stale=True))
            return []
        return images

    try:
        for read in reads:
            with _explained(read.shard):
                if cache and heeds_claims and not read.is_stale:
                    download = begin_unless_claimed(cache, read.shard, read.span)
                else:
                    download = Download(read.shard, read.span, [read.span], cache)
            if download is None:
                again.append(read)
            elif download.missing_bytes:
                flying.append((read, download))
            else:  # the cache has it all, so it waits for no other
                flying.appendleft((read, download))
                yield from receive()
            while len(flying) >= AHEAD_READS or sum(len(each.span) for _, each in flying) >= AHEAD_BYTES:
                yield from receive()
        while flying:
            yield from receive()
    finally:
        for _, download in flying:
            download.cancel()
    return again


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
