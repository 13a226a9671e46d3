"""Repeated augmentation: a step has several crops of each of its images.

Slots come in blocks that take turns between two images, as A B A B A B for three repeats. So an image's crops lie
together and share one decode, and the two slots of a mixup pair never hold the same image.
"""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Repeats:
    """The layout of a batch in which each image is cropped `count` times."""

    count: int
    batch_size: int

    @property
    def block(self) -> int:
        """The number of slots that are decoded together. The batch's last block may be cut short."""
        return 1 if self.count == 1 else 2 * self.count

    @property
    def images(self) -> int:
        """The number of different images in a step."""
        blocks, rest = divmod(self.batch_size, 2 * self.count)
        return 2 * blocks + min(2, rest)

    def image_of(self, slots: range) -> NDArray[np.int64]:
        """Return which of a step's images each slot has."""
        block, within = np.divmod(np.asarray(slots, np.int64), 2 * self.count)
        return np.asarray(2 * block + within % 2)

    def widened(self, slots: range) -> range:
        """Return the slots widened to whole blocks, since how an image is decoded depends on all its crops."""
        start, stop = slots.start - slots.start % self.block, slots.stop + -slots.stop % self.block
        return range(start, min(stop, self.batch_size)) if slots and self.count > 1 else slots

    def crops(self, slots: range) -> NDArray[np.int64]:
        """Return, for whole blocks, an image's number of crops at its first slot, and 0 at its others.

        An image's slots lie two apart.
        """
        at = np.asarray(slots, np.int64)
        return np.where(at % (2 * self.count) < 2, np.minimum(self.count, (self.batch_size - at + 1) // 2), 0)
