"""A sample's numbers to regress, in their own units."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.dataset import Dataset


def read(datasets: Sequence[Dataset], owners: NDArray[np.int64], ids: NDArray[np.int64]) -> NDArray[np.float64]:
    """Return [n, targets], with zeros for padding."""
    values = np.zeros((len(ids), len(datasets[0].expect_targets().names)))
    for number, dataset in enumerate(datasets):
        values[owners == number] = dataset.expect_targets().of(ids[owners == number])
    return values
