"""Macro F1: the mean F1 of the classes that are present or predicted."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import Outputs, Score, Summed, ratio

if TYPE_CHECKING:
    from torch import Tensor


class MacroF1(Summed):
    """Counts each class's true positives, predictions and images, and averages the F1 scores that they give."""

    def terms(self, outputs: Outputs) -> list[Tensor]:
        is_label = outputs.is_label
        if self.problem.thresholded:
            predicted = outputs.logits > outputs.logits.new_tensor(self.problem.thresholds or 0.5).logit()
        else:
            predicted = is_label.new_zeros(is_label.shape).scatter_(1, outputs.guesses[:, :1], True)
        predicted &= outputs.counted(self.problem)[:, None]
        return [(predicted & is_label).sum(0), predicted.sum(0), is_label.sum(0)]

    def score(self, sums: NDArray[np.float64]) -> Score:
        right, predicted, images = sums
        f1 = ratio(2 * right, predicted + images)
        columns = {"precision": ratio(right, predicted), "recall": ratio(right, images), "f1": f1}
        return Score(float(np.nanmean(f1)), {"predicted": predicted.astype(np.int64), **columns})
