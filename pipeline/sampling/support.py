"""The few samples of each class that a few-shot probe is fitted on."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.rng import key, scramble


def support_sets(
    dataset: Dataset, shots: int, repeats: int, seed: int, without: Sequence[int] = ()
) -> NDArray[np.int64]:
    """Return the ids of `shots` random samples of each class, [repeats, classes, shots], -1 where a class runs out.

    The first k of a draw are that draw at k shots. Each draw gives every sample a random priority, and a class keeps
    its lowest, in one pass over the labels. The ids in `without` are passed over, and the next of their class take
    their places.
    """
    draws = [_Lowest(dataset.classes, shots) for _ in range(repeats)]
    secrets = [key(seed, "support", repeat) for repeat in range(repeats)]
    for ids in dataset.chunks():
        table = dataset.labels(ids)
        eligible = (table >= 0) & ~np.isin(ids, without)[:, None]
        ids, labels = np.broadcast_to(ids[:, None], table.shape)[eligible], table[eligible].astype(np.int64)
        for draw, secret in zip(draws, secrets, strict=True):
            draw.offer(ids, labels, scramble(ids.view(np.uint64) + secret))
    return np.stack([draw.settle() for draw in draws])


class _Lowest:
    """For each class, the ids with the lowest priorities so far."""

    def __init__(self, classes: int, shots: int) -> None:
        self.shape = classes, shots
        self.bar = np.full(classes, np.iinfo(np.uint64).max, dtype=np.uint64)  # what a newcomer must beat
        self.held: list[tuple[NDArray[Any], ...]] = []
        self.newcomers = 0

    def offer(self, ids: NDArray[np.int64], labels: NDArray[np.int64], priorities: NDArray[np.uint64]) -> None:
        better = np.flatnonzero(priorities <= self.bar[labels])
        self.held.append((ids[better], labels[better], priorities[better]))
        self.newcomers += len(better)
        if self.newcomers > self.shape[0] * self.shape[1]:
            self.settle()

    def settle(self) -> NDArray[np.int64]:
        """Drop all but each class's lowest, and return their ids, [classes, shots], padded with -1."""
        ids, labels, priorities = (np.concatenate(column) for column in zip(*self.held, strict=True))
        order = np.lexsort((priorities, labels))
        ranks = np.arange(len(order)) - np.searchsorted(labels[order], labels[order])
        lowest, ranks = order[ranks < self.shape[1]], ranks[ranks < self.shape[1]]
        self.held, self.newcomers = [(ids[lowest], labels[lowest], priorities[lowest])], 0
        last = lowest[ranks == self.shape[1] - 1]
        self.bar[labels[last]] = priorities[last]
        chosen = np.full(self.shape, -1, dtype=np.int64)
        chosen[labels[lowest], ranks] = ids[lowest]
        return chosen
