"""Balanced top-1: the mean, over the classes present, of top-1 on the images that have the class."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import Outputs, Score, Summed, ratio

if TYPE_CHECKING:
    from torch import Tensor


class BalancedTop1(Summed):
    """Counts each class's images and the correct ones among them, and averages their ratios."""

    def terms(self, outputs: Outputs) -> list[Tensor]:
        return [(outputs.is_label & outputs.hits[:, :1]).sum(0), outputs.is_label.sum(0)]

    def score(self, sums: NDArray[np.float64]) -> Score:
        right, images = sums
        top1 = ratio(right, images)
        return Score(float(np.nanmean(top1)), {"images": images.astype(np.int64), "top1": top1})
