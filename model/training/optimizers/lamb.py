"""LAMB, as timm has it: Adam's step, scaled so that each decayed tensor moves by `lr` times its own norm."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitrail.model.training.parallel import is_sharded
from vitrail.model.training.settings import Optimization

EPSILON = 1e-6


def build(groups: list[dict[str, Any]], settings: Optimization) -> torch.optim.Optimizer:
    return Lamb(groups, {"betas": settings.betas})


class Lamb(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            if parameters := [p for p in group["params"] if p.grad is not None]:
                self._update(parameters, group)

    def _update(self, parameters: list[Tensor], group: dict[str, Any]) -> None:
        weights, gradients, means, squares = (
            [_local(each) for each in column]
            for column in zip(
                *((p, p.grad, self.state[p]["exp_avg"], self.state[p]["exp_avg_sq"]) for p in parameters), strict=True
            )
        )
        (beta1, beta2), step = group["betas"], group["step"]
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
        if group["weight_decay"]:
            torch._foreach_add_(updates, weights, alpha=group["weight_decay"])
            norms = _whole_norms(weights + updates, parameters[0]).view(2, -1)
            torch._foreach_mul_(updates, torch.where((norms > 0).all(0), norms[0] / norms[1], 1).unbind())
        torch._foreach_add_(weights, updates, alpha=-group["lr"])


def _local(tensor: Any) -> Tensor:
    part: Tensor = tensor.to_local() if is_sharded(tensor) else tensor
    return part


def _whole_norms(parts: list[Tensor], like: Any) -> Tensor:
    """Of tensors that are split among the same workers as `like`, in one exchange."""
    squares = torch.stack(torch._foreach_norm(parts)).square_()
    if is_sharded(like):
        dist.all_reduce(squares, group=like.device_mesh.get_group(like.device_mesh.ndim - 1))
    return squares.sqrt_()
