"""Folders in the format of Hugging Face's transformers that fit our own networks: `vit`, `vit_mae` and `bit`."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from vitrail.errors import UserError
from vitrail.model.families import checked
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.card import INTERPOLATIONS, Card, channels
from vitrail.model.weights.formats.files import TensorShapes
from vitrail.model.weights.formats.layout import Layout, Rules, WeightsHeader, extras, lay_out, named, unit_places

PREPROCESSOR_FILE = "preprocessor_config.json"
_GELUS = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu_fast": "tanh"}
# Settings that change the result, with the one value that our networks have.
_FIXED: dict[str, dict[str, Any]] = {
    "vit": {"num_channels": 3, "qkv_bias": True, "pooler_act": "tanh"},
    "vit_mae": {"num_channels": 3, "qkv_bias": True},  # its encoder is a plain ViT
    "bit": {
        "num_channels": 3,
        "layer_type": "preactivation",
        "hidden_act": "relu",
        "global_padding": None,
        "embedding_dynamic_padding": False,
        "output_stride": 32,
        "width_factor": 1,
    },
}


def read(stored: TensorShapes, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> WeightsHeader:
    """Return the header of transformers' weights as one of our networks, or raise UserError if they fit none."""
    file, kind = stored.file, config["model_type"]
    if kind not in _FIXED:
        raise UserError(f"{file} is a `{kind}` model, which is not one of Vitrail's networks.")
    for key, value in _FIXED[kind].items():
        if config.get(key, value) != value:
            raise UserError(f"{file}: its config.json has {key} = {config[key]!r}, and Vitrail reads only {value!r}.")
    classifies = any(name.endswith("ForImageClassification") for name in config.get("architectures") or ())
    has_head = classifies or any(key.startswith("classifier.") for key in stored)
    head = "classifier.weight" if kind != "bit" else "classifier.1.weight"
    classes = stored[head][0] if has_head else 0

    preprocessor = with_resize(preprocessor, config)
    resolution = _side(preprocessor.get("crop_size" if preprocessor.get("do_center_crop") else "size", 224))

    if kind != "bit":
        pre_logits = not has_head and has_trained_pooler(stored)
        a = dataclasses.replace(_vit(file, config), classes=classes, pre_logits=pre_logits)
    else:
        stages = tuple(config.get("depths", (3, 4, 6, 3)))
        a = Architecture("", "resnet", classes, resolution, stages=stages, stem_width=config.get("embedding_size", 64))
        if (groups := config.get("num_groups", 32)) != a.norm_groups:
            raise UserError(f"{file}: its config.json has num_groups = {groups}, and Vitrail needs {a.norm_groups}.")
    a = named(a, config.get("vitrail", {}))

    prefix = next((start for start in ("vit.", "bit.") if any(key.startswith(start) for key in stored)), "")
    layout = _layout(a, prefix, any(".q_proj." in key for key in stored))
    spare = () if a.pre_logits else (f"{prefix}pooler.",)
    # A ViT runs at its processor's size, with its positions interpolated, if it was tuned at another than its own.
    card = labelled(_preprocessing(checked(dataclasses.replace(a, resolution=resolution)), preprocessor), config)
    settings, decoder = _decoder(stored, config, a) if "decoder.mask_token" in stored else ({}, {})
    card = dataclasses.replace(card, objective=settings)
    return WeightsHeader(card, layout, objective=decoder, stored_as=a).check(stored, spare)


def _decoder(stored: TensorShapes, config: Mapping[str, Any], a: Architecture) -> tuple[dict[str, Any], Layout]:
    """Return the settings of `objective: mae` that a masked autoencoder was trained with, and its decoder's layout."""
    blocks = "decoder.decoder_encoder.layer."  # as transformers 5 saves them
    blocks = blocks if any(key.startswith(blocks) for key in stored) else "decoder.decoder_layers."
    sizes = {
        "width": config.get("decoder_hidden_size", 512),
        "depth": stored.layers(re.escape(blocks) + r"(\d{1,3})\."),
        "heads": config.get("decoder_num_attention_heads", 16),
        "mlp": config.get("decoder_intermediate_size", 2048),
    }
    layout: Layout = {"mask_token": ("decoder.mask_token",), "positions": ("decoder.decoder_pos_embed",)}
    for ours, theirs in {"embedding": "embed", "norm": "norm", "pixels": "pred"}.items():
        layout |= {f"{ours}.{part}": (f"decoder.decoder_{theirs}.{part}",) for part in ("weight", "bias")}
    renamed = f"{blocks}0.attention.q_proj.weight" in stored
    for name, keys in _layout(dataclasses.replace(a, depth=sizes["depth"]), "", renamed).items():
        if name.startswith("blocks."):
            layout[name] = tuple(re.sub(r"^\D+", blocks, key) for key in keys)
    settings = {"mask": config.get("mask_ratio", 0.75), "normalise_targets": config.get("norm_pix_loss", False)}
    return {"name": "mae", **settings, "decoder": sizes}, layout


def has_trained_pooler(stored: TensorShapes) -> bool:
    """Return whether the weights have a pooler that was trained.

    `AutoModel` adds a random pooler to weights that had none, and its bias is still exactly zero.
    """
    keys = [key for key in stored if re.search(r"(^|\.)pooler\.", key)]
    return bool(keys) and not any(key.endswith("pooler.dense.bias") and stored.is_zero(key) for key in keys)


def labelled(card: Card, config: Mapping[str, Any]) -> Card:
    """Return the card with the class names and the loss of config.json."""
    classes, labels = card.architecture.classes, config.get("id2label") or {}
    names = None
    if labels.keys() == {str(i) for i in range(classes)}:  # otherwise they are those of a head that was replaced
        names = tuple(str(labels[str(i)]) for i in range(classes))
    if names == tuple(f"LABEL_{i}" for i in range(classes)):
        names = None
    return dataclasses.replace(card, class_names=names, loss=loss_of(config, classes))


def loss_of(config: Mapping[str, Any], classes: int) -> str:
    """Return how the head's outputs become probabilities, by the rule of transformers' pipeline."""
    if config.get("problem_type") == "regression" and classes:
        return "regression"
    if config.get("problem_type") == "multi_label_classification" or classes == 1:
        return "sigmoid"
    return "softmax"


def with_resize(preprocessor: Mapping[str, Any], config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the processor's settings. One that takes images at the model's size only is made to resize to it."""
    side = config.get("image_size")
    if preprocessor.get("do_resize") is False and not preprocessor.get("do_center_crop") and isinstance(side, int):
        return {**preprocessor, "do_resize": True, "size": {"height": side, "width": side}}
    return dict(preprocessor)


def resized_to(card: Card, side: int, resample: int) -> Card:
    """Return the card with the crop of a processor that resizes the height to `side`, and then keeps the middle."""
    height, share = card.architecture.size[0], None
    if side != int(height / card.share):
        share = min(1.0, math.floor(1e5 * height / side) / 1e5)  # rounded down, it gives `side` back
    return dataclasses.replace(card, crop_share=share, interpolation=INTERPOLATIONS.get(int(resample), "bilinear"))


def _vit(file: str, config: Mapping[str, Any]) -> Architecture:
    if (activation := config.get("hidden_act", "gelu")) not in _GELUS:
        raise UserError(f"{file}: its config.json has hidden_act = {activation!r}, and Vitrail reads only GELUs.")

    def side(key: str, default: int) -> int:
        value = config.get(key, default)
        height, width = (value, value) if isinstance(value, int) else value
        if height != width:
            raise UserError(f"{file}: its config.json has {key} = {value}, so it needs the library's own model.")
        return int(height)

    return Architecture(
        "",
        "vit",
        resolution=side("image_size", 224),
        patch_size=side("patch_size", 16),
        width=config.get("hidden_size", 768),
        depth=config.get("num_hidden_layers", 12),
        heads=config.get("num_attention_heads", 12),
        mlp=config.get("intermediate_size", 3072),
        gelu=_GELUS[activation],
        layer_norm_eps=config.get("layer_norm_eps", 1e-12),
        position_resize="bicubic",
    )


def _preprocessing(a: Architecture, preprocessor: Mapping[str, Any]) -> Card:
    normalised = preprocessor.get("do_normalize", True)
    mean = channels(preprocessor.get("image_mean", 0.5) if normalised else 0)
    std = channels(preprocessor.get("image_std", 0.5) if normalised else 1)
    scale = round(255 * preprocessor.get("rescale_factor", 1 / 255), 6) if preprocessor.get("do_rescale", True) else 255
    card = Card(a, channels([value / scale for value in mean]), channels([value / scale for value in std]))
    resample = preprocessor.get("resample", 2 if a.depth else 3)
    if not preprocessor.get("do_center_crop"):
        return resized_to(card, a.size[0], resample)
    size, crop = (preprocessor.get(key, 224) for key in ("size", "crop_size"))
    card = dataclasses.replace(card, resize="squash" if isinstance(size, dict) and "height" in size else "center")
    return resized_to(card, round(_side(size) * a.size[0] / _side(crop)), resample)


def _side(size: Any) -> int:
    return int(size if isinstance(size, int) else size.get("height") or size["shortest_edge"])


def _layout(a: Architecture, prefix: str, renamed: bool = False) -> Layout:
    """Return transformers' names for our tensors.

    With `renamed` they are those of transformers 5's modules. Its `save_pretrained` writes the older names.
    """
    rules: Rules
    if not a.depth:
        rules = [("head", "classifier.1"), ("root", f"{prefix}embedder.convolution"), ("norm", f"{prefix}norm")]
        for number, stage, unit in unit_places(a):
            ours, theirs = rf"blocks\.{number}\.", f"{prefix}encoder.stages.{stage}.layers.{unit}."
            rules = [*rules, (f"{ours}shortcut", f"{theirs}downsample.conv"), (ours, theirs)]
        return lay_out(a, rules)

    ours, theirs = r"blocks\.(\d+)\.", prefix + (r"layers.\1." if renamed else r"encoder.layer.\1.")
    qkv = ("q_proj", "k_proj", "v_proj") if renamed else ("attention.query", "attention.key", "attention.value")
    rules = [
        ("class_token", f"{prefix}embeddings.cls_token"),
        ("positions", f"{prefix}embeddings.position_embeddings"),
        ("embedding", f"{prefix}embeddings.patch_embeddings.projection"),
        (f"{ours}norm1", f"{theirs}layernorm_before"),
        (f"{ours}attention.qkv", tuple(f"{theirs}attention.{part}" for part in qkv)),
        (f"{ours}attention.out", theirs + ("attention.o_proj" if renamed else "attention.output.dense")),
        (f"{ours}norm2", f"{theirs}layernorm_after"),
        (f"{ours}mlp.hidden", theirs + ("mlp.fc1" if renamed else "intermediate.dense")),
        (f"{ours}mlp.out", theirs + ("mlp.fc2" if renamed else "output.dense")),
        ("norm", f"{prefix}layernorm"),
        ("pre_logits", f"{prefix}pooler.dense"),
        ("head", "classifier"),
    ]
    return lay_out(a, rules)


def write(card: Card) -> tuple[Layout, dict[str, dict[str, Any]]]:
    """Return where each tensor goes in transformers' format, and the JSON files to put beside them."""
    a = card.architecture
    if (a.depth and a.stem_width) or a.pool != "token":
        lacks = "hybrid ViT" if a.stem_width else "ViT with mean pooling"
        raise UserError(f"The transformers format cannot hold {a.name}: it has no {lacks}. Use --format timm.")
    if len(a.stages) > 4:
        raise UserError(f"The transformers format cannot hold {a.name}: its BiT has at most 4 strided stages.")

    config: dict[str, Any]
    if a.depth:
        kind, model = "vit", "ViT"
        config = {
            "image_size": a.to_dict()["resolution"],
            "patch_size": a.patch_size,
            "hidden_size": a.width,
            "num_hidden_layers": a.depth,
            "num_attention_heads": a.heads,
            "intermediate_size": a.mlp,
            "hidden_act": "gelu" if a.gelu == "exact" else "gelu_pytorch_tanh",
            "layer_norm_eps": a.layer_norm_eps,
        }
    else:
        kind, model = "bit", "Bit"
        config = {
            "depths": a.stages,
            "embedding_size": a.stem_width,
            "hidden_sizes": [4 * a.stem_width << stage for stage in range(len(a.stages))],
            "num_groups": a.norm_groups,
        }
    config |= _FIXED[kind] | {"model_type": kind, "vitrail": extras(a)}
    config["architectures"] = [model + ("ForImageClassification" if a.classes else "Model")]
    prefix = ""
    if a.classes:
        config |= labels_of(card)
        prefix = f"{kind}."
    return _layout(a, prefix), {PREPROCESSOR_FILE: preprocessor_of(card), "config.json": config}


def labels_of(card: Card) -> dict[str, Any]:
    """Return the keys of config.json that give a card's class names and its loss."""
    names = card.class_names or [f"LABEL_{i}" for i in range(card.architecture.classes)]
    labels = {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
    problem_types = {"sigmoid": "multi_label_classification", "regression": "regression"}
    return labels | ({"problem_type": problem_types[card.loss]} if card.loss in problem_types else {})


def preprocessor_of(card: Card) -> dict[str, Any]:
    """Return the preprocessor_config.json that resizes, crops and normalises as the card says."""
    a = card.architecture
    height, width = a.size
    if card.resize == "center" and height != width:
        raise UserError(
            f"transformers' processors cannot take the middle {a.pixels} of an image as these weights do. Give the "
            "stage `eval_resize: squash`, or use another --format."
        )
    size = {"height": height, "width": width}
    resized = {name: int(side / card.share) for name, side in size.items()}
    resample = next(number for number, name in INTERPOLATIONS.items() if name == card.interpolation)
    preprocessor: dict[str, Any] = {"image_mean": card.per_channel(card.mean), "image_std": card.per_channel(card.std)}
    preprocessor |= {"image_processor_type": "ViTImageProcessor", "size": size, "resample": resample}
    preprocessor["do_convert_rgb"] = not a.grey
    if card.resize == "center" or card.crop_share:  # the ViT's own processor cannot crop in transformers 4
        preprocessor |= {"image_processor_type": "BitImageProcessor", "do_center_crop": True, "crop_size": size}
        preprocessor["size"] = {"shortest_edge": resized["height"]} if card.resize == "center" else resized
    if a.blue_first:
        preprocessor |= {"image_processor_type": "MobileViTImageProcessor", "do_flip_channel_order": True}
        preprocessor |= {"do_center_crop": True, "crop_size": size}
    return preprocessor
