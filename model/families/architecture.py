"""What a network is, as plain settings: enough to build it again, with the numerics of its training."""

import dataclasses
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from vitrail.cluster.errors import UserError, nearest

# size: depth, width, MLP, heads
VIT_SIZES = {
    "Ti": (12, 192, 768, 3),
    "S": (12, 384, 1536, 6),
    "B": (12, 768, 3072, 12),
    "L": (24, 1024, 4096, 16),
    "H": (32, 1280, 5120, 16),
}
RESNET_STAGES: dict[int, tuple[int, ...]] = {
    26: (2, 2, 2, 2),
    50: (3, 4, 6, 3),
    101: (3, 4, 23, 3),
    152: (3, 8, 36, 3),
    200: (3, 24, 36, 3),
}
PAPER_MODELS = (
    *("ViT-Ti/16", "ViT-S/16", "ViT-B/32", "ViT-B/16", "ViT-L/32", "ViT-L/16", "ViT-H/14"),
    *("R50x1", "R50x2", "R101x1", "R152x1", "R152x2", "R200x3", "R152x4"),
    *("R50+ViT-B/32", "R50+ViT-B/16", "R50+ViT-L/32", "R50+ViT-L/16"),
)
MAX_BLOCKS = 1000

_TRAINING = ("head_bias", "dropout", "stochastic_depth")
_TRANSFORMER = ("width", "depth", "heads", "mlp", "pool", "positions", "pre_logits")
_OVERRIDES = {
    "vit": (*_TRANSFORMER, *_TRAINING),
    "resnet": ("stages", "stem_width", "pre_logits", *_TRAINING),
    "hybrid": (*_TRANSFORMER, "stages", "stem_width", *_TRAINING),
    "custom": ("factory", "args", "head_bias"),
}


@dataclass(frozen=True)
class Architecture:
    """A stored architecture may lack any key that has a default here, so the defaults must never change."""

    name: str
    family: str  # vit | resnet | hybrid | custom
    classes: int = 1000
    resolution: int = 224
    pre_logits: bool = False
    head_bias: float = 0.0
    dropout: float = 0.0
    stochastic_depth: float = 0.0  # the last block's rate; it rises from 0 at the first

    patch_size: int = 0  # in pixels, for hybrids too
    width: int = 0
    depth: int = 0
    heads: int = 0
    mlp: int = 0
    pool: str = "token"  # token | mean
    positions: str = "learned"  # learned | sincos
    gelu: str = "exact"  # exact | tanh
    layer_norm_eps: float = 1e-6
    position_resize: str = "bilinear"  # bilinear (corners aligned) | bicubic | antialiased (bicubic)

    stages: tuple[int, ...] = ()  # residual units in each stage
    stem_width: int = 0  # channels of the root convolution
    group_norm_eps: float = 1e-5
    variance_eps: float = 1e-8  # a kernel is divided by sqrt(variance + variance_eps) + deviation_eps
    deviation_eps: float = 0.0

    factory: str | None = None  # package.module:function
    args: Mapping[str, Any] = field(default_factory=dict, hash=False)

    @property
    def grid(self) -> int:
        """Patches along one side of the image."""
        return self.resolution // self.patch_size

    @property
    def tokens(self) -> int:
        return self.grid**2 + (self.pool == "token")

    @property
    def stem_stride(self) -> int:
        """Pixels to one cell of the ResNet's last feature map."""
        return 1 if self.family == "vit" else 4 * 2 ** max(len(self.stages) - 1, 0)

    @property
    def stem_channels(self) -> int:
        """Channels of the ResNet's last feature map."""
        if self.family == "vit":
            return 3
        return self.stem_width * 2 ** (len(self.stages) + 1) if self.stages else self.stem_width

    @property
    def norm_groups(self) -> int:
        """GroupNorm has 32 groups, as in the paper, except in a miniature that is too narrow for them."""
        return 32 if self.stem_width % 32 == 0 else math.gcd(32, self.stem_width // 2)

    @property
    def features(self) -> int:
        """The width of the head's input."""
        return self.stem_channels if self.family == "resnet" else self.width

    def units(self) -> list[tuple[int, int, int]]:
        """Each residual unit's channels in, bottleneck channels and stride. It puts out 4 x the bottleneck."""
        found, channels = [], self.stem_width
        for stage, count in enumerate(self.stages):
            for unit in range(count):
                found.append((channels, self.stem_width << stage, 2 if stage and not unit else 1))
                channels = 4 * self.stem_width << stage
        return found

    def to_dict(self) -> dict[str, Any]:
        """As JSON, without the settings that have their default."""
        defaults = dataclasses.asdict(Architecture("", ""))
        always = ("classes", "resolution")
        kept = {
            key: value for key, value in dataclasses.asdict(self).items() if key in always or value != defaults[key]
        }
        return dict(json.loads(json.dumps(kept)))

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> "Architecture":
        if unknown := stored.keys() - {known.name for known in dataclasses.fields(cls)}:
            raise UserError(f"This Vitrail does not know the model setting {', '.join(sorted(unknown))}. Upgrade.")
        return checked(cls(**{**stored, "stages": tuple(stored.get("stages", ()))}))


def describe(name: str | None, *, classes: int = 1000, resolution: int = 224, **overrides: Any) -> Architecture:
    """The architecture that a name such as `ViT-B/16`, `R50x1` or `R50+ViT-B/16` stands for, with any overrides."""
    overrides = {key: value for key, value in overrides.items() if value is not None}
    if "factory" in overrides:
        named = Architecture(name or overrides["factory"], "custom")
    elif name is None:
        raise UserError("The model needs a name, such as ViT-B/16, or a factory, such as my_package.nets:build.")
    else:
        named = _named(name)
    if "stages" in overrides:
        overrides["stages"] = tuple(overrides["stages"])
    return _with(dataclasses.replace(named, classes=classes, resolution=resolution), overrides)


def retarget(source: Architecture, *, resolution: int, classes: int | None, **overrides: Any) -> Architecture:
    """`source` at another resolution. With `classes`, one linear layer takes the place of its whole head."""
    target = dataclasses.replace(source, resolution=resolution)
    if classes is not None:
        target = dataclasses.replace(target, classes=classes, pre_logits=False, head_bias=0.0)
    return _with(target, {key: value for key, value in overrides.items() if value is not None})


def _with(base: Architecture, overrides: dict[str, Any]) -> Architecture:
    allowed = _OVERRIDES[base.family]
    changes = {key: value for key, value in overrides.items() if key in allowed or value != getattr(base, key, None)}
    for key in changes.keys() - allowed:
        advice = " Pass your own network's settings under `args`." if base.family == "custom" else ""
        raise UserError(f"{base.name} has no setting `{key}`. It has: {', '.join(allowed)}.{advice}")
    return checked(dataclasses.replace(base, **changes))


def _named(name: str) -> Architecture:
    sizes = {size.lower(): size for size in VIT_SIZES}
    depths = "|".join(map(str, RESNET_STAGES))
    text = name.strip().lower()
    if match := re.fullmatch(rf"r({depths})x([1-9]\d?)", text):
        stages = RESNET_STAGES[int(match[1])]
        return Architecture(f"R{match[1]}x{match[2]}", "resnet", stages=stages, stem_width=64 * int(match[2]))
    if match := re.fullmatch(rf"(?:r({depths})\+)?vit-({'|'.join(sizes)})/([1-9]\d{{0,3}})", text):
        size, patch = sizes[match[2]], int(match[3])
        depth, width, mlp, heads = VIT_SIZES[size]
        vit = Architecture(
            f"ViT-{size}/{patch}", "vit", patch_size=patch, width=width, depth=depth, heads=heads, mlp=mlp
        )
        if match[1] is None:
            return vit
        # Each stage after the first halves the map, so finer patches move the later stages' units into an earlier one.
        units, count = RESNET_STAGES[int(match[1])], 1 + sum(patch % stride == 0 for stride in (8, 16, 32))
        stages = (*units[: count - 1], sum(units[count - 1 :]))
        return dataclasses.replace(vit, name=f"R{match[1]}+{vit.name}", family="hybrid", stages=stages, stem_width=64)
    raise UserError(
        f"Unknown model {name!r}. {nearest(text, PAPER_MODELS)} Names are ViT-<size>/<patch>, "
        "R<depth>x<width factor> or R<depth>+ViT-<size>/<patch>, "
        f"with size {', '.join(VIT_SIZES)} and depth {', '.join(map(str, RESNET_STAGES))}."
    )


def checked(a: Architecture) -> Architecture:
    """`a`, if such a network can be built."""

    def require(condition: object, problem: str) -> None:
        if not condition:
            raise UserError(f"{a.name}: {problem}.")

    def require_counts(*keys: str) -> None:
        for key in keys:
            value = getattr(a, key)
            require(type(value) is int and value > 0, f"`{key}` must be a positive whole number, not {value!r}")

    def require_choice(key: str, *choices: str) -> None:
        require(getattr(a, key) in choices, f"`{key}` must be {' or '.join(choices)}, not {getattr(a, key)!r}")

    require_choice("family", *_OVERRIDES)
    require_counts("classes", "resolution")
    for key in ("dropout", "stochastic_depth"):
        require(0 <= getattr(a, key) < 1, f"`{key}` must be at least 0 and below 1, not {getattr(a, key)}")
    if a.family == "custom":
        form = re.fullmatch(r"[A-Za-z_][\w.]*:[A-Za-z_][\w.]*", a.factory or "")
        require(form, f"`factory` must look like my_package.nets:build, not {a.factory!r}")
        require(not a.args.keys() & {"classes", "resolution"}, "the stage sets `classes` and `resolution`, not `args`")
    if a.family in ("resnet", "hybrid"):
        require_counts("stem_width")
        require(a.stem_width % 8 == 0, f"`stem_width` must be a multiple of 8, not {a.stem_width}")
        require(a.stages or a.family == "hybrid", "`stages` must list at least one stage")
        counts = all(type(units) is int and units > 0 for units in a.stages)
        require(counts and len(a.stages) <= 6, f"`stages` must be up to 6 positive unit counts, not {list(a.stages)}")
    if a.family in ("vit", "hybrid"):
        require_counts("patch_size", "width", "depth", "heads", "mlp")
        require_choice("pool", "token", "mean")
        require_choice("positions", "learned", "sincos")
        require_choice("gelu", "exact", "tanh")
        require_choice("position_resize", "bilinear", "bicubic", "antialiased")
        require(a.width % a.heads == 0, f"{a.heads} heads do not divide the width {a.width}. Set `heads`")
        quarters = a.width % 4 == 0 and a.width >= 8
        require(a.positions == "learned" or quarters, "sincos positions need a width of 8, 12, 16 and so on")
        require(
            a.patch_size % a.stem_stride == 0,
            f"a stem with `stages` {list(a.stages)} shrinks the image {a.stem_stride} times, "
            f"so the patch size must be a multiple of {a.stem_stride}, not {a.patch_size}",
        )
        near = " or ".join(str(side * a.patch_size) for side in (a.grid, a.grid + 1) if side)
        require(
            a.resolution % a.patch_size == 0,
            f"the patch size {a.patch_size} does not divide the resolution {a.resolution}. Use resolution {near}",
        )
    blocks = a.depth + sum(a.stages)
    require(blocks <= MAX_BLOCKS, f"`depth` and `stages` make {blocks:,} blocks, and the limit is {MAX_BLOCKS:,}")
    return a
