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
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def shared_bits(scored: Dataset, trained: Dataset) -> NDArray[np.uint8]:
    """Return `np.packbits` of a mask over the positions of `scored`, which is true where `trained` has the image."""
    if scored.samples + trained.samples < _REMEMBERED_FROM:
        return _search(scored, trained)
    cache_key = json.dumps([_CACHE_FORMAT, scored.identity(), trained.identity()])
    path = storage.cache_folder() / f"overlap-{hashlib.sha256(cache_key.encode()).hexdigest()[:32]}"
    with suppress(OSError, zlib.error):
        return np.frombuffer(zlib.decompress(path.read_bytes()), np.uint8)
    bits = _search(scored, trained)
    with suppress(OSError):
        storage.write(str(path), zlib.compress(bits.data))
    return bits


def _search(scored: Dataset, trained: Dataset) -> NDArray[np.uint8]:
    """Compute `shared_bits` without the cache, one block of `scored` at a time."""
    blocks = []
    for start in range(0, scored.samples, SCORED_AT_ONCE):
        ids = scored.ids(np.arange(start, min(start + SCORED_AT_ONCE, scored.samples)))
        shared = np.zeros(len(ids), bool)
        if scored.index.digest == trained.index.digest:
            shared = np.concatenate([trained.subset.holds(part) for part in np.array_split(ids, 64)])
        if not shared.all():
            shared[~shared] = _have_copies(scored.index, ids[~shared], trained)
        blocks.append(np.packbits(shared))
    return np.concatenate(blocks)


def _have_copies(index: Index, ids: NDArray[np.int64], trained: Dataset) -> NDArray[np.bool_]:
    """Return whether `trained` has the bytes of each of these samples."""
    fingerprints = index.fingerprints(ids)
    order = np.argsort(fingerprints, kind="stable")
    sorted_fingerprints, ids = fingerprints[order], ids[order]
    table_bits = min(26, len(sorted_fingerprints).bit_length() + 6)
    shift = np.uint64(64 - table_bits)
    in_table = np.zeros(1 << table_bits, bool)  # a multiplicative hash table, which spares most samples the search
    in_table[sorted_fingerprints * _HASH_MULTIPLIER >> shift] = True
    copied = np.zeros(len(ids), bool)
    with progress(f"Comparing with {trained.name}", trained.samples, "samples") as advance:
        for chunk in trained.chunks():
            candidate_fingerprints = trained.index.fingerprints(chunk)
            likely = in_table[candidate_fingerprints * _HASH_MULTIPLIER >> shift]
            candidates, candidate_fingerprints = chunk[likely], candidate_fingerprints[likely]
            # A fingerprint may repeat on both sides. Each round tries one candidate of each fingerprint against all the
            # samples that have that fingerprint and no copy yet.
            while len(candidates):
                distinct, tried = np.unique(candidate_fingerprints, return_index=True)
                which, places = _matching_pairs(distinct, sorted_fingerprints)
                which, places = which[~copied[places]], places[~copied[places]]
                equal = _same_bytes(index, ids[places], trained.index, candidates[tried[which]])
                copied[places[equal]] = True
                retry = np.isin(candidate_fingerprints, distinct[which[~equal]])
                retry[tried] = False
                candidates, candidate_fingerprints = candidates[retry], candidate_fingerprints[retry]
            advance(len(chunk))
    copied_in_input_order = np.empty(len(ids), bool)
    copied_in_input_order[order] = copied
    return copied_in_input_order


def _matching_pairs(
    values: NDArray[np.uint64], sorted_values: NDArray[np.uint64]
) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
    """Return two arrays, of every i and j for which values[i] == sorted_values[j]."""
    starts = np.searchsorted(sorted_values, values)
    counts = np.searchsorted(sorted_values, values, side="right") - starts
    which = np.repeat(np.arange(len(values)), counts)
    return which, starts[which] + np.arange(len(which)) - (np.cumsum(counts) - counts)[which]


def _same_bytes(index: Index, ids: NDArray[np.int64], other: Index, other_ids: NDArray[np.int64]) -> NDArray[np.bool_]:
    """Return whether each pair of samples with one fingerprint is equal. A CRC-32 alone can agree by chance."""
    equal = np.ones(len(ids), bool)
    if not len(ids):
        return equal
    here, there = index.locate(ids), other.locate(other_ids)
    shards = zip(here.shard.tolist(), there.shard.tolist(), strict=True)
    same_file = np.array([index.shard_url(ours) == other.shard_url(theirs) for ours, theirs in shards])
    to_read = np.flatnonzero(~same_file | (here.offset != there.offset))  # one shard may be indexed with other labels
    ours, theirs = _hashes(index, ids[to_read]), _hashes(other, other_ids[to_read])
    # An image that cannot be read any more counts as a copy, since its fingerprint matches.
    equal[to_read] = [a is None or b is None or a == b for a, b in zip(ours, theirs, strict=True)]
    return equal


def _hashes(index: Index, ids: NDArray[np.int64]) -> list[bytes | None]:
    """Read the samples and return the SHA-256 of each, or None for one that cannot be read."""
    distinct, which = np.unique(ids, return_inverse=True)
    images = fetch_or_none(index, distinct) if len(ids) else ()
    hashes = {place: hashlib.sha256(data).digest() for place, data in images if data is not None}
    return [hashes.get(place) for place in which.tolist()]
