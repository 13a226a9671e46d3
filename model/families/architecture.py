"""What a network is, as plain settings: enough to build it again. And what a family of them gives to planning."""

import dataclasses
import json
import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from vitrail.cluster.errors import UserError
from vitrail.model.families.footprint import FLOAT, KERNEL, STREAM, Part, Precision

Shapes = dict[str, tuple[int, ...]]
TRAINING = ("head_bias", "dropout", "stochastic_depth")


@dataclass(frozen=True)
class Architecture:
    """A stored architecture may lack any key that has a default here, so the defaults must never change."""

    name: str
    family: str  # a key of FAMILIES
    classes: int = 1000  # 0: no head
    resolution: int = 224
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

    @property
    def grid(self) -> int:
        """Patches along one side of the image."""
        return self.resolution // self.patch_size

    @property
    def has_class_token(self) -> bool:
        return self.pool != "mean"

    @property
    def tokens(self) -> int:
        return self.grid**2 + self.has_class_token

    @property
    def kept_patches(self) -> int:
        """Those that training computes."""
        return int(self.grid**2 * (1 - self.patch_dropout))

    @property
    def stem_stride(self) -> int:
        """Pixels to one cell of the ResNet's last feature map."""
        return 4 * 2 ** max(len(self.stages) - 1, 0) if self.stem_width else 1

    @property
    def stem_channels(self) -> int:
        """Channels of the ResNet's last feature map."""
        return self.stem_width * 2 ** (len(self.stages) + 1) if self.stages else self.stem_width or 3

    @property
    def norm_groups(self) -> int:
        """GroupNorm has 32 groups, as in the paper, except in a miniature that is too narrow for them."""
        return 32 if self.stem_width % 32 == 0 else math.gcd(32, self.stem_width // 2)

    @property
    def features(self) -> int:
        """The width of the head's input."""
        return self.width or self.stem_channels

    def units(self) -> list[tuple[int, int, int]]:
        """Each residual unit's channels in, bottleneck channels and stride. It puts out 4 x the bottleneck."""
        found, channels = [], self.stem_width
        for stage, count in enumerate(self.stages):
            for unit in range(count):
                found.append((channels, self.stem_width << stage, 2 if stage and not unit else 1))
                channels = 4 * self.stem_width << stage
        return found

    def head_shapes(self) -> Shapes:
        pre_logits = layer("pre_logits", self.features, self.features) if self.pre_logits else {}
        return pre_logits | (layer("head", self.classes, self.features) if self.classes else {})

    def to_dict(self) -> dict[str, Any]:
        """As JSON, without the settings that have their default."""
        defaults = dataclasses.asdict(Architecture("", "")) | {"classes": None, "resolution": None}
        kept = {key: value for key, value in dataclasses.asdict(self).items() if value != defaults[key]}
        return dict(json.loads(json.dumps(kept)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Architecture":
        if unknown := stored.keys() - {known.name for known in dataclasses.fields(cls)}:
            raise UserError(f"This Vitrail does not know the model setting {', '.join(sorted(unknown))}. Upgrade.")
        return cls(**{**stored, "stages": tuple(stored.get("stages", ()))})

    def require(self, condition: object, problem: str) -> None:
        if not condition:
            raise UserError(f"{self.name}: {problem}.")

    def require_counts(self, *keys: str) -> None:
        for key, value in ((key, getattr(self, key)) for key in keys):
            self.require(type(value) is int and value > 0, f"`{key}` must be a positive whole number, not {value!r}")

    def require_choice(self, key: str, *choices: str) -> None:
        self.require(vars(self)[key] in choices, f"`{key}` must be {' or '.join(choices)}, not {vars(self)[key]!r}")


@dataclass(frozen=True)
class Cost:
    """All but the counts of parameters are for one image."""

    parameters: int
    macs: int  # multiply-adds of the full network's forward pass, as papers count them
    macs_done: int  # those that we do: the last block computes only the class token
    parts: tuple[Part, ...] = ()  # its memory, in the order of the forward pass
    block_matrices: int = 0  # the parameters that are in the blocks' matrices
    features: int = 0  # their width

    def __add__(self, later: "Cost") -> "Cost":
        return Cost(*map(operator.add, vars(self).values(), vars(later).values()))

    @property
    def blocks(self) -> int:
        """With a stem's units."""
        return sum(part.given is not None for part in self.parts)

    @property
    def stored(self) -> int:
        """Values that the backward pass needs."""
        return self.kept_bytes("fp32") // 4

    def kept_bytes(self, precision: Precision, checkpointing: bool = False) -> int:
        """At the end of the forward pass."""
        return sum(part.held(precision, checkpointing) for part in self.parts)


@dataclass(frozen=True)
class Use:
    """What a stage does with a network."""

    trains: bool
    is_trained: bool  # already
    micro_batches: bool
    sharded: bool


@dataclass(frozen=True)
class Family:
    title: str  # in reports
    backbone: str  # the import path of its Backbone class, which needs torch
    settings: tuple[str, ...]  # the fields of Architecture that a job may set
    check: Callable[[Architecture], None]
    cost: Callable[[Architecture], Cost]
    training_cost: Callable[[Architecture], Cost] | None = None  # where training computes less of an image
    shapes: Callable[[Architecture], Shapes] = lambda _: {}
    named: Callable[[str], Architecture | None] = lambda _: None  # from a name in lower case, if it is the family's
    check_use: Callable[[Architecture, Use], None] = lambda *_: None  # that it can be done, and exactly
    has_batch_norm: Callable[[Architecture], bool] = lambda _: False  # whose statistics new weights would learn
    check_resolution: Callable[[Architecture, Architecture], None] = lambda *_: None  # that the first fits the second
    preprocessing: Callable[[Architecture], Mapping[str, Any]] = lambda _: {}  # that a new network states, as timm does
    library: str | None = None  # whose own model it is, so that only that library can take it back
    is_vit: bool = False  # it pretrains with a pre-logits layer, and reports draw what it has learnt


def tally(a: Architecture, shapes: Shapes, macs: int, parts: list[Part], normed: int, saved: int = 0) -> Cost:
    """A body's cost and its head's. The last norm takes `normed` values, and the parameters that no part has."""
    macs += a.features * (a.classes + a.features * a.pre_logits)
    rest = size(shapes) - sum(part.parameters for part in parts)
    loss, norm = 3 * (a.classes + a.features) * FLOAT, normed * STREAM  # logits, their softmax, and the targets' shares
    kept = loss + (1 + (not a.width)) * norm  # a ResNet's last ReLU keeps its output
    head = Part(kept, loss + 2 * norm, loss + 3 * norm, None, rest * KERNEL, rest)
    return Cost(size(shapes), macs, macs - saved, (*parts, head), block_matrices(shapes), a.features)


def size(shapes: Shapes) -> int:
    return sum(map(math.prod, shapes.values()))


def block_matrices(shapes: Shapes) -> int:
    return sum(math.prod(s) for name, s in shapes.items() if name.startswith("blocks.") and is_matrix(name, s))


def is_matrix(name: str, shape: tuple[int, ...]) -> bool:
    """Whether a parameter maps several channels to several: not a depthwise kernel, a table of biases or a scale."""
    return name.endswith("weight") and len(shape) > 1 and min(shape[:2]) > 1


def layer(name: str, *shape: int) -> Shapes:
    """A weight of this shape, and its bias."""
    return {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
