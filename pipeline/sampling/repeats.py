"""Repeated augmentation: a step has several crops of each of its images.

Slots come in blocks that take turns between two images, as A B A B A B for three repeats. So an image's crops lie
together and share one decode, and the two slots of a mixup pair never hold the same image.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Repeats:
    count: int
    batch_size: int

    @property
    def block(self) -> int:
        """Slots that are decoded together. The batch's last block may be cut short."""
        return 1 if self.count == 1 else 2 * self.count

    @property
    def images(self) -> int:
        """In a step."""
        blocks, rest = divmod(self.batch_size, 2 * self.count)
        return 2 * blocks + min(2, rest)

    def image_of(self, slots: range) -> NDArray[np.int64]:
        """Which of a step's images each slot has."""
        block, within = np.divmod(np.asarray(slots, np.int64), 2 * self.count)
        return np.asarray(2 * block + within % 2)

    def widened(self, slots: range) -> range:
        """To whole blocks. How an image is decoded depends on all its crops, whoever wants which."""
        start, stop = slots.start - slots.start % self.block, slots.stop + -slots.stop % self.block
        return range(start, min(stop, self.batch_size)) if slots and self.count > 1 else slots

    def crops(self, slots: range) -> NDArray[np.int64]:
        """For whole blocks: at an image's first slot, how many it has, two apart. At its others, 0."""
        at = np.asarray(slots, np.int64)
        return np.where(at % (2 * self.count) < 2, np.minimum(self.count, (self.batch_size - at + 1) // 2), 0)
