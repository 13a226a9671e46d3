"""Folders in timm's format that fit our own networks: its plain ViTs and DeiTs, the authors' hybrids and BiT."""

import dataclasses
import importlib.metadata
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from vitrail.errors import UserError
from vitrail.model.families import resnet
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.card import Card, stated_card
from vitrail.model.weights.formats.files import TensorShapes
from vitrail.model.weights.formats.layout import Layout, WeightsHeader, extras, lay_out, named, unit_places
from vitrail.model.weights.formats.transformers import loss_of

_HEADS = {"tiny": 3, "small": 6, "base": 12, "large": 16, "huge": 16, "giant": 16, "gigantic": 16}
_VIT = re.compile(rf"(?:vit|deit)_({'|'.join(_HEADS)})_(?:patch\d+|r\d*_s\d+(?:_p8)?)_\d+")
_BIT = re.compile(r"resnetv2_\d+x\d_bit")
# timm fixes a ResNet's depth by the model's name. The rest can be set.
_HYBRIDS = {
    (): "vit_tiny_r_s16_p8_224",
    (2, 2, 2, 2): "vit_small_r26_s32_224",
    (3, 4, 9): "vit_base_r50_s16_224",
    (3, 4, 6, 3): "vit_large_r50_s32_224",
}
_BITS = {resnet.STAGES[depth]: (depth, factor) for depth, factor in ((50, 1), (101, 1), (152, 2))}
_IMAGENETS = {1000: "", 11221: "21k_miil", 11821: "12k", 21841: "22k", 21842: "22k_ms", 21843: "21k_goog"}
# Arguments that show in the tensors' names and shapes, that matter only in training, or that are read below.
_KNOWN_ARGUMENTS = re.compile(
    r"num_classes|in_chans|img_size|patch_size|embed_dim|depth|mlp_ratio|class_token|fc_norm|channels|stem_chs"
    r"|.*drop.*rate|weight_init|dynamic_img_size|num_heads|global_pool|act_layer"
)


def read(stored: TensorShapes, config: Mapping[str, Any]) -> WeightsHeader:
    """Return the header of timm's weights as one of our networks, or raise UserError if they fit none."""
    name, arguments = config["architecture"], config.get("model_args") or {}
    settings = config.get("pretrained_cfg", config)
    for key in arguments:
        if not _KNOWN_ARGUMENTS.fullmatch(key):
            raise UserError(
                f"{stored.file} was made with timm's {key} = {arguments[key]!r}, which Vitrail's networks lack."
            )
    has_head = bool(config.get("num_classes")) or any(key.startswith("head.") for key in stored)

    if match := _VIT.fullmatch(name):
        a = _vit(stored, arguments, _HEADS[match[1]])
    elif _BIT.fullmatch(name) and arguments.get("global_pool", "avg") == "avg" and "act_layer" not in arguments:
        stem_width, resolution = stored["stem.conv.weight"][0], settings.get("input_size", [224])[-1]
        a = Architecture("", "resnet", resolution=resolution, stages=_stages(stored, ""), stem_width=stem_width)
    else:
        raise UserError(f"{stored.file} is timm's {name}, which is not one of Vitrail's networks.")
    head = "head.weight" if a.depth else "head.fc.weight"
    classes = stored[head][0] if has_head else 0
    a = named(dataclasses.replace(a, classes=classes), config.get("vitrail", {}))

    return WeightsHeader(card_of(a, config), _layout(a)).check(stored)


def card_of(a: Architecture, config: Mapping[str, Any]) -> Card:
    """Return the card with the preprocessing, class names and loss of timm's config.json."""
    settings = config.get("pretrained_cfg", config)
    labels = config.get("label_names") or settings.get("label_names") or settings.get("labels") or ()
    descriptions = config.get("label_descriptions") or settings.get("label_descriptions") or {}
    if isinstance(labels, dict):  # timm allows gaps, but a number past the head means that they are another head's
        numbers = [str(i) for i in range(a.classes)]
        labels = [labels.get(number, number) for number in numbers] if labels.keys() <= set(numbers) else numbers
    if not labels and a.classes in _IMAGENETS and re.search(r"in\d+k", settings.get("tag") or ""):
        labels, descriptions = _imagenet(a.classes)
    names = tuple(str(descriptions.get(label, label)) for label in labels) if 0 < len(labels) == a.classes else None
    loss = config.get("vitrail", {}).get("loss") or loss_of(config, a.classes)  # transformers may have saved it
    return dataclasses.replace(stated_card(a, settings), class_names=names, loss=loss)


def _imagenet(classes: int) -> tuple[list[str], dict[str, str]]:
    """Return ImageNet's synsets and their names, read from timm's package, since importing it would import torch."""
    folder = Path(str(importlib.metadata.distribution("timm").locate_file("timm/data/_info")))
    lemmas = (folder / "imagenet_synset_to_lemma.txt").read_text("utf-8").splitlines()
    synsets = (folder / f"imagenet{_IMAGENETS[classes]}_synsets.txt").read_text("utf-8").split()
    return synsets, dict(line.split("\t", 1) for line in lemmas)


def preprocessing_of(card: Card) -> dict[str, Any]:
    """Return a card's preprocessing as the keys of timm's `pretrained_cfg`."""
    mean, std = card.per_channel(card.mean), card.per_channel(card.std)
    cropping = {"interpolation": card.interpolation, "crop_mode": card.resize, "crop_pct": card.share}
    return {"input_size": [len(mean), *card.architecture.size], **cropping, "mean": mean, "std": std}


def _stages(stored: TensorShapes, prefix: str) -> tuple[int, ...]:
    stages = range(stored.layers(rf"{prefix}stages\.(\d)\."))
    return tuple(stored.layers(rf"{prefix}stages\.{stage}\.blocks\.(\d{{1,3}})\.") for stage in stages)


def _vit(stored: TensorShapes, arguments: Mapping[str, Any], heads: int) -> Architecture:
    def choice(key: str, ours: dict[str, str]) -> str:
        value = arguments.get(key, next(iter(ours)))
        if value not in ours:
            raise UserError(f"{stored.file} was made with timm's {key} = {value!r}, not {' or '.join(ours)}.")
        return ours[value]

    width, _, side, _ = stored["patch_embed.proj.weight"]
    a = Architecture(
        "",
        "vit",
        width=width,
        depth=stored.layers(r"blocks\.(\d{1,3})\."),
        heads=arguments.get("num_heads", heads),
        mlp=stored["blocks.0.mlp.fc1.weight"][0],
        pool=choice("global_pool", {"token": "token", "avg": "mean"}),
        gelu=choice("act_layer", {"gelu": "exact", "gelu_tanh": "tanh"}),
        position_resize="antialiased",
    )
    if any(key.startswith("patch_embed.backbone.") for key in stored):
        stages = _stages(stored, r"patch_embed\.backbone\.")
        root = "patch_embed.backbone.stem." if stages else "patch_embed.backbone."
        stem_width = stored[f"{root}conv.weight"][0]
        a = dataclasses.replace(a, family="hybrid", stages=stages, stem_width=stem_width)
    class_tokens = 1 if a.pool == "token" else 0
    patch_size, grid = side * a.stem_stride, math.isqrt(stored["pos_embed"][1] - class_tokens)
    size = arguments.get("img_size", 0)
    if not isinstance(size, int) and size[0] != size[1]:
        raise UserError(
            f"{stored.file} was made with timm's img_size = {size}, which only timm's own model is read for."
        )
    return dataclasses.replace(a, patch_size=patch_size, resolution=grid * patch_size)


def _layout(a: Architecture) -> Layout:
    if not a.depth:
        rules, units, backbone = [("root", "stem.conv"), ("head", "head.fc")], r"blocks\.", ""
    else:
        units, backbone = r"stem\.units\.", "patch_embed.backbone."
        root = f"{backbone}stem." if a.stages else backbone
        rules = [
            ("class_token", "cls_token"),
            ("positions", "pos_embed"),
            ("embedding", "patch_embed.proj"),
            (r"(blocks\.\d+)\.attention\.qkv", r"\1.attn.qkv"),
            (r"(blocks\.\d+)\.attention\.out", r"\1.attn.proj"),
            (r"(blocks\.\d+)\.mlp\.hidden", r"\1.mlp.fc1"),
            (r"(blocks\.\d+)\.mlp\.out", r"\1.mlp.fc2"),
            (r"stem\.root", f"{root}conv"),
            (r"stem\.norm", f"{root}norm"),
        ]
    layers = {"shortcut_norm": "downsample.norm", "shortcut": "downsample.conv", "": ""}
    for number, stage, unit in unit_places(a):
        ours, theirs = rf"{units}{number}\.", f"{backbone}stages.{stage}.blocks.{unit}."
        rules += [(ours + old, theirs + new) for old, new in layers.items()]
    return lay_out(a, rules)


def write(card: Card) -> tuple[Layout, dict[str, dict[str, Any]]]:
    """Return where each tensor goes in timm's format, and the JSON file to put beside them."""
    a = card.architecture
    name, arguments = _vit_arguments(a) if a.depth else _bit_arguments(a)
    classes, layout = a.classes, _layout(a)
    config = {
        "architecture": name,
        "num_classes": classes,
        "num_features": a.features,
        "model_args": {"num_classes": classes, **arguments},
        "pretrained_cfg": {
            "num_classes": classes,
            **preprocessing_of(card),
            "fixed_input_size": bool(a.depth),
            "first_conv": next(key for key, *_ in layout.values() if key.endswith(".weight")).rpartition(".")[0],
            "classifier": "head" if a.depth else "head.fc",
        },
        "vitrail": {**extras(a), "loss": card.loss},
    }
    if classes and card.class_names:
        config["label_names"] = card.class_names
    return layout, {"config.json": config}


def _bit_arguments(a: Architecture) -> tuple[str, dict[str, Any]]:
    if a.stages not in _BITS or a.stem_width % 32:
        raise UserError(
            f"The timm format cannot hold this {a.name}: timm's BiTs have the depths 50, 101 and 152, and a "
            "`stem_width` that is a multiple of 32. Use --format transformers."
        )
    depth, factor = _BITS[a.stages]
    base = a.stem_width // factor
    return f"resnetv2_{depth}x{factor}_bit", {"stem_chs": base, "channels": [4 * base << stage for stage in range(4)]}


def _vit_arguments(a: Architecture) -> tuple[str, dict[str, Any]]:
    if a.stem_width and (a.stages not in _HYBRIDS or a.stem_width != 64):
        stages = ", ".join(str(list(stages)) for stages in _HYBRIDS)
        raise UserError(
            f"The timm format cannot hold this {a.name}: timm's hybrids have `stem_width` 64 and the `stages` "
            f"{stages}. transformers has no hybrids. Load it with vitrail.model.load."
        )
    mlp = a.mlp + 0.5 if a.mlp % a.width else a.mlp  # timm rounds width x ratio down
    arguments: dict[str, Any] = {
        "img_size": a.to_dict()["resolution"],
        "patch_size": a.patch_size // a.stem_stride,
        "embed_dim": a.width,
        "depth": a.depth,
        "num_heads": a.heads,
        "mlp_ratio": mlp / a.width,
    }
    if a.pool != "token":
        arguments |= {"global_pool": "avg", "class_token": a.has_class_token, "fc_norm": False}
    if a.gelu == "tanh":
        arguments["act_layer"] = "gelu_tanh"
    name = _HYBRIDS[a.stages] if a.stem_width else "vit_base_patch16_224"
    return name, arguments
