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
    sizes = np.bincount(fine, minlength=len(coarse_of))
    quotas = np.zeros_like(sizes)
    for coarse, share in enumerate(even_shares(np.bincount(coarse_of, sizes).astype(np.int64), budget)):
        quotas[coarse_of == coarse] = even_shares(sizes[coarse_of == coarse], share)
    chosen = np.zeros(len(fine), bool)
    for members, quota in zip(np.split(np.argsort(fine, kind="stable"), sizes.cumsum()), quotas, strict=False):
        draws = scramble(members.astype(np.uint64) + key(seed, "balance"))
        chosen[members[np.argsort(draws)[:quota]]] = True
    return chosen
