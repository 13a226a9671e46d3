"""Metrics that are the mean of one value for each image with a label."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import Outputs, Score, Summed

if TYPE_CHECKING:
    from torch import Tensor


class Count(Summed):
    """The number of images that have a label and decode."""

    def terms(self, outputs: Outputs) -> list[Tensor]:
        return [outputs.labelled.sum()]

    def score(self, sums: NDArray[np.float64]) -> Score:
        return Score(int(sums[0]))


class Mean(Summed):
    """The base class of metrics that average `values` over the images with a label."""

    def values(self, outputs: Outputs) -> Tensor:
        """Return the metric's value for each image of a batch, [n]."""
        raise NotImplementedError

    def terms(self, outputs: Outputs) -> list[Tensor]:
        return [self.values(outputs).double().where(outputs.labelled, 0).sum(), outputs.labelled.sum()]

    def score(self, sums: NDArray[np.float64]) -> Score:
        return Score(float(sums[0] / sums[1]))


class Top1(Mean):
    """The share of images whose best guess is one of their labels."""

    def values(self, outputs: Outputs) -> Tensor:
        return outputs.hits[:, 0]


class Top5(Mean):
    """The share of images that have a label among their five best guesses."""

    def values(self, outputs: Outputs) -> Tensor:
        return outputs.hits.any(1)


class Loss(Mean):
    """The mean of the stage's classification loss."""

    def values(self, outputs: Outputs) -> Tensor:
        return self.problem.loss_fn.losses(outputs.logits, outputs.targets)
