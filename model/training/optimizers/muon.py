"""Muon: Nesterov momentum, made nearly orthogonal and scaled to the size of AdamW's step.

Each parameter is one matrix, as in torch's Muon: a fused q, k and v too. A convolution's is [outputs, all the rest].
The iteration needs a matrix whole, so the workers take one each, in rounds, and send each other the results.
"""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitrail.model.training.optimizers.group import ParamGroup
from vitrail.model.training.settings import Optimization
from vitrail.model.training.sharding import is_sharded, local, shard_like, whole

ITERATIONS = 5
QUINTIC = 3.4445, -4.775, 2.0315  # each iteration takes a singular value s to as + bs³ + cs⁵
ADAMW_RMS = 0.2


def update(groups: list[ParamGroup], settings: Optimization, step: int) -> None:
    """Take one Muon step on each group, in place. The gradients are overwritten. Every worker must call this."""
    bf16 = groups[0].weights[0].is_cuda and settings.precision != "fp32"  # on a CPU it is only slower and coarser
    for group in groups:
        [means] = group.moments
        torch._foreach_lerp_(means, group.gradients, 1 - settings.resolved_momentum)
        torch._foreach_lerp_(group.gradients, means, settings.resolved_momentum)  # now Nesterov's direction
        torch._foreach_mul_(group.weights, 1 - group.lr * group.weight_decay)
    rank, size = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    work = [(parameter, group.lr) for group in groups for parameter in group.parameters]
    work.sort(key=lambda item: item[0].numel())  # so that a round's matrices take equally long
    for start in range(0, len(work), size):
        _round(work[start : start + size], torch.bfloat16 if bf16 else torch.float32, rank, size)


def _round(work: list[tuple[Any, float]], dtype: torch.dtype, rank: int, size: int) -> None:
    """Update up to `size` matrices, each with its learning rate. Worker i orthogonalises the i-th for all."""
    for owner, (parameter, _) in enumerate(work):
        if owner == rank:
            direction = whole(parameter.grad.to(dtype))
        elif is_sharded(parameter):
            whole(parameter.grad.to(dtype))  # the owner's gather needs this worker's shard
    if rank < len(work):
        own_change = orthogonalised(direction.flatten(1)).reshape(direction.shape).contiguous()
    for owner, (parameter, lr) in enumerate(work):
        change = own_change if owner == rank else torch.empty(parameter.shape, dtype=dtype, device=parameter.device)
        if size > 1:
            dist.broadcast(change, owner)
        scale = ADAMW_RMS * math.sqrt(max(len(change), change.shape[1:].numel()))
        local(parameter).add_(local(shard_like(parameter, change)), alpha=-lr * scale)


def orthogonalised(matrix: Tensor) -> Tensor:
    """Return a matrix with the same singular vectors, and all but the faintest singular values near 1.

    This is the Newton-Schulz iteration.
    """
    if matrix.shape[0] > matrix.shape[1]:  # the smaller Gram matrix is enough
        return orthogonalised(matrix.T).T
    a, b, c = QUINTIC
    x: Tensor = matrix / matrix.norm().clamp(min=1e-7)
    for _ in range(ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x
