"""A sample's class labels, in the numbering of the network that it is read for."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.dataset import Dataset


def read(datasets: Sequence[Dataset], owners: NDArray[np.int64], ids: NDArray[np.int64]) -> NDArray[np.int32]:
    """Return [n, most labels on a sample of any of the datasets], padded with -1."""
    width = max(dataset.labels(np.zeros(1, np.int64)).shape[1] for dataset in datasets)
    labels = np.full((len(ids), width), -1, dtype=np.int32)
    for number, dataset in enumerate(datasets):
        rows = np.flatnonzero(owners == number)
        if rows.size:
            dataset_labels = dataset.labels(ids[rows])
            labels[rows, : dataset_labels.shape[1]] = dataset_labels
    return labels
