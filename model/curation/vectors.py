"""Unit vectors as small integers, and k-means on them.

With a length of `UNIT`, every dot product is exact in float32, and in a GPU's TF32, however its sum is ordered. So
clusters and neighbours are the same on any device and any number of threads.
"""

import torch
from torch import Tensor
from torch.nn import functional

UNIT = 2047
SAMPLES_A_CENTROID = 32  # k-means learns little from more

_ITERATIONS = 6
_SCORES_AT_ONCE = 2**21


def quantise(vectors: Tensor) -> Tensor:
    """Return int16 [n, width]: each vector scaled to the length `UNIT`. A zero vector stays zero."""
    return functional.normalize(vectors.double(), dim=1).mul_(UNIT).round_().short()


def nearest_centroids(vectors: Tensor, centroids: Tensor, count: int = 1) -> Tensor:
    """Return [n, count]: each vector's nearest centroids, the nearest first. With fewer centroids, all of them."""
    columns, count = centroids.float().T, min(count, len(centroids))
    at_once = max(1, _SCORES_AT_ONCE // len(centroids))
    # Both are made once. Small results between freed blocks of scores would keep the allocator from reusing those.
    nearest = torch.empty(len(vectors), count, dtype=torch.long, device=vectors.device)
    buffer = torch.empty(min(at_once, len(vectors)), len(centroids), device=vectors.device)
    for block, found in zip(vectors.split(at_once), nearest.split(at_once), strict=True):
        scores = torch.mm(block.float(), columns, out=buffer[: len(block)])
        found.copy_(scores.argmax(1, keepdim=True) if count == 1 else scores.topk(count).indices)
    return nearest


def kmeans(vectors: Tensor, clusters: int, thoroughness: int = 1) -> Tensor:
    """Return the centroids of spherical k-means, [clusters, width], from an evenly spaced sample of the vectors.

    The sample has `thoroughness` x `SAMPLES_A_CENTROID` vectors for each cluster.
    """
    if not len(vectors):
        return vectors
    sample = _evenly_spaced(vectors, thoroughness * clusters * SAMPLES_A_CENTROID)
    centroids = _evenly_spaced(sample, clusters)
    for _ in range(_ITERATIONS):
        members = nearest_centroids(sample, centroids)[:, 0]
        sums = torch.zeros_like(centroids, dtype=torch.int32).index_add_(0, members, sample.int())
        centroids = torch.where(sums.any(1, keepdim=True), quantise(sums), centroids)  # an empty cluster stays put
    return centroids


def _evenly_spaced(rows: Tensor, count: int) -> Tensor:
    if count >= len(rows):
        return rows
    return rows[torch.arange(count, device=rows.device) * len(rows) // count]
