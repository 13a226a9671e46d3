"""Which classes a network takes for which, and the images that it gets wrong with the most confidence."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import GrowingTensor, Outputs, Problem
from vitrail.model.training.distributed import Distributed

MOST_MISTAKES = 24
MOST_PAIRS = 1000  # which is every pair of up to 32 classes
_MOST_WAITING = 2**16  # images whose results wait on the device


@dataclass(frozen=True)
class Mistake:
    """One image's wrong best guess, and the probability that the network gave it."""

    id: int
    guess: int
    probability: float


class Mistakes:
    """Collects a worker's confusions and its most confident mistakes.

    A mistake is a best guess that is not among an image's labels. It counts against each of the labels.
    """

    def __init__(self, problem: Problem) -> None:
        self._problem = problem
        self._ids, self._labels, self._scores_and_guesses = GrowingTensor(), GrowingTensor(), GrowingTensor()
        self._pairs: Counter[int] = Counter()  # label x classes + guess
        self._worst = np.empty((0, 3))  # score, id and guess

    def update(self, outputs: Outputs, ids: NDArray[np.int64], labels: NDArray[np.int32]) -> None:
        """Add one batch. `ids` is [n], and `labels` is [n, most labels on an image], padded with -1."""
        guess = outputs.guesses[:, :1]
        wrong = (outputs.labelled & ~outputs.hits[:, 0])[:, None]
        logits = outputs.logits.double()  # many a softmax is 1 in float32
        score = (logits.log_softmax(1) if self._problem.loss_fn.loss == "softmax" else logits).gather(1, guess)
        self._scores_and_guesses.append(torch.cat([score, guess.where(wrong, -1).double()], 1))
        self._ids.append(torch.tensor(ids))
        self._labels.append(torch.tensor(labels, dtype=torch.int64))
        if self._ids.count >= _MOST_WAITING:
            self._fetch()

    def result(self, world: Distributed) -> tuple[list[tuple[int, int, int]], list[Mistake]]:
        """Return the commonest (label, guess, images) and the most confident mistakes, worst first, on rank 0."""
        self._fetch()
        pairs: Counter[int] = Counter()
        worst = self._worst[:0]
        for their_pairs, their_worst in world.gather((self._pairs, self._worst)):
            pairs.update(their_pairs)
            worst = _most_confident(worst, their_worst)
        commonest = sorted(pairs.items(), key=lambda pair: (-pair[1], pair[0]))[:MOST_PAIRS]
        scores = torch.from_numpy(worst[:, 0])
        probabilities = scores.exp() if self._problem.loss_fn.loss == "softmax" else scores.sigmoid()
        return (
            [(*divmod(pair, self._problem.classes), images) for pair, images in commonest],
            [Mistake(int(id), int(guess), p) for (_, id, guess), p in zip(worst, probabilities.tolist(), strict=True)],
        )

    def _fetch(self) -> None:
        """Bring the waiting results from the device, and fold them into the counts and the worst mistakes."""
        if not self._ids.count:
            return
        scores, guesses = self._scores_and_guesses.take().cpu().numpy().T
        wrong = guesses >= 0
        ids, labels = self._ids.take().numpy()[wrong], self._labels.take().numpy()[wrong]
        pairs = labels * self._problem.classes + guesses[wrong, None].astype(np.int64)
        self._pairs.update(pairs[labels >= 0].tolist())
        rows = np.column_stack([scores[wrong], ids, guesses[wrong]])
        self._worst = _most_confident(self._worst, rows[np.isfinite(rows[:, 0])])


def _most_confident(*parts: NDArray[np.float64]) -> NDArray[np.float64]:
    rows = np.concatenate(parts)
    return rows[np.lexsort((rows[:, 1], -rows[:, 0]))[:MOST_MISTAKES]]
