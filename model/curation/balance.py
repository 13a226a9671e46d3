"""Choosing images evenly over a hierarchy of clusters, after Vo et al., "Automatic Data Curation" (2024).

k-means gives a common subject many clusters. Clustering those centroids again, each counting once, evens that out.
"""

import math

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.rng import key, scramble

_MOST_CLUSTERS = 4096


def cluster_counts(images: int) -> tuple[int, int]:
    """Return how many fine clusters so many images get, and how many coarse clusters those get."""
    fine = min(images, _MOST_CLUSTERS, round(2 * math.sqrt(images)))
    return fine, min(fine, round(2 * math.sqrt(fine)))


def even_shares(sizes: NDArray[np.int64], budget: int) -> NDArray[np.int64]:
    """Return how many each group gives. All give the same, to within one, except those that have no more."""
    shares = np.zeros_like(sizes)
    for done, group in enumerate(np.argsort(sizes, kind="stable")):
        shares[group] = min(sizes[group], budget // (len(sizes) - done))
        budget -= shares[group]
    return shares


def choose_evenly(fine: NDArray[np.int16], coarse_of: NDArray[np.int64], budget: int, seed: int) -> NDArray[np.bool_]:
    """Return a mask of `budget` images, given each image's fine cluster and each fine cluster's coarse one."""
    coarse = coarse_of.astype(np.int16)[fine]
    sizes = np.array([np.count_nonzero(coarse == cluster) for cluster in range(coarse_of.max() + 1)])
    chosen = np.zeros(len(fine), bool)
    for cluster, share in enumerate(even_shares(sizes, budget)):  # one at a time, so that little is held
        images = np.flatnonzero(coarse == cluster)
        draws = scramble(images.astype(np.uint64) + key(seed, "balance"))
        images = images[np.lexsort((draws, fine[images]))]
        _, starts, counts = np.unique(fine[images], return_index=True, return_counts=True)
        for start, quota in zip(starts, even_shares(counts, share), strict=True):
            chosen[images[start : start + quota]] = True
    return chosen
