"""The paper's two ResNets: BiT, and the stem of the hybrids. Both use GroupNorm and standardised kernels."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone, Features, PatchMask, add_branch, branch_scales
from vitrail.model.families.dropout import KEYS, dropout, keys_of
from vitrail.model.families.norms import GroupNorm


class BigTransferResNet(Backbone):
    """The ResNet of Big Transfer (BiT): pre-activation bottleneck units, then global average pooling."""

    def __init__(self, a: Architecture) -> None:
        super().__init__(a)
        self._noise_counts = [sum(a.stages) if a.stochastic_depth else 0, KEYS if a.dropout else 0]
        self.noise_draws = sum(self._noise_counts)
        self.root = StandardisedConv(a, 3, a.stem_width, 7, stride=2)
        self.blocks = nn.ModuleList(PreActivationUnit(a, *unit) for unit in a.units())
        self.norm = group_norm(a, a.features)
        self.pre_logits = nn.Linear(a.features, a.features) if a.pre_logits else None
        self.head = nn.Linear(a.features, a.classes) if a.classes else nn.Identity()

    def features(self, images: Tensor, noise: Tensor | None = None) -> Tensor:
        return self._pooled_and_map(images, noise)[0]

    def forward_features(self, images: Tensor, *, patches: bool = True, mask: PatchMask | None = None) -> Features:
        self.architecture.require(mask is None, "it is no ViT, so it has no patches to mask")
        return Features.from_map(*self._pooled_and_map(images, None))

    def _pooled_and_map(self, images: Tensor, noise: Tensor | None) -> tuple[Tensor, Tensor]:
        """Return the pooled features [n, width] and the last feature map [n, width, rows, columns]."""
        a = self.architecture
        drop_path_rand, dropout_rand = self.split_noise(images, noise, self._noise_counts)
        # BiT pads with zeros, which can win the maximum; max_pool2d's own padding cannot.
        x = F.max_pool2d(F.pad(self.root(images), (1, 1, 1, 1)), 3, stride=2)
        every_scale = branch_scales(drop_path_rand, a.stochastic_depth, len(self.blocks), 1)
        for block, scales in zip(self.blocks, every_scale, strict=True):
            x = block(x, scales)
        x = self.norm(x).relu_()
        pooled = x.mean((2, 3))
        keys = None if dropout_rand is None else keys_of(dropout_rand)[:, 0]
        pooled = dropout(pooled, a.dropout, keys)
        if self.pre_logits is not None:
            pooled = torch.tanh(self.pre_logits(pooled))
        return pooled, x


class HybridStem(nn.Module):
    """Images to a feature map [n, stem_channels, H / stem_stride, W / stem_stride]."""

    def __init__(self, a: Architecture) -> None:
        super().__init__()
        self.root = StandardisedConv(a, 3, a.stem_width, 7, stride=2)
        self.norm = group_norm(a, a.stem_width)
        self.units = nn.Sequential(*(PostActivationUnit(a, *unit) for unit in a.units()))

    def forward(self, images: Tensor) -> Tensor:
        x = self.norm(self.root(images)).relu_()
        features: Tensor = self.units(F.max_pool2d(x, 3, stride=2, ceil_mode=True))  # SAME padding, as sides are even
        return features


class Bottleneck(nn.Module):
    """The convolutions of a residual unit: 1 x 1, 3 x 3 and 1 x 1, and a shortcut where the channels change."""

    def __init__(self, a: Architecture, inputs: int, middle: int, stride: int) -> None:
        super().__init__()
        self.conv1 = StandardisedConv(a, inputs, middle, 1)
        self.conv2 = StandardisedConv(a, middle, middle, 3, stride)
        self.conv3 = StandardisedConv(a, middle, 4 * middle, 1)
        self.shortcut = StandardisedConv(a, inputs, 4 * middle, 1, stride) if inputs != 4 * middle else None


class PreActivationUnit(Bottleneck):
    """BiT's unit, with a norm and a ReLU before each convolution.

    It maps [n, inputs, H, W] to [n, 4 x middle, H / stride, W / stride].
    """

    def __init__(self, a: Architecture, inputs: int, middle: int, stride: int) -> None:
        super().__init__(a, inputs, middle, stride)
        self.norm1 = group_norm(a, inputs)
        self.norm2 = group_norm(a, middle)
        self.norm3 = group_norm(a, middle)

    def forward(self, x: Tensor, scales: Tensor | None = None) -> Tensor:
        y = self.norm1(x).relu_()
        if self.shortcut is not None:
            x = self.shortcut(y)
        y = self.norm2(self.conv1(y)).relu_()
        y = self.norm3(self.conv2(y)).relu_()
        return add_branch(x, self.conv3(y), scales, 0)


class PostActivationUnit(Bottleneck):
    """The hybrids' unit, with a norm after each convolution. Its shapes are those of `PreActivationUnit`."""

    def __init__(self, a: Architecture, inputs: int, middle: int, stride: int) -> None:
        super().__init__(a, inputs, middle, stride)
        self.norm1 = group_norm(a, middle)
        self.norm2 = group_norm(a, middle)
        self.norm3 = group_norm(a, 4 * middle)
        if self.shortcut is not None:
            self.shortcut_norm = group_norm(a, 4 * middle)

    def forward(self, x: Tensor) -> Tensor:
        y = self.norm1(self.conv1(x)).relu_()
        y = self.norm2(self.conv2(y)).relu_()
        if self.shortcut is not None:
            x = self.shortcut_norm(self.shortcut(x))
        return torch.relu_(x + self.norm3(self.conv3(y)))


class StandardisedConv(nn.Module):
    """A convolution with no bias, each of whose filters is brought to mean 0 and deviation 1 before use."""

    def __init__(self, a: Architecture, inputs: int, outputs: int, size: int, stride: int = 1) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(outputs, inputs, size, size))
        self.stride, self.padding = stride, size // 2
        self.variance_eps, self.deviation_eps = a.variance_eps, a.deviation_eps
        # The hybrids pad as TensorFlow's SAME does: at stride 2 on an even side, one pixel less before than after.
        self.lopsided = a.family == "hybrid" and stride == 2 and size > 1

    def forward(self, x: Tensor) -> Tensor:
        variance, mean = torch.var_mean(self.weight, (1, 2, 3), correction=0, keepdim=True)
        kernel = (self.weight - mean) / ((variance + self.variance_eps).sqrt() + self.deviation_eps)
        if self.lopsided:
            return F.conv2d(F.pad(x, (self.padding - 1, self.padding) * 2), kernel, stride=self.stride)
        return F.conv2d(x, kernel, stride=self.stride, padding=self.padding)


def group_norm(a: Architecture, channels: int) -> GroupNorm:
    """Return a GroupNorm with the architecture's groups and epsilon."""
    return GroupNorm(a.norm_groups, channels, a.group_norm_eps)
