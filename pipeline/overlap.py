"""Which of one dataset's images are in another: the same samples of one index, and copies with the same bytes.

The answer is exact at any size. Candidates come from the lengths and CRC-32s in the indexes, and are then read.
"""

import hashlib
import json
import zlib
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.loading.ranges import fetch_or_none
from vitrail.pipeline.progress import progress

SCORED_AT_ONCE = 2**22  # bounds the memory: each block of the scored dataset takes one pass over the other's index
_REMEMBERED_FROM = 2**12  # samples in both datasets together, past which the node's cache keeps the answer
_CACHE_FORMAT = 1
_ODD = np.uint64(0x9E3779B97F4A7C15)


def shared_bits(scored: Dataset, trained: Dataset) -> NDArray[np.uint8]:
    """Return `np.packbits` of a mask over the positions of `scored`, which is true where `trained` has the image."""
    if scored.samples + trained.samples < _REMEMBERED_FROM:
        return _search(scored, trained)
    asked = json.dumps([_CACHE_FORMAT, scored.identity(), trained.identity()])
    path = storage.cache_folder() / f"overlap-{hashlib.sha256(asked.encode()).hexdigest()[:32]}"
    with suppress(OSError, zlib.error):
        return np.frombuffer(zlib.decompress(path.read_bytes()), np.uint8)
    bits = _search(scored, trained)
    with suppress(OSError):
        storage.write(str(path), zlib.compress(bits.data))
    return bits


def _search(scored: Dataset, trained: Dataset) -> NDArray[np.uint8]:
    blocks = []
    for start in range(0, scored.samples, SCORED_AT_ONCE):
        ids = scored.ids(np.arange(start, min(start + SCORED_AT_ONCE, scored.samples)))
        shared = np.zeros(len(ids), bool)
        if scored.index.digest == trained.index.digest:
            shared = np.concatenate([trained.kept.holds(part) for part in np.array_split(ids, 64)])
        if not shared.all():
            shared[~shared] = _have_copies(scored.index, ids[~shared], trained)
        blocks.append(np.packbits(shared))
    return np.concatenate(blocks)


def _have_copies(index: Index, ids: NDArray[np.int64], trained: Dataset) -> NDArray[np.bool_]:
    """Return whether `trained` has the bytes of each of these samples."""
    fingerprints = index.fingerprints(ids)
    order = np.argsort(fingerprints, kind="stable")
    sought, ids = fingerprints[order], ids[order]
    table_bits = min(26, len(sought).bit_length() + 6)
    shift = np.uint64(64 - table_bits)
    possible = np.zeros(1 << table_bits, bool)  # a hash table, which spares most samples the search
    possible[sought * _ODD >> shift] = True
    copied = np.zeros(len(ids), bool)
    with progress(f"Comparing with {trained.name}", trained.samples, "samples") as advance:
        for chunk in trained.chunks():
            theirs = trained.index.fingerprints(chunk)
            likely = possible[theirs * _ODD >> shift]
            twins, theirs = chunk[likely], theirs[likely]
            # A fingerprint may repeat on both sides. Each round tries one twin on all that have no copy yet.
            while len(twins):
                distinct, tried = np.unique(theirs, return_index=True)
                which, places = _places_of(distinct, sought)
                which, places = which[~copied[places]], places[~copied[places]]
                equal = _same_bytes(index, ids[places], trained.index, twins[tried[which]])
                copied[places[equal]] = True
                again = np.isin(theirs, distinct[which[~equal]])
                again[tried] = False
                twins, theirs = twins[again], theirs[again]
            advance(len(chunk))
    found = np.empty(len(ids), bool)
    found[order] = copied
    return found


def _places_of(values: NDArray[np.uint64], sought: NDArray[np.uint64]) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return every i and j for which values[i] == sought[j]. `sought` is sorted."""
    starts = np.searchsorted(sought, values)
    counts = np.searchsorted(sought, values, side="right") - starts
    which = np.repeat(np.arange(len(values)), counts)
    return which, starts[which] + np.arange(len(which)) - (np.cumsum(counts) - counts)[which]


def _same_bytes(one: Index, ids: NDArray[np.int64], other: Index, twins: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether each pair of samples with one fingerprint is equal. A CRC-32 alone can agree by chance."""
    equal = np.ones(len(ids), bool)
    if not len(ids):
        return equal
    here, there = one.locate(ids), other.locate(twins)
    shards = zip(here.shard.tolist(), there.shard.tolist(), strict=True)
    same_file = np.array([one.shard_url(ours) == other.shard_url(theirs) for ours, theirs in shards])
    apart = np.flatnonzero(~same_file | (here.offset != there.offset))  # one shard may be indexed with other labels
    ours, theirs = _hashes(one, ids[apart]), _hashes(other, twins[apart])
    # An image that cannot be read any more is given no benefit of the doubt.
    equal[apart] = [a is None or b is None or a == b for a, b in zip(ours, theirs, strict=True)]
    return equal


def _hashes(index: Index, ids: NDArray[np.int64]) -> list[bytes | None]:
    distinct, which = np.unique(ids, return_inverse=True)
    images = fetch_or_none(index, distinct) if len(ids) else ()
    hashes = {place: hashlib.sha256(data).digest() for place, data in images if data is not None}
    return [hashes.get(place) for place in which.tolist()]
