"""Stochastic depth from noise that the caller draws, so that an image's fate does not depend on its worker."""

from collections.abc import Sequence

import torch
from torch import Tensor


def branch_scales(
    images: Tensor, noise: Tensor | None, rate: float, blocks: int, branches: int
) -> Sequence[Tensor | None]:
    """For each block [n, branches]: 0 where an image skips a branch, else 1 / (its chance of being kept).

    The rates reach the blocks inside tensors, so one compiled graph serves all blocks.
    """
    if not rate:
        return [None] * blocks
    if noise is None:
        noise = torch.rand(images.shape[0], blocks * branches, device=images.device)
    rates = torch.linspace(0, rate, blocks, device=images.device)[:, None]
    scales: Tensor = (noise.unflatten(1, (blocks, branches)) >= rates) / (1 - rates)
    return scales.unbind(1)


def add_branch(trunk: Tensor, branch: Tensor, scales: Tensor | None, number: int) -> Tensor:
    if scales is None:
        return trunk + branch
    scale = scales[:, number].to(trunk.dtype)
    return torch.addcmul(trunk, branch, scale.reshape(-1, *[1] * (branch.ndim - 1)))
