"""Some of a dataset's samples, as a compressed bit mask that is small enough to send to every reader."""

import hashlib
import zlib
from dataclasses import dataclass, field
from typing import Self

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.sampling.slices import CHUNK


@dataclass(frozen=True)
class SkippedPositions:
    """The positions that a dataset skips. It takes at most a bit for each sample, and far less if few are skipped."""

    count: int
    digest: str
    masks: tuple[bytes, ...] = field(repr=False, compare=False)  # one for each CHUNK positions
    remaining: tuple[int, ...] = field(repr=False, compare=False)  # samples that remain before each mask

    @classmethod
    def from_bits(cls, bits: NDArray[np.uint8]) -> Self:
        """Make one from `np.packbits` of a mask that is true where a position is skipped."""
        pieces = [bits[start : start + CHUNK // 8] for start in range(0, len(bits), CHUNK // 8)]
        counts = np.array([np.count_nonzero(np.unpackbits(piece)) for piece in pieces])
        return cls(
            count=int(counts.sum()),
            digest=hashlib.sha256(bits.data).hexdigest(),
            masks=tuple(zlib.compress(piece.data) for piece in pieces),
            remaining=(0, *np.cumsum(CHUNK - counts[:-1]).tolist()),
        )

    def original_positions(self, positions: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return where the remaining samples at `positions` lay before any was skipped."""
        chunks = np.searchsorted(self.remaining, positions, side="right") - 1
        original = np.empty_like(positions)
        for chunk in np.unique(chunks).tolist():
            skipped = np.unpackbits(np.frombuffer(zlib.decompress(self.masks[chunk]), np.uint8))
            inside = chunks == chunk
            original[inside] = chunk * CHUNK + np.flatnonzero(skipped == 0)[positions[inside] - self.remaining[chunk]]
        return original
