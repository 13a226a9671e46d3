"""What the CPUs hand to a worker for one step."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class Batch:
    """One worker's slice of a step's global batch: n = len(slots) samples, decoded and cropped."""

    step: int  # from 1
    slots: range  # places in the global batch; starts at an even slot, and may be empty
    pieces: tuple[NDArray[np.uint8], ...]  # the images, in order, left where each reader put its share
    labels: NDArray[np.int32]  # [n, most labels on a sample], padded with -1
    weights: NDArray[np.float32]  # [n]: 1, or 0 for a bad sample and for padding
    ids: NDArray[np.int64]  # [n]: the sample's number in its index, or -1 for padding
    bad: tuple[str, ...] = ()  # for each bad sample, its shard, key and fault

    @property
    def images(self) -> NDArray[np.uint8]:
        """[n, resolution, resolution, 3]."""
        return self.pieces[0] if len(self.pieces) == 1 else np.concatenate(self.pieces)
