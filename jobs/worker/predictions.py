"""Each image's best guesses, as Parquet."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.pipeline.dataset import Dataset

FORMAT = 1


def write_predictions(
    location: str,
    dataset: Dataset,
    class_names: Sequence[str] | None,
    ids: NDArray[np.int64],
    labels: NDArray[np.int32],
    guesses: NDArray[np.int64],
    chances: NDArray[np.float32],
) -> None:
    """One row a sample. `guesses` and `chances` are [n, up to 5], best first."""
    index = dataset.index
    columns = {
        "shard": [index.shard_url(int(shard)) for shard in index.locate(ids).shard],
        "key": index.keys(ids),
        "labels": pa.array([row[row >= 0] for row in labels], pa.list_(pa.int32())),
        "prediction": guesses[:, 0],
        "prediction_name": pa.array([class_names[i] if class_names else None for i in guesses[:, 0]], pa.string()),
        "correct": pa.array((labels == guesses[:, :1]).any(1), mask=(labels < 0).all(1)),
        "top5": list(guesses),
        "top5_probabilities": list(chances),
    }
    with storage.staged(location) as draft:
        pq.write_table(pa.table(columns, metadata={"vitrail.format": str(FORMAT)}), draft)
