"""LAMB, as timm has it: Adam's step, scaled so that each decayed tensor moves by `lr` times its own norm."""

import math

import torch

from vitrail.model.training.optimizers.group import ParamGroup
from vitrail.model.training.settings import Optimization
from vitrail.model.training.sharding import whole_norms

EPSILON = 1e-6


def update(groups: list[ParamGroup], settings: Optimization, step: int) -> None:
    """Take one LAMB step on each group, in place. The gradients are overwritten."""
    beta1, beta2 = settings.betas
    for group in groups:
        weights, gradients = group.weights, group.gradients
        means, squares = group.moments
        torch._foreach_lerp_(means, gradients, 1 - beta1)
        torch._foreach_mul_(squares, beta2)
        torch._foreach_addcmul_(squares, gradients, gradients, 1 - beta2)

        # The gradients are spent, so their memory holds mean / (sqrt(square) + ε), with both biases corrected.
        updates, correction = gradients, math.sqrt(1 - beta2**step)
        torch._foreach_copy_(updates, squares)
        torch._foreach_sqrt_(updates)
        torch._foreach_add_(updates, EPSILON * correction)
        torch._foreach_reciprocal_(updates)
        torch._foreach_mul_(updates, means)
        torch._foreach_mul_(updates, correction / (1 - beta1**step))
        if group.weight_decay:
            torch._foreach_add_(updates, weights, alpha=group.weight_decay)
            norms = whole_norms(torch.stack(torch._foreach_norm(weights + updates)), group.parameters[0]).view(2, -1)
            trust_ratios = torch.where((norms > 0).all(0), norms[0] / norms[1], 1)  # |weight| / |update|
            torch._foreach_mul_(updates, trust_ratios.unbind())
        torch._foreach_add_(weights, updates, alpha=-group.lr)
