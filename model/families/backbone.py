"""The interface that every network has for training and scoring, and stochastic depth."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture, is_matrix

BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


class Features(NamedTuple):
    """A backbone's features for n images, before its head."""

    pooled: Tensor  # [n, width]
    patches: Tensor | None = None  # [n, rows x columns, channels], row by row: a ViT's tokens, or the last map's cells
    grid: tuple[int, int] | None = None  # rows and columns

    @classmethod
    def from_map(cls, pooled: Tensor, feature_map: Tensor) -> "Features":
        """Return the features of a network whose last map is [n, channels, rows, columns]."""
        return cls(pooled, feature_map.flatten(2).mT, (feature_map.shape[2], feature_map.shape[3]))


class PatchMask(NamedTuple):
    """Patches that a ViT does not see. Their embeddings are replaced before the positions are added."""

    hidden: Tensor  # bool [n, patches]
    token: Tensor  # [width]: what stands in their place

    def apply(self, embedded: Tensor) -> Tensor:
        """Return the embeddings [n, patches, width] with the hidden ones replaced."""
        return torch.where(self.hidden[:, :, None], self.token.to(embedded.dtype), embedded)


class Backbone(nn.Module):
    """Images [n, 3, H, W] to logits [n, classes]; with no classes, to features.

    Dropout and stochastic depth take their randomness from `noise`: [n, noise_draws] uniform numbers. In training the
    step supplies them through `draw_noise`, keyed by image, so that an image's fate is the same on any worker.
    """

    head: nn.Module
    blocks: nn.ModuleList  # the repeated parts, which layer-wise decay counts
    noise_draws = 0
    draw_noise: Callable[[int, int], Tensor] | None = None  # from the rows and columns that are wanted
    keeps_statistics = False  # whether normalisation layers use their running statistics in training too
    is_frozen = False  # it takes no gradients, and stays in evaluation mode
    skips_unread = False  # whether it saves work that the full network of the papers does

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.architecture = a
        self.width = a.features  # of the pooled features

    @property
    def network(self) -> nn.Module:
        """The module whose names the tensors are stored under."""
        return self

    @property
    def public(self) -> nn.Module:
        """The module that `create` and `load` hand to a user."""
        return self

    def own_channels(self, images: Tensor) -> Tensor:
        """Return normalised RGB images with the channels that `network` takes. Grey is Pillow's luma."""
        if self.architecture.grey:
            return 0.299 * images[:, :1] + 0.587 * images[:, 1:2] + 0.114 * images[:, 2:]
        return images.flip(1) if self.architecture.blue_first else images

    def features(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        """Return the head's input, [n, width]. A subclass defines this, or `outputs`."""
        return self.outputs(images, noise)[0]

    def outputs(self, images: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the features [n, width] and the logits [n, classes] from one pass."""
        features = self.features(images, noise)
        return features, self.head(features)

    def forward(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        return self.outputs(images, noise)[1]

    def forward_features(self, images: Tensor, *, patches: bool = True, mask: PatchMask | None = None) -> Features:
        """Return the features of images of any size that the network can take.

        Without `patches` only the pooled ones are wanted, which may cost less. Only a ViT takes a `mask`.
        """
        self.architecture.require(mask is None, "it is no ViT, so it has no patches to mask")
        return Features(self.features(images))

    @property
    def patch_size(self) -> int | None:
        """The side of a patch in pixels, for a ViT whose patches can be masked."""
        return None

    @property
    def token_width(self) -> int:
        """The width of a ViT's tokens. Its pooled features may have another."""
        return self.width

    def split_noise(self, images: Tensor, noise: Tensor | None, counts: Sequence[int]) -> list[Tensor | None]:
        """Return the images' noise in parts of so many columns. A part is None if it is empty, and in evaluation."""
        if not self.training or not any(counts):
            return [None] * len(counts)
        if noise is None and self.draw_noise:
            noise = self.draw_noise(images.shape[0], sum(counts))
        elif noise is None:
            noise = torch.rand(images.shape[0], sum(counts), device=images.device)
        return [part if part.shape[1] else None for part in noise.split(list(counts), 1)]

    def remember_noise(self) -> Callable[[], None] | None:
        """If its layers hold the current pass's noise, return a function that gives it back to them."""
        return None

    def freeze(self) -> Self:
        """Make it a network that is only run, such as a teacher."""
        self.is_frozen = self.keeps_statistics = True
        return self.requires_grad_(False).eval()

    def adapt_state_dict(
        self, tensors: Iterable[tuple[str, Tensor]], source: Architecture
    ) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors of `source`, which may have another resolution or head, made to suit this network."""
        dropped: tuple[str, ...] = () if self.architecture.classes else ("head.",)
        if not self.architecture.pre_logits:
            dropped += ("pre_logits.",)
        return ((name, tensor) for name, tensor in tensors if not name.startswith(dropped))

    def prepare(self) -> object:
        """Make any changes that training needs. This is called once, before the network is laid out on the workers."""

    def units(self) -> list[nn.Module]:
        """Return the modules that are each compiled, sharded and recomputed as one."""
        return list(self.blocks)

    def head_names(self) -> set[str]:
        """Return the stored names of the head's parameters."""
        head = set(self.head.parameters())
        return {name for name, parameter in self.network.named_parameters(remove_duplicate=False) if parameter in head}

    def norm_layers(self) -> dict[str, Any]:
        """Return the layers that keep running statistics, by name."""
        return {name: m for name, m in self.network.named_modules() if getattr(m, "running_var", None) is not None}

    def statistics(self) -> dict[str, Tensor]:
        """Return the running statistics that training changes, by name."""
        buffers: dict[str, Tensor] = {}
        if not self.keeps_statistics:
            for name, norm in self.norm_layers().items():
                buffers.update(norm.named_buffers(name, recurse=False))
        return buffers

    def averaged_statistics(self) -> dict[str, Tensor]:
        """Return the statistics that a moving average of the weights takes in, so that the two suit each other."""
        return {name: buffer for name, buffer in self.statistics().items() if buffer.is_floating_point()}

    def train(self, mode: bool = True) -> Self:
        """Set the mode, but leave the normalisation layers in evaluation if they keep their statistics."""
        super().train(mode)
        if self.keeps_statistics:
            for module in self.norm_layers().values():
                module.training = False
        return self

    def block_matrices(self) -> set[Tensor]:
        """Return the matrices and kernels in the blocks, which are what Muon trains."""
        return {p for block in self.blocks for name, p in block.named_parameters() if is_matrix(name, p.shape)}

    def layer_depths(self) -> dict[str, int]:
        """Return each parameter's depth, for layer-wise decay of the learning rate.

        It is 0 before the blocks, i + 1 in block i and up to the next, and one more after the last block.
        """
        known: dict[Tensor, int] = {}
        for depth, part in enumerate([*self.blocks, self.head], 1):
            for parameter in part.parameters():
                known.setdefault(parameter, depth)
        depths, blocks_passed, blocks = {}, 0, len(self.blocks)
        for name, parameter in self.network.named_parameters():  # in the order of their definition
            if parameter in known:
                depths[name] = known[parameter]
            elif blocks and blocks_passed == blocks:
                depths[name] = blocks + 1
            else:
                depths[name] = blocks_passed
            if depths[name] <= blocks:
                blocks_passed = max(blocks_passed, depths[name])
        return depths


def branch_scales(
    noise: Tensor | None, rate: float, blocks: int, branches: int, uniform: bool = False
) -> Sequence[Tensor | None]:
    """Return stochastic depth's scales: for each block, [n, branches].

    A scale is 0 where an image skips a branch, and otherwise 1 / (its chance to stay). The rates reach the blocks
    inside tensors, so one compiled graph serves all blocks.
    """
    if noise is None:
        return [None] * blocks
    rates = torch.linspace(rate if uniform else 0, rate, blocks, device=noise.device)[:, None]
    scales: Tensor = (noise.unflatten(1, (blocks, branches)) >= rates) / (1 - rates)
    return scales.unbind(1)


def add_branch(trunk: Tensor, branch: Tensor, scales: Tensor | None, number: int) -> Tensor:
    """Return trunk + branch, with the branch scaled by its column of `branch_scales`."""
    if scales is None:
        return trunk + branch
    scale = scales[:, number].to(trunk.dtype)
    return torch.addcmul(trunk, branch, scale.reshape(-1, *[1] * (branch.ndim - 1)))
