"""The authors' own `.npz` files: ViTs and hybrids from vision_transformer and big_vision, and BiT."""

import dataclasses
import math
import re

from vitrail.errors import UserError
from vitrail.model.families import tensor_shapes
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats.files import TensorShapes
from vitrail.model.weights.formats.layout import Layout, WeightsHeader, lay_out, named, unit_places

_BIT_ROOT = "resnet/root_block/standardized_conv2d/kernel"
_RESOLUTION = 224  # of their pretraining, for the files that do not tell


def read(stored: TensorShapes) -> WeightsHeader:
    """Return the header of an `.npz` file, with the architecture that its tensors' names and shapes show."""
    prefix = next((start for start in ("opt/target/", "params/") if any(key.startswith(start) for key in stored)), "")
    # A training checkpoint also has the optimiser's state.
    stored = TensorShapes(stored.file, {key: stored[key] for key in stored if not re.match("opt/(?!target/)", key)})
    inner = TensorShapes(
        stored.file, {key.removeprefix(prefix): stored[key] for key in stored if key.startswith(prefix)}
    )
    if not any(key.startswith(("resnet/", "Transformer/")) for key in inner):
        raise UserError(f"{stored.file} is not a ViT, hybrid or BiT: no name starts with Transformer/ or resnet/.")
    a, layout = _bit(inner) if any(key.startswith("resnet/") for key in inner) else _vit(inner)
    prefixed = {name: tuple(prefix + key for key in keys) for name, keys in layout.items()}
    return WeightsHeader(Card(a), prefixed, inputs_first=True).check(stored)


def _stages(stored: TensorShapes, prefix: str) -> tuple[int, ...]:
    stages = range(1, stored.layers(rf"{prefix}block(\d)/", first=1) + 1)
    return tuple(stored.layers(rf"{prefix}block{stage}/unit(\d{{1,3}})/", first=1) for stage in stages)


def _leaves(a: Architecture, layout: Layout, scale: str, shift: str) -> Layout:
    """Return `layout` with the file's words for a weight and a bias. `scale` and `shift` are those of a norm."""
    shapes = tensor_shapes(a)

    def leaf(name: str, key: str) -> str:
        layer, dot, kind = name.rpartition(".")
        if not dot:
            return key
        is_norm = len(shapes[f"{layer}.weight"]) == 1
        weight, bias = (scale, shift) if is_norm else ("kernel", "bias")
        return f"{key.removesuffix(dot + kind)}/{bias if kind == 'bias' else weight}"

    return {name: tuple(leaf(name, key) for key in keys) for name, keys in layout.items()}


def _bit(stored: TensorShapes) -> tuple[Architecture, Layout]:
    classes = stored["resnet/head/conv2d/kernel"][-1] if any(key.startswith("resnet/head/") for key in stored) else 0
    stages, width = _stages(stored, "resnet/"), stored[_BIT_ROOT][-1]
    a = named(Architecture("", "resnet", classes, _RESOLUTION, stages=stages, stem_width=width, variance_eps=1e-10), {})
    rules = [("root", _BIT_ROOT.removesuffix("/kernel")), ("norm", "resnet/group_norm"), ("head", "resnet/head/conv2d")]
    for number, stage, unit in unit_places(a):
        ours, theirs = rf"blocks\.{number}\.", f"resnet/block{stage + 1}/unit{unit + 1:02d}/"
        rules.append((f"{ours}shortcut", f"{theirs}a/proj/standardized_conv2d"))
        for layer, letter in enumerate("abc", 1):
            rules.append((f"{ours}conv{layer}", f"{theirs}{letter}/standardized_conv2d"))
            rules.append((f"{ours}norm{layer}", f"{theirs}{letter}/group_norm"))
    return a, _leaves(a, lay_out(a, rules), "gamma", "beta")


def _vit(stored: TensorShapes) -> tuple[Architecture, Layout]:
    # Older files number a block's layers in one sequence, and newer ones by type.
    older = any("/MlpBlock_3/" in key for key in stored)
    attention = f"MultiHeadDotProductAttention_{1 if older else 0}"
    norm2, mlp = ("LayerNorm_2", "MlpBlock_3") if older else ("LayerNorm_1", "MlpBlock_0")
    positions = "pos_embedding" if "pos_embedding" in stored else "Transformer/posembed_input/pos_embedding"
    fixed = not older and positions not in stored and "cls" not in stored  # big_vision's mean pooling with sincos
    tokens = 0 if fixed else stored[positions][-2]
    grid = math.isqrt(tokens)
    side, _, _, width = stored["embedding/kernel"]
    has_head = any(key.startswith("head/") for key in stored)

    a = Architecture(
        "",
        "vit",
        classes=stored["head/kernel"][-1] if has_head else 0,
        pre_logits=any(key.startswith("pre_logits/") for key in stored),
        width=width,
        depth=stored.layers(r"Transformer/encoderblock_(\d{1,3})/"),
        heads=stored[f"Transformer/encoderblock_0/{attention}/query/kernel"][1],
        mlp=stored[f"Transformer/encoderblock_0/{mlp}/Dense_0/kernel"][-1],
        pool="mean" if grid**2 == tokens else "token",
        positions="sincos" if fixed else "learned",
        gelu="tanh",
    )
    if any(key.startswith(("conv_root/", "gn_root/")) for key in stored):
        stem_width, stages = stored["conv_root/kernel"][-1], _stages(stored, "")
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
    return a, _leaves(a, lay_out(a, rules), "scale", "bias")
