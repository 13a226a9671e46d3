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
    """Return whether mAP is reported: for multi-label data, or for a sigmoid head."""
    return problem.multi_label or problem.loss_fn.loss == "sigmoid"


class MeanAveragePrecision(Accumulator):
    """The mean, over the classes that have a positive, of the area under the precision-recall curve."""

    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._positives = GrowingTensor()  # keys, and -1 where an image has fewer labels than the most
        self._cached_batches: list[tuple[Tensor, Tensor]] = []
        self._fits_in_memory = problem.images_per_worker * problem.classes <= MOST_KEPT

    def update(self, outputs: Outputs) -> None:
        scores, is_negative = self._negatives(outputs)
        classes = outputs.targets.topk(min(outputs.most_labels, self.problem.classes)).indices
        keys = _keys(classes, scores.gather(1, classes))
        self._positives.append(keys.where(outputs.is_label.gather(1, classes), -1).flatten())
        if self._fits_in_memory:
            self._cached_batches.append((scores, is_negative))

    def result(self, world: Distributed, again: Iterable[Outputs]) -> Score:
        import torch

        own = self._positives.take()
        keys_by_worker = world.gather(own[own >= 0].cpu().numpy())
        # Each class starts with a key below all its scores, so that every negative falls on a key of its own class.
        floors = np.arange(self.problem.classes, dtype=np.int64) << 32
        keys, positives = world.broadcast(np.unique(np.concatenate([floors, *keys_by_worker]), return_counts=True))
        starts = np.searchsorted(keys, floors)
        positives[starts] -= 1

        thresholds = torch.from_numpy(keys).to(own.device)
        classes, counts = torch.arange(self.problem.classes, device=own.device), torch.zeros_like(thresholds)
        batches = self._cached_batches if self._fits_in_memory else map(self._negatives, again)
        for scores, is_negative in batches:
            highest_reached = torch.searchsorted(thresholds, _keys(classes, scores), right=True) - 1
            counts.index_add_(0, highest_reached.flatten(), is_negative.flatten().long())

        negatives = total(world, counts)
        true_positives, false_positives = _at_or_above(positives, starts), _at_or_above(negatives, starts)
        precisions = positives * true_positives / np.maximum(true_positives + false_positives, 1)  # summed at each key
        by_class = ratio(np.add.reduceat(precisions, starts), true_positives[starts])
        return Score(float(np.nanmean(by_class)), {"average_precision": by_class})

    def _negatives(self, outputs: Outputs) -> tuple[Tensor, Tensor]:
        """Return a batch's scores, [n, classes], and a mask of those that are negatives."""
        return outputs.scores(self.problem), outputs.counted(self.problem)[:, None] & ~outputs.is_label


def _keys(classes: Tensor, scores: Tensor) -> Tensor:
    """Return integers that sort by class and then by score: a float32's bits, signed and offset from the middle."""
    import torch

    bits = scores.view(torch.int32).long()
    magnitude = bits & 0x7FFFFFFF
    return (classes << 32) + 2**31 + magnitude.where(bits >= 0, -magnitude)


def _at_or_above(counts: NDArray[Any], starts: NDArray[np.intp]) -> NDArray[np.float64]:
    """Return, for each key, the sum of the counts from it to the end of its class."""
    to_the_end = np.append(counts[::-1].cumsum()[::-1], 0)
    ends = np.append(starts[1:], len(counts))
    return np.asarray(to_the_end[:-1] - to_the_end[ends].repeat(ends - starts))
