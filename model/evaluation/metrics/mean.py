"""Metrics that are the mean of one value for each image with a label."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import Outputs, Score, Summed

if TYPE_CHECKING:
    from torch import Tensor


class Count(Summed):
    def terms(self, outputs: Outputs) -> list[Tensor]:
        return [outputs.labelled.sum()]

    def score(self, sums: NDArray[np.float64]) -> Score:
        return Score(int(sums[0]))


class Mean(Summed):
    def values(self, outputs: Outputs) -> Tensor:
        raise NotImplementedError

    def terms(self, outputs: Outputs) -> list[Tensor]:
        return [self.values(outputs).double().where(outputs.labelled, 0).sum(), outputs.labelled.sum()]

    def score(self, sums: NDArray[np.float64]) -> Score:
        return Score(float(sums[0] / sums[1]))


class Top1(Mean):
    def values(self, outputs: Outputs) -> Tensor:
        return outputs.hits[:, 0]


class Top5(Mean):
    def values(self, outputs: Outputs) -> Tensor:
        return outputs.hits.any(1)


class Loss(Mean):
    def values(self, outputs: Outputs) -> Tensor:
        return self.problem.loss_fn.losses(outputs.logits, outputs.targets)
