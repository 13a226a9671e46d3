"""Expected calibration error: how far the best class's probability is from the share of such guesses that are right."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from vitrail.model.evaluation.metrics.metric import Outputs, Problem, Score, Summed

if TYPE_CHECKING:
    from torch import Tensor

BINS = 15  # of equal width


def applies(problem: Problem) -> bool:
    """Return whether the classes' probabilities sum to 1."""
    return problem.loss_fn.loss == "softmax"


class CalibrationError(Summed):
    """Sums the images, their confidences and their hits in each bin of confidence."""

    def terms(self, outputs: Outputs) -> list[Tensor]:
        import torch

        confidence = outputs.logits.softmax(1).amax(1).double()
        bins = (confidence * BINS).ceil().clamp(1, BINS) - 1
        inside = (bins[:, None] == torch.arange(BINS, device=bins.device)) & outputs.labelled[:, None]
        return [inside.sum(0), confidence[:, None].where(inside, 0).sum(0), (inside & outputs.hits[:, :1]).sum(0)]

    def score(self, sums: NDArray[np.float64]) -> Score:
        images, confidence, hits = sums[:, sums[0] > 0]
        bins = np.stack([images, confidence / images, hits / images], 1).tolist()
        return Score(float(np.abs(confidence - hits).sum() / max(1, images.sum())), reliability=bins)
