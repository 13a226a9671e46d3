"""Adam with decoupled weight decay."""

import torch

from vitrail.model.training.optimizers.group import ParamGroup
from vitrail.model.training.settings import Optimization

EPSILON = 1e-8


def update(groups: list[ParamGroup], settings: Optimization, step: int) -> None:
    """Take one AdamW step on each group, in place, with torch's fused kernel."""
    count = torch.full((), step, dtype=torch.float32, device=groups[0].weights[0].device)
    for group in groups:
        means, squares = group.moments
        torch._fused_adamw_(
            group.weights,
            group.gradients,
            means,
            squares,
            [],
            [count] * len(means),
            lr=group.lr,
            beta1=settings.betas[0],
            beta2=settings.betas[1],
            weight_decay=group.weight_decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
        )
