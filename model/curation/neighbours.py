"""Each image's nearest better images, among those that one worker holds.

As in SemDeDup, the images are ranked, and only those that rank higher are an image's neighbours. So in a group of
copies of any size, every image but the best has one.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from vitrail.model.curation.vectors import kmeans, nearest_centroids

CLUSTER_SIZE = 256
PROBES = 8  # the clusters in which a member looks for neighbours; a visitor looks in half as many

_EXACT_UP_TO = 2**13  # images
_TILE = 2**11
_NOBODY = -(2.0**23)  # below any dot product, and near enough for float32 to hold the difference
_MOST_ROWS = 2**32


class Pairs(NamedTuple):
    """Pairs of rows, each [pairs], in which `better` comes before `worse`."""

    worse: Tensor
    better: Tensor
    score: Tensor  # their dot product


class _NearestSoFar:
    """Each row's `count` nearest better rows among those that it has met, in memory that does not grow.

    A neighbour is held as one integer, which is larger for a higher score, and then for an earlier row. 0 is nobody.
    """

    def __init__(self, rows: int, count: int, device: torch.device) -> None:
        self.count = count
        self._ranks = torch.zeros(rows, count, dtype=torch.long, device=device)

    def add(self, rows: Tensor, better: Tensor, scores: Tensor) -> None:
        """Offer each of `rows`, which are distinct, the neighbours in its line of `better` and `scores`."""
        offered = (scores - _NOBODY).long() * _MOST_ROWS - better
        ranks = torch.cat([self._ranks[rows], offered.clamp_(min=0)], 1)
        if self.count == 1:
            self._ranks[rows] = ranks.amax(1, keepdim=True)
            return
        ranks = ranks.sort(descending=True).values
        ranks[:, 1:].masked_fill_(ranks[:, 1:] == ranks[:, :-1], 0)  # two rows can meet in the cluster of each
        self._ranks[rows] = ranks.topk(self.count).values

    def pairs(self) -> Pairs:
        """Return the pairs by their worse row, the nearest first."""
        worse, turns = self._ranks.nonzero(as_tuple=True)
        ranks = self._ranks[worse, turns]
        better = -ranks % _MOST_ROWS
        return Pairs(worse, better, ((ranks + better) // _MOST_ROWS).float() + _NOBODY)


def better_neighbours(vectors: Tensor, is_member: Tensor, count: int, probes: int = PROBES) -> Pairs:
    """Return up to `count` of the nearest earlier rows for each row of `vectors`, which are quantised.

    The members are clustered. The other rows are visitors, which are compared with members but not with each other.
    """
    nearest = _NearestSoFar(len(vectors), count, vectors.device)
    rows, repeats = _without_repeats(vectors)
    nearest.add(repeats.worse, repeats.better[:, None], repeats.score[:, None])
    for queries, cluster in _meetings(vectors, rows, rows[is_member[rows]], is_member, probes):
        for query_tile in queries.split(_TILE):
            for member_tile in cluster.split(_TILE):
                _compare(vectors, query_tile, member_tile, nearest)
    return nearest.pairs()


def nearest_pairs(pairs: Pairs, count: int) -> Tensor:
    """Return the places of the `count` distinct pairs of highest score for each worse row, by that row."""
    order = pairs.better.argsort(stable=True)
    order = order[(pairs.worse[order] * 2**25 - pairs.score[order].long()).argsort(stable=True)]
    worse, better = pairs.worse[order], pairs.better[order]
    is_new = torch.ones_like(worse, dtype=torch.bool)
    is_new[1:] = (worse[1:] != worse[:-1]) | (better[1:] != better[:-1])
    order, worse = order[is_new], worse[is_new]
    is_near = torch.ones_like(worse, dtype=torch.bool)
    is_near[count:] = worse[count:] != worse[:-count]
    return order[is_near]


def _without_repeats(vectors: Tensor) -> tuple[Tensor, Pairs]:
    """Return the first row of each distinct vector, and the other rows paired with it.

    A collection may hold one placeholder a million times, which no clustering could split.
    """
    weights = torch.randint(2**36, (vectors.shape[1],), generator=torch.Generator().manual_seed(0)).to(vectors.device)
    hashes = torch.cat([(block * weights).sum(1) for block in vectors.split(_TILE)])
    rows = torch.arange(len(vectors), device=vectors.device)
    groups = hashes.unique(return_inverse=True)[1]
    firsts = rows.scatter_reduce(0, groups, rows, "amin", include_self=False)[groups]
    repeats = rows[firsts != rows]
    lengths = torch.cat([vectors[block].float().square().sum(1) for block in repeats.split(_TILE)])
    return rows[firsts == rows], Pairs(repeats, firsts[repeats], lengths)


def _meetings(
    vectors: Tensor, rows: Tensor, members: Tensor, is_member: Tensor, probes: int
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield the rows that look in each cluster, with that cluster's members."""
    if len(rows) <= _EXACT_UP_TO or len(members) <= CLUSTER_SIZE:
        if len(members):
            yield rows, members
        return
    centroids = kmeans(vectors[members], len(members) // CLUSTER_SIZE)
    blocks = rows.split(8 * _TILE)
    probed = torch.cat([nearest_centroids(vectors[block], centroids, probes).int() for block in blocks])
    homes = probed[is_member[rows], :1]
    probed[~is_member[rows], (probes + 1) // 2 :] = len(centroids)  # no cluster
    lookers = _grouped(rows, probed, len(centroids))
    for queries, cluster in zip(lookers, _grouped(members, homes, len(centroids)), strict=True):
        if len(cluster):
            yield queries, cluster


def _grouped(rows: Tensor, clusters: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return the rows of each of the first `count` clusters. `clusters` has a line of them for each row."""
    places = clusters.flatten().argsort(stable=True).floor_divide_(clusters.shape[1])
    groups: tuple[Tensor, ...] = rows[places].split(clusters.flatten().bincount(minlength=count).tolist())
    return groups[:count]


def _compare(vectors: Tensor, queries: Tensor, members: Tensor, nearest: _NearestSoFar) -> None:
    """Add each query's nearest better members, and each member's nearest better queries."""
    scores = vectors[queries].float() @ vectors[members].float().T
    _add_highest(scores.masked_fill(members >= queries[:, None], _NOBODY), queries, members, nearest)
    _add_highest(scores.masked_fill_(members <= queries[:, None], _NOBODY).T, members, queries, nearest)


def _add_highest(scores: Tensor, rows: Tensor, columns: Tensor, nearest: _NearestSoFar) -> None:
    count = min(nearest.count, len(columns))
    highest, places = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
    nearest.add(rows, columns[places], highest)
