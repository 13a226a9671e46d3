"""The paper's few-shot score: a ridge regression from frozen features to targets of +1 and -1, in closed form."""

from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

PENALTY = 1024.0
BIAS_FEATURE = 100.0  # large, so that the penalty hardly holds the bias back


@dataclass(frozen=True)
class Ridge:
    """A fitted ridge regression, with the statistics that standardise its features."""

    mean: Tensor  # [width]
    deviation: Tensor  # [width]
    kernel: Tensor  # [width + 1, classes]

    def scores(self, features: Tensor) -> Tensor:
        """Return each class's score, [n, classes] in float64, for features [n, width]."""
        return _standardised(features, self.mean, self.deviation) @ self.kernel

    def accuracy(self, features: NDArray[np.float32], labels: NDArray[np.int32]) -> float:
        """Return top-1 accuracy on the images that have a label. `labels` is [n, most], padded with -1."""
        parts = torch.as_tensor(features, device=self.kernel.device).split(4096)
        guesses = torch.cat([self.scores(part).argmax(1) for part in parts]).cpu().numpy()
        is_correct = (labels == guesses[:, None]).any(1)
        is_labelled = (labels >= 0).any(1)
        return float(is_correct[is_labelled].mean())


def fit(support: ArrayLike, answers: ArrayLike, classes: int, device: torch.device | None = None) -> Ridge:
    """Return the ridge regression for a support set of features [n, width], whose labels are `answers`, [n]."""
    features, labels = torch.as_tensor(support, device=device).double(), torch.as_tensor(answers, device=device)
    mean, deviation = features.mean(0), features.std(0, correction=0) + 1e-5
    x = _standardised(features, mean, deviation)
    n, width = x.shape
    if n < width:  # W = X'(XX' + λI)⁻¹Y
        y = 2 * torch.nn.functional.one_hot(labels, classes).double() - 1
        kernel = x.T @ torch.linalg.solve(x @ x.T + PENALTY * torch.eye(n, device=x.device), y)
    else:  # W = (X'X + λI)⁻¹X'Y, where X'Y needs only each class's sum
        sums = x.new_zeros(classes, width).index_add_(0, labels, x)
        kernel = torch.linalg.solve(x.T @ x + PENALTY * torch.eye(width, device=x.device), (2 * sums - x.sum(0)).T)
    return Ridge(mean, deviation, kernel)


def _standardised(features: Tensor, mean: Tensor, deviation: Tensor) -> Tensor:
    """Return standardised features with a constant column for the bias: [n, width + 1] in float64."""
    return torch.nn.functional.pad((features.double() - mean) / deviation, (0, 1), value=BIAS_FEATURE)
