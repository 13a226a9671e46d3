"""Fitting a classifier's probabilities to held-out labels: a softmax's temperature, or each sigmoid's threshold."""

import math

import torch
from torch import Tensor

_COLDEST, _HOTTEST = 0.01, 100


def fit_temperature(logits: Tensor, is_label: Tensor) -> float:
    """Return the T under which softmax(logits / T) has the least cross-entropy, as in Guo et al. (2017).

    Both arguments are [n, classes]. With no mistake among them the best T would be 0, so then the labels are
    softened as if one more image had been wrong, which is Platt's remedy.
    """
    logits, targets = logits.double(), is_label.double() / is_label.sum(1, keepdim=True)
    if (logits.where(is_label, math.inf).amin(1) >= logits.amax(1)).all():
        doubt = 1 / (len(logits) + 2)
        targets = (1 - doubt) * targets + doubt * (~is_label).double() / (~is_label).sum(1, keepdim=True).clamp(min=1)
    if not (logits != logits[:, :1]).any():
        return 1.0
    low, high = float(_COLDEST), float(_HOTTEST)
    for _ in range(40):  # the loss is convex in 1 / T, so its slope says on which side the least lies
        middle = math.sqrt(low * high)
        is_too_sure = (((logits / middle).softmax(1) - targets) * logits).sum() > 0
        low, high = (middle, high) if is_too_sure else (low, middle)
    return float(f"{middle:.6g}")


def fit_thresholds(logits: Tensor, is_label: Tensor) -> list[float]:
    """Return for each class the probability above which predicting it gives the best F1; 0.5 if it has no image."""
    thresholds = []
    for scores, truths in zip(logits.double().T, is_label.T, strict=True):
        scores, order = scores.sort(descending=True)
        below = torch.cat([scores[1:], scores[-1:] - 1])
        f1 = 2 * truths[order].cumsum(0) / (torch.arange(1, len(scores) + 1) + truths.sum())
        best = f1.where(scores > below, 0).argmax()  # equal scores cannot be parted
        threshold = float(((scores[best] + below[best]) / 2).sigmoid()) if truths.any() else 0.5
        thresholds.append(float(f"{threshold:.9g}"))
    return thresholds
