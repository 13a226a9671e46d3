"""Each image's best guesses, as Parquet."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.dataset import Dataset

FORMAT = 1


def columns(
    class_names: Sequence[str] | None,
    labels: NDArray[np.int32],
    guesses: NDArray[np.int64],
    chances: NDArray[np.float32],
    failed: NDArray[np.bool_] | None = None,
) -> dict[str, pa.Array]:
    """Return the columns of labels and predictions, by name.

    `guesses` and their probabilities, `chances`, are [n, up to 5], best first. A row that `failed` has only its labels.
    """
    failed = np.zeros(len(labels), bool) if failed is None else failed
    prediction = pa.array(guesses[:, 0], mask=failed)
    starts = np.append(0, (labels >= 0).sum(1).cumsum()).astype(np.int32)

    def as_lists(rows: NDArray[Any]) -> pa.Array:
        offsets = np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1]
        return pa.ListArray.from_arrays(offsets, rows.ravel(), mask=pa.array(failed))

    return {
        "labels": pa.ListArray.from_arrays(starts, labels[labels >= 0]),
        "prediction": prediction,
        "prediction_name": pa.array(class_names).take(prediction) if class_names else pa.nulls(len(labels), "string"),
        "correct": pa.array((labels == guesses[:, :1]).any(1), mask=failed | (labels < 0).all(1)),
        "top5": as_lists(guesses),
        "top5_probabilities": as_lists(chances),
    }


def vectors(rows: NDArray[Any], failed: NDArray[np.bool_]) -> pa.Array:
    """Return [n, width] as a column of lists. Parquet has no null list of a fixed size, so a failed row is all NaN."""
    return pa.FixedSizeListArray.from_arrays(np.where(failed[:, None], np.float32("nan"), rows).ravel(), rows.shape[1])


def numbers(rows: NDArray[Any], failed: NDArray[np.bool_] | None = None) -> pa.Array:
    """Return a regression's values [n, targets] as a column: of numbers for one target, and else of lists."""
    failed = np.zeros(len(rows), bool) if failed is None else failed
    rows = rows.astype(np.float64)
    return pa.array(rows[:, 0], mask=failed) if rows.shape[1] == 1 else vectors(rows, failed)


def label_names(dataset: Dataset, labels: NDArray[np.int32]) -> pa.Array:
    """Return each sample's labels, [n, most] padded with -1, as a list of the dataset's own class names."""
    starts = np.append(0, (labels >= 0).sum(1).cumsum()).astype(np.int32)
    numbers = pa.array(labels[labels >= 0])
    names = pa.array(dataset.class_names).take(numbers) if dataset.class_names else numbers.cast(pa.string())
    return pa.ListArray.from_arrays(starts, names)


def named(dataset: Dataset, ids: NDArray[np.int64], rest: dict[str, pa.Array], naming: str | None = None) -> pa.Table:
    """Return a table that starts with each sample's shard, key and file. `naming` is a hash of all its names."""
    names = dataset.index.names(ids)
    all_columns = dict(zip(names.column_names, names.columns, strict=True)) | rest
    return pa.table(
        all_columns, metadata={"vitrail.format": str(FORMAT)} | ({"vitrail.named": naming} if naming else {})
    )


def write(location: str, table: pa.Table) -> None:
    """Write a table as a Parquet file, which appears whole or not at all."""
    with storage.staged(location) as draft:
        pq.write_table(table, draft, use_dictionary=["shard", "prediction_name"])


def read_naming(location: str) -> str | None:
    """Return the `naming` that a file was written with. A file of a newer format is refused."""
    fs, path = storage.filesystem(location)
    metadata = storage.retry(location, lambda: pq.read_schema(path, filesystem=fs)).metadata or {}
    if (version := int(metadata.get(b"vitrail.format", FORMAT))) > FORMAT:
        raise UserError(f"{location} has format {version}, and this Vitrail reads up to {FORMAT}. Upgrade.")
    return metadata.get(b"vitrail.named", b"").decode() or None


def read_names(location: str) -> list[tuple[str, str | None]]:
    """Return each row's key and file."""
    fs, path = storage.filesystem(location)
    table = storage.retry(location, lambda: pq.read_table(path, filesystem=fs))
    files = table["file"].to_pylist() if "file" in table.column_names else [None] * len(table)
    return list(zip(table["key"].to_pylist(), files, strict=True))


def count_rows(location: str) -> tuple[int, int]:
    """Return how many rows a file has, and how many of them have an `error`."""
    fs, path = storage.filesystem(location)
    errors = storage.retry(location, lambda: pq.read_table(path, columns=["error"], filesystem=fs))["error"]
    return len(errors), len(errors) - errors.null_count


def confident_guesses(
    folder: str, dataset: Dataset, confidence: float
) -> Iterator[tuple[NDArray[np.int64], NDArray[np.int32]]]:
    """Yield, for each of a dataset's parts, the ids whose best class has at least this probability, and that class."""
    start = 0
    for name in filter(lambda name: name.endswith(".parquet"), storage.names(folder)):
        with storage.open_file(storage.join(folder, name), block=2**16) as file:
            table = pq.ParquetFile(file).read(["prediction", "top5_probabilities"], use_threads=False)
        is_sure = pc.greater_equal(pc.list_element(table["top5_probabilities"], 0), confidence).fill_null(False)
        guesses = table["prediction"].filter(is_sure).to_numpy().astype(np.int32)
        yield dataset.ids(start + np.flatnonzero(is_sure.to_numpy())), guesses
        start += len(table)
