"""The one face that every network shows to training and scoring."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Self

import torch
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture, is_matrix

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Backbone(nn.Module):
    """Images [n, 3, H, W] to logits [n, classes]; with no classes, to features. `noise` is [n, noise_draws]."""

    head: nn.Module
    blocks: nn.ModuleList  # the repeated parts, which layer-wise decay counts
    noise_draws = 0  # uniform numbers that the caller draws for each image, so its fate is the same on any worker
    keeps_statistics = False  # whether normalisation layers use their running statistics in training too

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.architecture = a

    @property
    def network(self) -> nn.Module:
        """The module whose names the tensors are stored under."""
        return self

    @property
    def public(self) -> nn.Module:
        """What `create` and `load` return."""
        return self

    def features(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """[n, width]: what the head is given. A subclass defines this, or `outputs`."""
        return self.outputs(images, noise)[0]

    def outputs(self, images: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        return (features := self.features(images, noise)), self.head(features)

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.outputs(images, noise)[1]

    def drawn(self, images: Tensor, noise: Tensor | None, counts: Sequence[int]) -> list[Tensor | None]:
        """`noise` in parts of so many draws, or new draws in its place. None for an empty part, and in evaluation."""
        if not self.training or not any(counts):
            return [None] * len(counts)
        noise = torch.rand(images.shape[0], sum(counts), device=images.device) if noise is None else noise
        return [part if part.shape[1] else None for part in noise.split(list(counts), 1)]

    def fitted(self, tensors: Iterable[tuple[str, Tensor]], source: Architecture) -> Iterator[tuple[str, Tensor]]:
        """The tensors of `source`, which may have another resolution or another head, made to suit this network."""
        dropped = ("head.",) * (not self.architecture.classes) + ("pre_logits.",) * (not self.architecture.pre_logits)
        return ((name, tensor) for name, tensor in tensors if not name.startswith(dropped))

    def prepare(self) -> object:
        """Called once before it is laid out on the workers."""

    def units(self) -> list[nn.Module]:
        """What is compiled, sharded and recomputed, each as one."""
        return list(self.blocks)

    def head_names(self) -> set[str]:
        head = set(self.head.parameters())
        return {name for name, parameter in self.network.named_parameters(remove_duplicate=False) if parameter in head}

    def normalisers(self) -> dict[str, Any]:
        """The layers that keep running statistics, by name."""
        return {name: m for name, m in self.network.named_modules() if getattr(m, "running_var", None) is not None}

    def statistics(self) -> dict[str, Tensor]:
        """The running statistics that training changes."""
        learning = {} if self.keeps_statistics else self.normalisers()
        return dict(pair for name, norm in learning.items() for pair in norm.named_buffers(name, recurse=False))

    def averaged_statistics(self) -> dict[str, Tensor]:
        """Those that a moving average of the weights takes in, so that the two suit each other."""
        return {name: buffer for name, buffer in self.statistics().items() if buffer.is_floating_point()}

    def train(self, mode: bool = True) -> Self:
        super().train(mode)
        for module in self.normalisers().values() if self.keeps_statistics else ():
            module.training = False
        return self

    def block_matrices(self) -> set[Tensor]:
        return {p for block in self.blocks for name, p in block.named_parameters() if is_matrix(name, p.shape)}

    def layer_depths(self) -> dict[str, int]:
        """Each parameter's depth: 0 before the blocks, i + 1 in block i and up to the next, and then one more."""
        blocks, depths, reached = list(self.blocks), {}, 0
        known = {p: depth for depth, part in reversed([*enumerate([*blocks, self.head], 1)]) for p in part.parameters()}
        for name, parameter in self.network.named_parameters():  # in the order of their definition
            depths[name] = known.get(parameter, reached + (0 < reached == len(blocks)))
            reached = max(reached, depths[name] * (depths[name] <= len(blocks)))
        return depths


def branch_scales(
    noise: Tensor | None, rate: float, blocks: int, branches: int, uniform: bool = False
) -> Sequence[Tensor | None]:
    """Stochastic depth. For each block [n, branches]: 0 where an image skips a branch, else 1 / (its chance to stay).

    The rates reach the blocks inside tensors, so one compiled graph serves all blocks.
    """
    if noise is None:
        return [None] * blocks
    rates = torch.linspace(rate * uniform, rate, blocks, device=noise.device)[:, None]
    scales: Tensor = (noise.unflatten(1, (blocks, branches)) >= rates) / (1 - rates)
    return scales.unbind(1)


def add_branch(trunk: Tensor, branch: Tensor, scales: Tensor | None, number: int) -> Tensor:
    if scales is None:
        return trunk + branch
    scale = scales[:, number].to(trunk.dtype)
    return torch.addcmul(trunk, branch, scale.reshape(-1, *[1] * (branch.ndim - 1)))
