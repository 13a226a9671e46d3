"""ViTs and hybrids in numbers: their names, limits and tensors."""

import dataclasses
import re

from vitrail.model.families import resnet
from vitrail.model.families.architecture import TRAINING, Architecture, Family, Shapes, layer

SIZES = {  # depth, width, MLP, heads
    "Ti": (12, 192, 768, 3),
    "S": (12, 384, 1536, 6),
    "B": (12, 768, 3072, 12),
    "L": (24, 1024, 4096, 16),
    "H": (32, 1280, 5120, 16),
}
_LARGE = ("ViT-B/32", "ViT-B/16", "ViT-L/32", "ViT-L/16")
PAPERS = ("ViT-Ti/16", "ViT-S/16", *_LARGE, "ViT-H/14", *(f"R50+{name}" for name in _LARGE))


def named(text: str) -> Architecture | None:
    """Return the ViT or hybrid that a lower-case name such as `vit-b/16` or `r50+vit-b/16` stands for, or None."""
    match = re.fullmatch(rf"(?:r({resnet.DEPTHS})\+)?vit-({'|'.join(SIZES).lower()})/([1-9]\d{{0,3}})", text)
    if not match:
        return None
    size, patch = match[2].title(), int(match[3])
    depth, width, mlp, heads = SIZES[size]
    vit = Architecture(f"ViT-{size}/{patch}", "vit", patch_size=patch, width=width, depth=depth, heads=heads, mlp=mlp)
    if match[1] is None:
        return vit
    # Each stage after the first halves the map, so finer patches move the later stages' units into an earlier one.
    units = resnet.STAGES[int(match[1])]
    stage_count = 1 + len([stride for stride in (8, 16, 32) if patch % stride == 0])
    stages = (*units[: stage_count - 1], sum(units[stage_count - 1 :]))
    return dataclasses.replace(vit, name=f"R{match[1]}+{vit.name}", family="hybrid", stages=stages, stem_width=64)


def check(a: Architecture) -> None:
    """Raise UserError unless these settings make a ViT or a hybrid."""
    if a.family == "hybrid":
        resnet.check(a)
    a.require_counts("patch_size", "width", "depth", "heads", "mlp")
    if a.pool != "patches":  # which follows from a stage's `pool: mean`
        a.require_choice("pool", "token", "mean")
    a.require_choice("positions", "learned", "sincos")
    a.require_choice("gelu", "exact", "tanh")
    a.require_choice("position_resize", "bilinear", "bicubic", "antialiased")
    a.require(a.width % a.heads == 0, f"{a.heads} heads do not divide the width {a.width}. Set `heads`")
    a.require(a.layer_scale >= 0, f"`layer_scale` must be positive, not {a.layer_scale}")
    has_row = a.has_class_token and a.positions == "learned"
    a.require(a.class_position or has_row, "`class_position` is for a class token with learned positions. Leave it out")
    splits_in_four = a.width % 4 == 0 and a.width >= 8
    a.require(a.positions == "learned" or splits_in_four, "sincos positions need a width of 8, 12, 16 and so on")
    a.require(
        a.patch_size % a.stem_stride == 0,
        f"a stem with `stages` {list(a.stages)} shrinks the image {a.stem_stride} times, "
        f"so the patch size must be a multiple of {a.stem_stride}, not {a.patch_size}",
    )
    for side, count in zip(a.size, a.grid, strict=True):
        nearest = " or ".join(str(patches * a.patch_size) for patches in (count, count + 1) if patches)
        a.require(
            side % a.patch_size == 0,
            f"the patch size {a.patch_size} does not divide the resolution {side}. Use resolution {nearest}",
        )
    a.require(a.kept_patches, f"`patch_dropout` {a.patch_dropout} leaves none of its {a.patches} patches")


def shapes(a: Architecture) -> Shapes:
    """Return the shape of each of a ViT's or a hybrid's tensors, by name."""
    tensors: Shapes = {"class_token": (1, 1, a.width)} if a.has_class_token else {}
    if a.positions == "learned":
        tensors["positions"] = (1, a.tokens if a.class_position else a.patches, a.width)
    if a.family == "hybrid":
        tensors |= {"stem.root.weight": (a.stem_width, 3, 7, 7), **layer("stem.norm", a.stem_width)}
    for i, (inputs, middle, _) in enumerate(a.units()):
        tensors |= resnet.unit_shapes(f"stem.units.{i}", inputs, middle, (middle, middle, 4 * middle))
        if inputs != 4 * middle:
            tensors |= layer(f"stem.units.{i}.shortcut_norm", 4 * middle)
    side, width = a.patch_size // a.stem_stride, a.width
    tensors |= layer("embedding", width, a.stem_channels, side, side)
    return tensors | block_shapes(a) | layer("norm", width) | a.head_shapes()


def block_shapes(a: Architecture) -> Shapes:
    """Return the shapes of the tensors in all transformer blocks, by name."""
    tensors: Shapes = {}
    for i in range(a.depth):
        block = f"blocks.{i}"
        if a.layer_scale:
            tensors |= {f"{block}.scale1": (a.width,), f"{block}.scale2": (a.width,)}
        tensors |= layer(f"{block}.norm1", a.width) | layer(f"{block}.attention.qkv", 3 * a.width, a.width)
        tensors |= layer(f"{block}.attention.out", a.width, a.width) | layer(f"{block}.norm2", a.width)
        tensors |= layer(f"{block}.mlp.hidden", a.mlp, a.width) | layer(f"{block}.mlp.out", a.width, a.mlp)
    return tensors


TRAINING_ONLY = ("uniform_stochastic_depth", "patch_dropout")  # no other family has them
_SIZES = ("width", "depth", "heads", "mlp")
_SETTINGS = (*_SIZES, "pool", "positions", "class_position", "layer_scale", "pre_logits", *TRAINING, *TRAINING_ONLY)
VIT = Family(
    "ViT",
    f"{__name__}.network:VisionTransformer",
    _SETTINGS,
    check,
    shapes,
    named=named,
    is_vit=True,
)
HYBRID = dataclasses.replace(VIT, title="Hybrid", settings=(*_SETTINGS, "stages", "stem_width"))
