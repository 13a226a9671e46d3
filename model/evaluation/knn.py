"""Nearest neighbours by cosine, in a bank that is split among the workers.

Unit-length features are rounded to integers of 26 bits, so that a dot product is exact in float64 however a matrix
product orders its sum. Equal cosines go to the sample that is stored first. So the way that the bank is cut decides
nothing.
"""

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from vitrail.model.evaluation.sizes import BLOCK
from vitrail.model.training.distributed import Distributed

UNIT = 2**26

# A neighbour is a row of int64: its cosine x UNIT², its id, then its labels padded with -1.
_COSINE, _ID, _LABELS = 0, 1, 2
_NOBODY = -2 * UNIT**2  # below any cosine


class Bank:
    """This worker's share of the labelled features, on its device."""

    def __init__(self, world: Distributed, most_labels: int) -> None:
        self._world, self._most_labels = world, most_labels
        self._blocks: list[list[tuple[Tensor, Tensor]]] = [[]]  # features, and (image, id, labels); the last fills

    def add(
        self,
        features: Tensor,
        ids: NDArray[np.int64],
        labels: NDArray[np.int32],
        images: NDArray[np.int64] | None = None,
    ) -> None:
        """Add features [n, width] and labels [n, most_labels], in the order of their ids.

        `images` has a number for each sample, which its copies share. Without it, no sample has copies.
        """
        labels = np.sort(labels, axis=1)
        labels[:, 1:][labels[:, 1:] == labels[:, :-1]] = -1  # a label that is given twice votes once
        parts = self._blocks[-1]
        samples = np.column_stack([ids if images is None else images, ids, labels])
        parts.append((_rounded(features), torch.as_tensor(samples, device=features.device)))
        if sum(len(rows) for rows, _ in parts) >= BLOCK:
            self._blocks[-1:] = [[_joined(parts)], []]

    def nearest(self, features: Tensor, k: int, images: NDArray[np.int64] | None = None) -> NDArray[np.int64]:
        """Return each query's neighbours, [n, k, 2 + most_labels], the nearest first.

        Every worker calls this at once, each with as many queries of its own. Queries go once round the workers with
        their nearest so far, so nobody holds more as the workers grow. With `images`, numbered as in `add`, a query is
        no neighbour of itself or of its copies.
        """
        queries = _rounded(features)
        query_images = None if images is None else torch.as_tensor(images, device=queries.device)
        neighbours = torch.full((len(queries), k, _LABELS + self._most_labels), -1, device=queries.device)
        neighbours[..., _COSINE] = _NOBODY
        for _ in range(self._world.size):
            for parts in filter(None, self._blocks):
                parts[:] = [_joined(parts)]
                neighbours = _merged(neighbours, _nearest_in(*parts[0], queries, k, query_images))
            queries, neighbours = self._passed_on(queries), self._passed_on(neighbours)
            query_images = None if query_images is None else self._passed_on(query_images)
        return neighbours.cpu().numpy()

    def _passed_on(self, ours: Tensor) -> Tensor:
        """Give a tensor to the next worker, and take the previous one's."""
        world = self._world
        if world.size == 1:
            return ours
        outgoing = ours.cpu().contiguous()
        sending = dist.isend(outgoing, (world.rank + 1) % world.size, world.host_group)
        incoming = torch.empty_like(outgoing)
        dist.recv(incoming, (world.rank - 1) % world.size, world.host_group)
        assert sending
        sending.wait()
        return incoming.to(ours.device)


def vote(neighbours: NDArray[np.int64], classes: int, temperature: float) -> NDArray[np.intp]:
    """Return each query's class, [n], by its neighbours' vote.

    A neighbour gives each of its labels exp(cosine / temperature). A tie goes to the lowest class.
    """
    cosines, labels = neighbours[..., _COSINE], neighbours[..., _LABELS:]
    weights = np.exp((cosines - cosines[:, :1]) / UNIT**2 / temperature)
    votes = np.zeros((len(neighbours), classes + 1))  # padding votes for the last
    np.add.at(votes, (np.arange(len(votes))[:, None, None], labels), weights[..., None])
    return np.asarray(votes[:, :classes].argmax(1))


def _rounded(features: Tensor) -> Tensor:
    """Return features of unit length, scaled by `UNIT` and rounded to int32."""
    return torch.nn.functional.normalize(features.double(), dim=1).mul_(UNIT).round_().int()


def _joined(parts: list[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    features, samples = zip(*parts, strict=True)
    return parts[0] if len(parts) == 1 else (torch.cat(features), torch.cat(samples))


def _nearest_in(features: Tensor, samples: Tensor, queries: Tensor, k: int, own: Tensor | None) -> Tensor:
    """Return each query's nearest neighbours in one block, at most k. `own` has the queries' image numbers."""
    cosines = queries.double() @ features.double().T
    if own is not None:
        cosines.masked_fill_(own[:, None] == samples[:, 0], 2 * _NOBODY)  # so that even an empty place is nearer
    values, rows = cosines.topk(min(k + 1, len(features)))
    if len(features) > k:  # `topk` may take any of several equals, which matters only where they straddle the k-th
        tied = values[:, k - 1] == values[:, k]
        rows[tied] = cosines[tied].argsort(dim=1, descending=True, stable=True)[:, : k + 1]
    return torch.cat([values[:, :k, None].long(), samples[rows[:, :k], 1:]], 2)


def _merged(best: Tensor, others: Tensor) -> Tensor:
    """Return the nearest of two lists of neighbours, as many as `best` has, by cosine and then by id."""
    both = torch.cat([best, others], 1)
    for column, descending in (_ID, False), (_COSINE, True):
        both = both.take_along_dim(both[..., column, None].argsort(dim=1, descending=descending, stable=True), 1)
    return both[:, : best.shape[1]]
