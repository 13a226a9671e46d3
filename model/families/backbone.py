"""The one face that every network shows to training and scoring."""

from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture, is_matrix


class Backbone(nn.Module):
    """Images [n, 3, H, W] to logits [n, classes]; with no classes, to features. `noise` is [n, noise_draws]."""

    head: nn.Module
    blocks: nn.ModuleList  # the units of compilation, sharding, activation checkpointing and layer-wise decay
    noise_draws = 0  # uniform numbers that the caller draws for each image, so its fate is the same on any worker
    keeps_statistics = False  # whether normalisation layers use their running statistics in training too

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.architecture = a

    @property
    def network(self) -> nn.Module:
        """The module whose names the tensors are stored under."""
        return self

    def features(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """[n, width]: what the head is given. A subclass defines this, or `outputs`."""
        return self.outputs(images, noise)[0]

    def outputs(self, images: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return (features := self.features(images, noise)), self.head(features)

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.outputs(images, noise)[1]

    def resized(self, name: str, tensor: Tensor, source: Architecture) -> Tensor:
        """A tensor that was trained at the resolution of `source`, made to suit this one."""
        return tensor

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.modules() if self.keeps_statistics else ():
            module.training &= not getattr(module, "track_running_stats", False)
        return self

    def block_matrices(self) -> set[Tensor]:
        return {p for block in self.blocks for name, p in block.named_parameters() if is_matrix(name, p.shape)}

    def layer_depths(self) -> dict[str, int]:
        """Each parameter's depth: 0 before the blocks, i + 1 in block i, and len(blocks) + 1 after them."""
        blocks, depths, past_blocks = list(self.blocks), {}, False
        known = {p: depth for depth, part in reversed([*enumerate([*blocks, self.head], 1)]) for p in part.parameters()}
        for name, parameter in self.network.named_parameters():  # in the order of their definition
            depths[name] = known.get(parameter, (len(blocks) + 1) * past_blocks)
            past_blocks |= 0 < depths[name] <= len(blocks)
        return depths


def branch_scales(
    images: Tensor, noise: Tensor | None, rate: float, blocks: int, branches: int
) -> Sequence[Tensor | None]:
    """Stochastic depth. For each block [n, branches]: 0 where an image skips a branch, else 1 / (its chance to stay).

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
