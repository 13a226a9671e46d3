"""Each image's nearest better images in a pool of any size, found in two shuffles.

The rows are clustered into buckets that fit a worker's memory. Each row is a member of its nearest bucket, and a
visitor in the next few. The pairs that a bucket yields then go back to the block of their worse row.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.worker.curation.pool import UNDECODABLE, Pool, selected
from vitrail.jobs.worker.curation.shared_work import SharedWork, dealt, joined, read_batch
from vitrail.jobs.worker.parts import Rows
from vitrail.model.curation import copies, neighbours
from vitrail.model.curation.vectors import SAMPLES_A_CENTROID, kmeans, nearest_centroids

BUCKETS_VISITED = 3  # its own included
_SMALLEST_BUCKET = 2**14


def bucket_count(rows: int) -> int:
    """Return the number of buckets. Their size grows as the root of the rows, and so does the cost of choosing one."""
    count = math.ceil(rows / max(_SMALLEST_BUCKET, 16 * math.sqrt(rows)))
    return count if count > BUCKETS_VISITED else 1


@dataclass(frozen=True)
class Search:
    """One search of a pool. Images that it is held against are better than any of its own."""

    pool: Pool
    work: SharedWork
    scratch: str  # a folder for the shuffles, which is removed at the end
    count: int  # of neighbours
    with_sketches: bool  # whether to compare `copies.search_vectors`, or the embeddings alone
    probes: int = neighbours.PROBES

    def run(self, folder: str, finish: Callable[[int, Rows], Rows]) -> None:
        """Store `finish(block, pairs)` in `folder` for each block of the curated dataset. Every worker must call this.

        The pairs have `worse`, `better`, `score` and `sketch_cosine`. They come by `worse`, the nearest first.
        """
        pool, work, buckets = self.pool, self.work, bucket_count(self.pool.size)
        if work.missing(folder, pool.data_blocks):
            if work.missing(self._paired, buckets):
                if work.missing(self._bucketed, len(pool.blocks)):
                    self._send_to_buckets(buckets)
                work.fill("finding neighbours", self._paired, buckets, self._pairs_in)
            work.fill("comparing neighbours", folder, pool.data_blocks, lambda at: [finish(at, self._pairs_of(at))])
        if work.context.world.is_main:
            storage.remove(self.scratch)

    @property
    def _bucketed(self) -> str:
        return storage.join(self.scratch, "rows")

    @property
    def _paired(self) -> str:
        return storage.join(self.scratch, "pairs")

    def _vectors(self, rows: Rows) -> Tensor:
        embeddings = torch.from_numpy(rows["embedding"]).to(self.work.context.world.device)
        if not self.with_sketches:
            return embeddings
        return copies.search_vectors(embeddings, torch.from_numpy(rows["sketch"]).to(embeddings.device))

    def _send_to_buckets(self, buckets: int) -> None:
        centroids = None
        if buckets > 1:
            centroids = kmeans(self._vectors(self.pool.sample(self.work, 4 * SAMPLES_A_CENTROID * buckets)), buckets, 4)

        def send(block: int) -> list[Rows]:
            rows = self.pool.read(block)
            rows = selected(rows, rows["quality"] != UNDECODABLE)
            vectors, visited = self._vectors(rows), np.zeros((len(rows["row"]), 1), np.int64)
            if centroids is not None and len(centroids):
                visited = nearest_centroids(vectors, centroids, BUCKETS_VISITED).cpu().numpy()
            quality = np.where(rows["row"] < self.pool.data.samples, rows["quality"], np.iinfo(np.int64).max)
            columns = {"row": rows["row"], "quality": quality, "vector": vectors.cpu().numpy()}
            places, turns = np.divmod(np.arange(visited.size), visited.shape[1])
            batches = dealt({"place": places, "turn": turns}, visited.ravel(), buckets)
            return [selected(columns, batch["place"]) | {"is_member": batch["turn"] == 0} for batch in batches]

        self.work.fill("sorting into buckets", self._bucketed, len(self.pool.blocks), send)

    def _pairs_in(self, bucket: int) -> list[Rows]:
        """Return a bucket's pairs, in a batch for each block of the curated dataset."""
        pool, device = self.pool, self.work.context.world.device
        rows = joined(read_batch(self._bucketed, block, bucket) for block in range(len(pool.blocks)))
        rows = selected(rows, np.argsort(-rows["quality"], kind="stable"))
        vectors, is_member = (torch.from_numpy(rows[name]).to(device) for name in ("vector", "is_member"))
        found = neighbours.better_neighbours(vectors, is_member, self.count, self.probes)
        sketches = vectors[:, -copies.SKETCH_WIDTH :] if self.with_sketches else vectors[:, :0]
        pairs = {
            "worse": rows["row"][found.worse.cpu().numpy()],
            "better": rows["row"][found.better.cpu().numpy()],
            "score": found.score.cpu().numpy(),
            "sketch_cosine": copies.sketch_cosines(sketches[found.worse], sketches[found.better]).cpu().numpy(),
        }
        pairs = selected(pairs, pairs["worse"] < pool.data.samples)
        return dealt(pairs, pairs["worse"] // pool.block_size, pool.data_blocks)

    def _pairs_of(self, block: int) -> Rows:
        pairs = joined(read_batch(self._paired, bucket, block) for bucket in range(bucket_count(self.pool.size)))
        columns = (torch.from_numpy(pairs[name]) for name in neighbours.Pairs._fields)
        return selected(pairs, neighbours.nearest_pairs(neighbours.Pairs(*columns), self.count).numpy())
