"""Losses and accuracies, one value for each image. Targets are multi-hot, [n, classes]."""

import torch
from torch import Tensor
from torch.nn import functional

from vitrail.model.training.settings import Objective


def losses(logits: Tensor, targets: Tensor, objective: Objective) -> Tensor:
    logits, smoothing = logits.float(), objective.label_smoothing
    if objective.loss == "sigmoid":
        targets = targets * (1 - smoothing) + smoothing / targets.shape[1] if smoothing else targets
        return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
    shares = targets / targets.sum(1, keepdim=True).clamp(min=1)  # several labels share the probability
    return functional.cross_entropy(logits, shares, reduction="none", label_smoothing=smoothing)


def tally(logits: Tensor, targets: Tensor, weights: Tensor, objective: Objective) -> Tensor:
    """The sums of top-1 hits, top-5 hits, losses and images, in that order.

    A guess is right if it is among the image's labels. Images with no label or no weight are left out.
    """
    hits = targets.gather(1, logits.topk(min(5, logits.shape[1])).indices) > 0
    counted = (weights > 0) & (targets.sum(1) > 0)
    columns = [hits[:, 0], hits.any(1), losses(logits, targets, objective), counted]
    return torch.stack([torch.where(counted, column.double(), 0) for column in columns]).sum(1)
