"""Which samples a slice keeps: the blocks that one fixed permutation sends into its range. At most 2^21 blocks."""

import functools
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.rng import key
from vitrail.pipeline.sampling.order import permute

CHUNK = 2**16  # samples looked at together: few enough to stay in the CPU's cache


@dataclass(frozen=True)
class Blocks:
    total: int
    size: int
    count: int
    kept: range

    def holds(self, blocks: NDArray[np.int64]) -> NDArray[np.bool_]:
        rank = permute(blocks, self.count, key("slice"))
        return (self.kept.start <= rank) & (rank < self.kept.stop)


@functools.lru_cache(maxsize=16)
def stored_order(blocks: Blocks) -> NDArray[np.int32]:
    chunks = (np.arange(start, min(start + CHUNK, blocks.count)) for start in range(0, blocks.count, CHUNK))
    return np.concatenate([chunk[blocks.holds(chunk)].astype(np.int32) for chunk in chunks])
