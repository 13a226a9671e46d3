"""Hashes of samples' names, for finding hundreds of millions of them in a sorted list."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vitrail.pipeline.rng import scramble

_FIRST_BYTES = np.array([2 ** (8 * count) - 1 for count in range(9)], np.uint64)
_LOW_BITS = np.uint64(2**48 - 1)
_COUNTER = 4  # the bytes at the end of a key in which its neighbours differ


def hashes_of(names: pa.Array, shards: NDArray[np.uint64] | None = None) -> NDArray[np.uint64]:
    """Return 64 bits for each name, with the hash of its shard if it is given.

    The top 16 bits leave out the name's end. So neighbouring samples lie close together in a sorted list, and a
    search for them stays in the CPU's cache.
    """
    _, offsets, text = names.buffers()
    ends = np.frombuffer(offsets, np.int32)[names.offset : names.offset + len(names) + 1]
    data = np.frombuffer(text or b"", np.uint8)[ends[0] : ends[-1]].tobytes() + bytes(8)
    words = np.ndarray(len(data) - 7, "<u8", data, strides=(1,))  # the eight bytes that start at each byte
    starts, lengths = ends[:-1] - ends[0], np.diff(ends)
    fronts = (lengths - _COUNTER).clip(min=0)
    front = lengths.astype(np.uint64) if shards is None else lengths.astype(np.uint64) + shards
    front = scramble(front)
    for done in range(0, int(fronts.max(initial=0)), 8):
        left = fronts - done
        word = words[np.minimum(starts + done, len(words) - 1)] & _FIRST_BYTES[left.clip(0, 8)]
        front = np.where(left > 0, scramble(front ^ word), front)
    whole = scramble(front ^ (words[starts + fronts] & _FIRST_BYTES[lengths - fronts]))
    return np.asarray(front & ~_LOW_BITS | whole & _LOW_BITS)
