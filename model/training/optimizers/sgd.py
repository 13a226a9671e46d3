"""Gradient descent with momentum."""

import torch

from vitrail.model.training.optimizers.group import ParamGroup
from vitrail.model.training.settings import Optimization


def update(groups: list[ParamGroup], settings: Optimization, step: int) -> None:
    """Take one SGD step on each group, in place, with torch's fused kernel."""
    for group in groups:
        torch._fused_sgd_(
            group.weights,
            group.gradients,
            group.moments[0] if settings.resolved_momentum else [],
            weight_decay=group.weight_decay,
            momentum=settings.resolved_momentum,
            lr=group.lr,
            dampening=0,
            nesterov=False,
            maximize=False,
            is_first_step=False,
        )
