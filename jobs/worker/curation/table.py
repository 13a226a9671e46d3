"""The `curate` stage's table: a row for each image, in stored order."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.jobs.worker import predictions
from vitrail.jobs.worker.curation.pool import Pool
from vitrail.jobs.worker.curation.twins import NONE
from vitrail.jobs.worker.curation.verdicts import KEPT, REASONS, Verdicts
from vitrail.jobs.worker.parts import Rows
from vitrail.pipeline.sampling.slices import CHUNK


def write_table(location: str, pool: Pool, verdicts: Verdicts, columns: Rows, advance: Callable[[int], None]) -> None:
    """Write the table as one Parquet file. `advance` is called with the number of rows that are done."""
    dataset, twin_rows = pool.data, np.unique(verdicts.twins[verdicts.twins != NONE])
    twin_keys = _keys(pool, twin_rows)

    def rows_from(start: int) -> pa.Table:
        span = slice(start, min(start + CHUNK, dataset.samples))
        reasons, twins = verdicts.reasons[span], verdicts.twins[span]
        rest = {
            "keep": pa.array(reasons == KEPT),
            "reason": pa.array(list(REASONS)).take(pa.array(reasons, mask=reasons == KEPT)),
            "duplicate_of": twin_keys.take(pa.array(twin_rows.searchsorted(twins), mask=twins == NONE)).cast("string"),
        }
        if dataset.captions:
            rest["similarity"] = pa.array(columns["similarity"][span], from_pandas=True)
        if "cluster" in columns:
            rest["cluster"] = pa.array(columns["cluster"][span], pa.int32(), mask=~columns["decodes"][span])
        if "label_score" in columns:
            suggested = pa.array(columns["suggested_label"][span], mask=columns["suggested_label"][span] < 0)
            rest |= {
                "label_score": pa.array(columns["label_score"][span], from_pandas=True),
                "suggested_label": suggested,
            }
            if dataset.class_names:
                rest["suggested_name"] = class_names.take(suggested)
        return predictions.named(dataset, dataset.ids(np.arange(span.start, span.stop)), rest)

    class_names = pa.array(dataset.class_names or (), pa.string())
    with storage.staged(location) as draft, pq.ParquetWriter(draft, rows_from(0).schema, compression="zstd") as file:
        for start in range(0, dataset.samples, CHUNK):
            file.write_table(rows_from(start))
            advance(min(start + CHUNK, dataset.samples))


def _keys(pool: Pool, rows: NDArray[np.int64]) -> pa.Array:
    """Return the keys of rising rows. They are read once, since twins lie all over the index."""
    chunks = [pa.array([], pa.large_string())]
    for start in range(0, len(rows), CHUNK):
        for dataset, _, ids in pool.by_dataset(rows[start : start + CHUNK]):
            chunks += dataset.index.names(ids)["key"].cast(pa.large_string()).chunks
    return pa.concat_arrays(chunks)
