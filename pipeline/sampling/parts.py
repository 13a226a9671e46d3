"""A dataset in parts that do not depend on the number of workers, so that each can be stored, and skipped, alone."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.sampling.sampler import EvalSampler


def part_size(samples: int) -> int:
    """Return the samples in a part: a power of two that gives enough parts for 256 workers, and fits in memory."""
    return 1 << min(max((samples // 256).bit_length() - 1, 7), 13)


@dataclass(frozen=True, kw_only=True)
class PartSampler(EvalSampler):
    """In each round every worker reads one of `parts`, in stored order. What is left over is padding."""

    parts: NDArray[np.int64] = field(repr=False)  # rising
    workers: int

    @property
    def size(self) -> int:
        """The number of samples in a whole part."""
        return part_size(self.dataset.samples)

    @property
    def each(self) -> int:
        """The number of slots that each worker has in a step."""
        return self.batch_size // self.workers

    @property
    def samples(self) -> int:
        return int(self.lengths(self.parts).sum())

    @property
    def steps(self) -> int:
        rounds = (len(self.parts) - 1) // self.workers  # before the last, whose first part is its longest
        return rounds * self._steps_for(self.size) + self._steps_for(self.lengths(self.parts[rounds * self.workers]))

    def lengths(self, parts: NDArray[np.int64]) -> NDArray[np.int64]:
        """Return the number of samples in each of these parts. The dataset's last part may be short."""
        return np.minimum(self.size, self.dataset.samples - parts * self.size)

    def picks(self, steps: range, slots: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        round_, step = np.divmod(np.asarray(steps, np.int64)[:, None] - 1, self._steps_for(self.size))
        worker, slot = np.divmod(np.asarray(slots, np.int64), self.each)
        turn, place = round_ * self.workers + worker, step * self.each + slot
        parts = self.parts[np.minimum(turn, len(self.parts) - 1)]
        real = (turn < len(self.parts)) & (place < self.lengths(parts))
        ids = np.full(real.shape, -1, np.int64)
        ids[real] = self.dataset.ids((parts * self.size + place)[real])
        return np.where(real, 0, -1), ids

    def _steps_for(self, length: int | NDArray[np.int64]) -> int:
        return -(-int(length) // self.each)
