"""Muon: Nesterov momentum, made nearly orthogonal and scaled to the size of AdamW's step.

Each parameter is one matrix, as in torch's Muon: a fused q, k and v too. A convolution's is [outputs, all the rest].
The iteration needs a matrix whole, so the workers take one each, in rounds, and send each other the results.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitrail.model.training.parallel import shard_like, whole
from vitrail.model.training.settings import Optimization

ITERATIONS = 5
QUINTIC = 3.4445, -4.775, 2.0315  # each iteration takes a singular value s to as + bs³ + cs⁵
ADAMW_RMS = 0.2


def build(groups: list[dict[str, Any]], settings: Optimization) -> torch.optim.Optimizer:
    bf16 = groups[0]["params"][0].is_cuda and settings.precision != "fp32"  # on a CPU it is only slower and coarser
    return Muon(groups, {"momentum": settings.resolved_momentum, "dtype": torch.bfloat16 if bf16 else torch.float32})


class Muon(torch.optim.Optimizer):
    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        work = [(p, group) for group in self.param_groups for p in group["params"] if p.grad is not None]
        work.sort(key=lambda each: each[0].numel())  # so that a round's matrices take equally long
        for start in range(0, len(work), size):
            self._round(work[start : start + size], rank, size)

    def _round(self, work: list[tuple[Any, dict[str, Any]]], rank: int, size: int) -> None:
        dtype, momentum, ours = self.defaults["dtype"], self.defaults["momentum"], torch.empty(0)
        for owner, (parameter, _) in enumerate(work):
            mean = self.state[parameter]["momentum_buffer"].lerp_(parameter.grad, 1 - momentum)
            ahead = whole(parameter.grad.lerp_(mean, momentum).to(dtype))
            ours = ahead if owner == rank else ours
        if rank < len(work):
            ours = orthogonalised(ours.flatten(1)).reshape(ours.shape).contiguous()
        for owner, (parameter, group) in enumerate(work):
            update = ours if owner == rank else torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
            if size > 1:
                dist.broadcast(update, owner)
            scale = ADAMW_RMS * math.sqrt(max(len(update), update[0].numel()))
            parameter.mul_(1 - group["lr"] * group["weight_decay"])
            parameter.add_(shard_like(parameter, update), alpha=-group["lr"] * scale)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Newton-Schulz: the same singular vectors, with all but the faintest singular values brought near 1."""
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix is enough
        return orthogonalised(matrix.T).T
    a, b, c = QUINTIC
    x: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
