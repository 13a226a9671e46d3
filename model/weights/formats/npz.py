"""The authors' own `.npz` files: ViTs and hybrids from vision_transformer and big_vision, and BiT."""

import dataclasses
import math
import re

from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.shapes import Shapes, tensor_shapes
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats.layout import Contents, Layout, count_numbered, lay_out, named, shape_of, unit_places

_BIT_ROOT = "resnet/root_block/standardized_conv2d/kernel"
_RESOLUTION = 224  # of their pretraining, for the files that do not tell


def read(file: str, stored: Shapes) -> Contents:
    prefix = next((start for start in ("opt/target/", "params/") if any(key.startswith(start) for key in stored)), "")
    inner = {key.removeprefix(prefix): shape for key, shape in stored.items() if key.startswith(prefix)}
    if any(key.startswith("resnet/") for key in inner):
        a, has_head, layout = _bit(file, inner)
    elif any(key.startswith("Transformer/") for key in inner):
        a, has_head, layout = _vit(file, inner)
    else:
        raise UserError(f"{file} is not a ViT, hybrid or BiT: no tensor's name starts with Transformer/ or resnet/.")
    layout = {name: tuple(prefix + key for key in keys) for name, keys in layout.items()}
    contents = Contents(Card(a), has_head, layout, inputs_first=True)
    # A training checkpoint also has the optimiser's state.
    contents.check(file, {key: shape for key, shape in stored.items() if not re.match("opt/(?!target/)", key)})
    return contents


def _stages(stored: Shapes, prefix: str) -> tuple[int, ...]:
    stages = range(1, count_numbered(stored, rf"{prefix}block(\d)/", first=1) + 1)
    return tuple(count_numbered(stored, rf"{prefix}block{stage}/unit(\d{{1,3}})/", first=1) for stage in stages)


def _leaves(a: Architecture, layout: Layout, scale: str, shift: str) -> Layout:
    """`layout` with their names for a layer's weight and bias."""
    shapes = tensor_shapes(a)

    def leaf(name: str, key: str) -> str:
        layer, dot, kind = name.rpartition(".")
        if not dot:
            return key
        leaves = (scale, shift) if len(shapes[f"{layer}.weight"]) == 1 else ("kernel", "bias")
        return f"{key.removesuffix(dot + kind)}/{leaves[kind == 'bias']}"

    return {name: tuple(leaf(name, key) for key in keys) for name, keys in layout.items()}


def _bit(file: str, stored: Shapes) -> tuple[Architecture, bool, Layout]:
    has_head = any(key.startswith("resnet/head/") for key in stored)
    a = Architecture(
        "",
        "resnet",
        classes=shape_of(file, stored, "resnet/head/conv2d/kernel")[-1] if has_head else 1,
        resolution=_RESOLUTION,
        stages=_stages(stored, "resnet/"),
        stem_width=shape_of(file, stored, _BIT_ROOT)[-1],
        variance_eps=1e-10,
    )
    a = named(a, {})
    rules = [("root", _BIT_ROOT.removesuffix("/kernel")), ("norm", "resnet/group_norm"), ("head", "resnet/head/conv2d")]
    for number, stage, unit in unit_places(a):
        ours, theirs = rf"blocks\.{number}\.", f"resnet/block{stage + 1}/unit{unit + 1:02d}/"
        rules.append((f"{ours}shortcut", f"{theirs}a/proj/standardized_conv2d"))
        for layer, letter in enumerate("abc", 1):
            rules.append((f"{ours}conv{layer}", f"{theirs}{letter}/standardized_conv2d"))
            rules.append((f"{ours}norm{layer}", f"{theirs}{letter}/group_norm"))
    return a, has_head, _leaves(a, lay_out(a, has_head, rules), "gamma", "beta")


def _vit(file: str, stored: Shapes) -> tuple[Architecture, bool, Layout]:
    # Older files number a block's layers in one sequence, and newer ones by type.
    older = any("/MlpBlock_3/" in key for key in stored)
    attention = f"MultiHeadDotProductAttention_{1 if older else 0}"
    norm2, mlp = ("LayerNorm_2", "MlpBlock_3") if older else ("LayerNorm_1", "MlpBlock_0")
    positions = "pos_embedding" if "pos_embedding" in stored else "Transformer/posembed_input/pos_embedding"
    fixed = not older and positions not in stored and "cls" not in stored  # big_vision's mean pooling with sincos
    tokens = 0 if fixed else shape_of(file, stored, positions)[-2]
    grid = math.isqrt(tokens)
    side, _, _, width = shape_of(file, stored, "embedding/kernel")
    has_head = any(key.startswith("head/") for key in stored)

    a = Architecture(
        "",
        "vit",
        classes=shape_of(file, stored, "head/kernel")[-1] if has_head else 1,
        pre_logits=any(key.startswith("pre_logits/") for key in stored),
        width=width,
        depth=count_numbered(stored, r"Transformer/encoderblock_(\d{1,3})/"),
        heads=shape_of(file, stored, f"Transformer/encoderblock_0/{attention}/query/kernel")[1],
        mlp=shape_of(file, stored, f"Transformer/encoderblock_0/{mlp}/Dense_0/kernel")[-1],
        pool="mean" if grid**2 == tokens else "token",
        positions="sincos" if fixed else "learned",
        gelu="tanh",
    )
    if any(key.startswith(("conv_root/", "gn_root/")) for key in stored):
        stem_width, stages = shape_of(file, stored, "conv_root/kernel")[-1], _stages(stored, "")
        a = dataclasses.replace(a, family="hybrid", stem_width=stem_width, stages=stages)
        a = dataclasses.replace(a, group_norm_eps=1e-6, variance_eps=0.0, deviation_eps=1e-5)
    patch_size = side * a.stem_stride
    a = named(dataclasses.replace(a, patch_size=patch_size, resolution=grid * patch_size or _RESOLUTION), {})

    ours, theirs = r"blocks\.(\d+)\.", r"Transformer/encoderblock_\1/"
    rules: list[tuple[str, str | tuple[str, ...]]] = [
        ("class_token", "cls"),
        ("positions", positions),
        (f"{ours}norm1", f"{theirs}LayerNorm_0"),
        (f"{ours}attention.qkv", tuple(f"{theirs}{attention}/{part}" for part in ("query", "key", "value"))),
        (f"{ours}attention.out", f"{theirs}{attention}/out"),
        (f"{ours}norm2", f"{theirs}{norm2}"),
        (f"{ours}mlp.hidden", f"{theirs}{mlp}/Dense_0"),
        (f"{ours}mlp.out", f"{theirs}{mlp}/Dense_1"),
        ("norm", "Transformer/encoder_norm"),
        ("stem.root", "conv_root"),
        ("stem.norm", "gn_root"),
    ]
    layers = {"shortcut_norm": "gn_proj", "shortcut": "conv_proj", "conv": "conv", "norm": "gn"}
    for number, stage, unit in unit_places(a):
        ours, theirs = rf"stem\.units\.{number}\.", f"block{stage + 1}/unit{unit + 1}/"
        rules += [(ours + old, theirs + new) for old, new in layers.items()]
    return a, has_head, _leaves(a, lay_out(a, has_head, rules), "scale", "bias")
