"""The settings that describe a network, and the interface that each family of networks gives to planning."""

import dataclasses
import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vitrail.errors import UserError
from vitrail.pipeline.decoding.crop import Resolution, Size, as_resolution, as_size, in_pixels

Shapes = dict[str, tuple[int, ...]]
TRAINING = ("head_bias", "dropout", "stochastic_depth")


@dataclass(frozen=True)
class Architecture:
    """All the settings that it takes to build a network again.

    A stored architecture may lack any key that has a default here, so the defaults must never change.
    """

    name: str
    family: str  # a key of FAMILIES
    classes: int = 1000  # 0: no head
    resolution: Resolution = 224
    pre_logits: bool = False
    head_bias: float = 0.0
    dropout: float = 0.0
    stochastic_depth: float = 0.0  # the last block's rate; it rises from 0 at the first
    uniform_stochastic_depth: bool = False  # every block has that rate
    patch_dropout: float = 0.0  # the share of patches that training leaves out

    patch_size: int = 0  # in pixels, for hybrids too
    width: int = 0
    depth: int = 0
    heads: int = 0
    mlp: int = 0
    pool: str = "token"  # token | mean | patches: their mean, in a network that has a class token too
    positions: str = "learned"  # learned | sincos
    class_position: bool = True  # whether a learnt table of positions has a row for the class token
    layer_scale: float = 0.0  # the starting value of a learnt scale on each branch's channels; 0: no such scale
    gelu: str = "exact"  # exact | tanh
    layer_norm_eps: float = 1e-6
    position_resize: str = "bilinear"  # bilinear (corners aligned) | bicubic | antialiased (bicubic)

    stages: tuple[int, ...] = ()  # residual units in each stage
    stem_width: int = 0  # channels of the root convolution
    group_norm_eps: float = 1e-5
    variance_eps: float = 1e-8  # a kernel is divided by sqrt(variance + variance_eps) + deviation_eps
    deviation_eps: float = 0.0

    factory: str | None = None  # package.module:function
    args: Mapping[str, Any] = field(default_factory=dict, hash=False)  # of the factory, or of a library's model
    blue_first: bool = False  # the library's model takes BGR, and is given it
    grey: bool = False  # the library's model takes one channel, and is given the luma

    @property
    def size(self) -> Size:
        """The height and the width of its images."""
        return as_size(self.resolution)

    @property
    def pixels(self) -> str:
        """Its resolution in words, such as `224 px`."""
        return in_pixels(self.resolution)

    @property
    def grid(self) -> tuple[int, int]:
        """The rows and columns of its patches."""
        return self.size[0] // self.patch_size, self.size[1] // self.patch_size

    @property
    def patches(self) -> int:
        return math.prod(self.grid)

    @property
    def has_class_token(self) -> bool:
        return self.pool != "mean"

    @property
    def tokens(self) -> int:
        """The length of a ViT's sequence: its patches, and its class token if it has one."""
        return self.patches + 1 if self.has_class_token else self.patches

    @property
    def kept_patches(self) -> int:
        """The number of patches that patch dropout leaves for training."""
        return int(self.patches * (1 - self.patch_dropout))

    @property
    def stem_stride(self) -> int:
        """Pixels to one cell of the ResNet's last feature map."""
        return 4 * 2 ** max(len(self.stages) - 1, 0) if self.stem_width else 1

    @property
    def stem_channels(self) -> int:
        """Channels of the ResNet's last feature map."""
        if self.stages:
            channels: int = self.stem_width << (len(self.stages) + 1)
            return channels
        return self.stem_width or 3  # with no stem, the image's own

    @property
    def norm_groups(self) -> int:
        """GroupNorm has 32 groups, as in the paper, except in a miniature that is too narrow for them."""
        return 32 if self.stem_width % 32 == 0 else math.gcd(32, self.stem_width // 2)

    @property
    def features(self) -> int:
        """The width of the head's input."""
        return self.width or self.stem_channels

    def units(self) -> list[tuple[int, int, int]]:
        """Return each residual unit's input channels, bottleneck channels and stride. Its output is 4 bottlenecks."""
        units, channels = [], self.stem_width
        for stage, count in enumerate(self.stages):
            for unit in range(count):
                bottleneck = self.stem_width * 2**stage
                stride = 2 if stage > 0 and unit == 0 else 1
                units.append((channels, bottleneck, stride))
                channels = 4 * bottleneck
        return units

    def head_shapes(self) -> Shapes:
        """Return the shapes of the pre-logits layer and the head, for those that the network has."""
        pre_logits = layer("pre_logits", self.features, self.features) if self.pre_logits else {}
        return pre_logits | (layer("head", self.classes, self.features) if self.classes else {})

    def to_dict(self) -> dict[str, Any]:
        """Return the settings as JSON values, without those that have their default."""
        defaults = dataclasses.asdict(Architecture("", "")) | {"classes": None, "resolution": None}
        changed = {key: value for key, value in dataclasses.asdict(self).items() if value != defaults[key]}
        return dict(json.loads(json.dumps(changed)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Architecture":
        """Return the architecture that `to_dict` stored. A setting from a newer release is refused."""
        if unknown := stored.keys() - {known.name for known in dataclasses.fields(cls)}:
            raise UserError(f"This Vitrail does not know the model setting {', '.join(sorted(unknown))}. Upgrade.")
        resolution = as_resolution(stored.get("resolution", cls.resolution))
        return cls(**{**stored, "stages": tuple(stored.get("stages", ())), "resolution": resolution})

    def require(self, condition: object, problem: str) -> None:
        """Raise a UserError that names this network and the problem, unless the condition holds."""
        if not condition:
            raise UserError(f"{self.name}: {problem}.")

    def require_counts(self, *keys: str) -> None:
        """Raise UserError unless each of these settings is a positive whole number."""
        for key in keys:
            value = getattr(self, key)
            self.require(type(value) is int and value > 0, f"`{key}` must be a positive whole number, not {value!r}")

    def require_choice(self, key: str, *choices: str) -> None:
        """Raise UserError unless the setting `key` is one of the choices."""
        self.require(vars(self)[key] in choices, f"`{key}` must be {' or '.join(choices)}, not {vars(self)[key]!r}")


@dataclass(frozen=True)
class Sizes:
    """The sizes of a network that planning needs."""

    parameters: int
    features: int  # the width of its pooled features
    patch_size: int | None = None  # in pixels, for a ViT whose patches can be masked


@dataclass(frozen=True)
class Use:
    """How a stage uses a network, for `Family.check_use`."""

    trains: bool
    is_trained: bool  # already
    micro_batches: bool
    sharded: bool


@dataclass(frozen=True)
class Family:
    """A kind of network: its Backbone class, its settings, and the functions that check and size it."""

    title: str  # in reports
    backbone: str  # the import path of its Backbone class, which needs torch
    settings: tuple[str, ...]  # the fields of Architecture that a job may set
    check: Callable[[Architecture], None]
    shapes: Callable[[Architecture], Shapes] = lambda _: {}  # of its tensors, unless only building it can tell
    sizes: Callable[[Architecture], Sizes] | None = None  # None: they follow from `shapes`
    named: Callable[[str], Architecture | None] = lambda _: None  # from a name in lower case, if it is the family's
    check_use: Callable[[Architecture, Use], None] = lambda *_: None  # that it can be done, and exactly
    has_batch_norm: Callable[[Architecture], bool] = lambda _: False  # whose statistics new weights would learn
    check_resolution: Callable[[Architecture, Architecture], None] = lambda *_: None  # that the first fits the second
    takes_size: Callable[[Architecture, int], bool] = lambda *_: True  # whether it has features of images of this side
    preprocessing: Callable[[Architecture], Mapping[str, Any]] = lambda _: {}  # that a new network states, as timm does
    library: str | None = None  # whose own model it is, so that only that library can take it back
    is_vit: bool = False  # it pretrains with a pre-logits layer, and reports draw what it has learnt


def count_values(shapes: Shapes) -> int:
    """Return the number of values in tensors of these shapes."""
    return sum(map(math.prod, shapes.values()))


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Return whether a parameter maps several channels to several: not a depthwise kernel, a table or a scale."""
    return name.endswith("weight") and len(shape) > 1 and min(shape[:2]) > 1


def layer(name: str, *shape: int) -> Shapes:
    """Return the shapes of a layer's weight, which is `shape`, and of its bias."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
