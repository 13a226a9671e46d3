"""The numbers that a network is to predict for each sample of an index: a dataset's `target`."""

from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage


@dataclass(frozen=True)
class Targets:
    """A file of little-endian float64 [samples, columns], in the order of the index's ids. NaN is no value."""

    location: str = field(compare=False)
    digest: str  # of the file
    names: tuple[str, ...]
    columns: tuple[int, ...]  # the file's column for each of `names`

    def of(self, ids: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return these samples' targets, [n, len(names)]."""
        stored = np.memmap(storage.local_copy(self.location, self.digest), "<f8", "r").reshape(-1, len(self.names))
        return np.asarray(stored[ids][:, self.columns])
