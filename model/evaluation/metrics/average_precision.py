"""Mean average precision, exactly, with no [images, classes] array past a cap.

A class's precision matters only at the scores of its positives. So those are kept and shared, and then each negative
is counted in the gap between two of them. The negatives' scores come from memory if they fit, else from a second pass.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import Accumulator, GrowingTensor, Outputs, Problem, Score, ratio, total

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.model.training.distributed import Distributed

MOST_KEPT = 2**26  # scores on one worker, of 5 bytes each


def applies(problem: Problem) -> bool:
    return problem.multi_label or problem.loss_fn.loss == "sigmoid"


class MeanAveragePrecision(Accumulator):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._positives = GrowingTensor()  # keys, and -1 where an image has fewer labels than the most
        self._kept: list[tuple[Tensor, Tensor]] = []
        self._keeps = problem.images_per_worker * problem.classes <= MOST_KEPT

    def update(self, outputs: Outputs) -> None:
        scores, is_negative = self._negatives(outputs)
        classes = outputs.targets.topk(min(outputs.most_labels, self.problem.classes)).indices
        keys = _keys(classes, scores.gather(1, classes))
        self._positives.append(keys.where(outputs.is_label.gather(1, classes), -1).flatten())
        if self._keeps:
            self._kept.append((scores, is_negative))

    def result(self, world: Distributed, again: Iterable[Outputs]) -> Score:
        import torch

        own = self._positives.take()
        everyones = world.gather(own[own >= 0].cpu().numpy())
        # Each class starts with a key below all its scores, so that every negative falls on a key of its own class.
        floors = np.arange(self.problem.classes, dtype=np.int64) << 32
        keys, positives = world.broadcast(np.unique(np.concatenate([floors, *everyones]), return_counts=True))
        starts = np.searchsorted(keys, floors)
        positives[starts] -= 1

        thresholds = torch.from_numpy(keys).to(own.device)
        classes, counts = torch.arange(self.problem.classes, device=own.device), torch.zeros_like(thresholds)
        for scores, is_negative in self._kept if self._keeps else map(self._negatives, again):
            highest_reached = torch.searchsorted(thresholds, _keys(classes, scores), right=True) - 1
            counts.index_add_(0, highest_reached.flatten(), is_negative.flatten().long())

        right, wrong = (_at_or_above(each, starts) for each in (positives, total(world, counts)))
        by_class = ratio(np.add.reduceat(positives * right / np.maximum(right + wrong, 1), starts), right[starts])
        return Score(float(np.nanmean(by_class)), {"average_precision": by_class})

    def _negatives(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        return outputs.scores(self.problem), outputs.counted(self.problem)[:, None] & ~outputs.is_label


def _keys(classes: Tensor, scores: Tensor) -> Tensor:
    """Integers that sort by class and then by score: a float32's bits, counted away from the middle by its sign."""
    import torch

    bits = scores.view(torch.int32).long()
    size = bits & 0x7FFFFFFF
    return (classes << 32) + 2**31 + size.where(bits >= 0, -size)


def _at_or_above(counts: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[np.float64]:
    """For each key, the sum of the counts from it to the end of its class."""
    to_the_end = np.append(counts[::-1].cumsum()[::-1], 0)
    ends = np.append(starts[1:], len(counts))
    return np.asarray(to_the_end[:-1] - to_the_end[ends].repeat(ends - starts))
