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
_NOBODY = -(2.0**30)  # below any dot product


class Pairs(NamedTuple):
    """Pairs of rows, each [pairs], in which `better` comes before `worse`."""

    worse: Tensor
    better: Tensor
    score: Tensor  # their dot product


def better_neighbours(vectors: Tensor, is_member: Tensor, count: int, probes: int = PROBES) -> Pairs:
    """Return up to `count` of the nearest earlier rows for each row of `vectors`, which are quantised.

    The members are clustered. The other rows are visitors, which are compared with members but not with each other.
    """
    rows, pairs = _without_repeats(vectors)
    members, found = rows[is_member[rows]], [pairs]
    for queries, cluster in _meetings(vectors, rows, members, is_member, probes):
        for query_tile in queries.split(_TILE):
            found += [_compare(vectors, query_tile, member_tile, count) for member_tile in cluster.split(_TILE)]
    pairs = Pairs(*map(torch.cat, zip(*found, strict=True)))
    nearest = nearest_pairs(pairs, count)
    return Pairs(*(column[nearest] for column in pairs))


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
    probed = torch.cat([nearest_centroids(vectors[block], centroids, probes) for block in rows.split(8 * _TILE)])
    homes = probed[is_member[rows], 0]
    probed[~is_member[rows], (probes + 1) // 2 :] = len(centroids)  # no cluster
    lookers = _grouped(rows.repeat_interleave(probed.shape[1]), probed.flatten(), len(centroids))
    for queries, cluster in zip(lookers, _grouped(members, homes, len(centroids)), strict=True):
        if len(cluster):
            yield queries, cluster


def _grouped(rows: Tensor, clusters: Tensor, count: int) -> tuple[Tensor, ...]:
    groups: tuple[Tensor, ...] = rows[clusters.argsort(stable=True)].split(clusters.bincount(minlength=count).tolist())
    return groups[:count]


def _compare(vectors: Tensor, queries: Tensor, members: Tensor, count: int) -> Pairs:
    """Return each query's nearest better members, and each member's nearest better queries."""
    scores = vectors[queries].float() @ vectors[members].float().T
    of_queries = _nearest(scores.masked_fill(members >= queries[:, None], _NOBODY), queries, members, count)
    of_members = _nearest(scores.masked_fill_(members <= queries[:, None], _NOBODY).T, members, queries, count)
    return Pairs(*map(torch.cat, zip(of_queries, of_members, strict=True)))


def _nearest(scores: Tensor, rows: Tensor, columns: Tensor, count: int) -> Pairs:
    best, places = scores.max(1, keepdim=True) if count == 1 else scores.topk(min(count, len(columns)))
    exists = best > _NOBODY
    return Pairs(rows[:, None].expand_as(places)[exists], columns[places[exists]], best[exists])
