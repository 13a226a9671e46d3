"""Folders in the format of Hugging Face's transformers: its `vit` and `bit` models."""

import dataclasses
import logging
import re
from collections.abc import Mapping
from typing import Any

from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.weights.card import CENTER_FRACTION, Card, channels
from vitrail.model.weights.formats.files import Header
from vitrail.model.weights.formats.layout import Contents, Layout, Rules, extras, lay_out, named, unit_places

log = logging.getLogger(__name__)

PREPROCESSOR_FILE = "preprocessor_config.json"
_GELUS = {"gelu": "exact", "gelu_pytorch_tanh": "tanh", "gelu_new": "tanh", "gelu_fast": "tanh"}
# Settings that change the result, with the one value that our networks have.
_FIXED: dict[str, dict[str, Any]] = {
    "vit": {"num_channels": 3, "qkv_bias": True, "pooler_act": "tanh"},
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


def read(stored: Header, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> Contents:
    file, kind = stored.file, config["model_type"]
    if kind not in _FIXED:
        raise UserError(f"{file} is a `{kind}` model. Of transformers' models, Vitrail reads `vit` and `bit`.")
    for key, value in _FIXED[kind].items():
        if config.get(key, value) != value:
            raise UserError(f"{file}: its config.json has {key} = {config[key]!r}, and Vitrail reads only {value!r}.")
    classifies = any(name.endswith("ForImageClassification") for name in config.get("architectures") or ())
    has_head = classifies or any(key.startswith("classifier.") for key in stored)
    head = "classifier.weight" if kind == "vit" else "classifier.1.weight"
    classes = stored[head][0] if has_head else 0

    if kind == "vit":
        pre_logits = not has_head and any(re.match(r"(vit\.)?pooler\.", key) for key in stored)
        a = dataclasses.replace(_vit(file, config), classes=classes, pre_logits=pre_logits)
    else:
        size = preprocessor.get("crop_size" if preprocessor.get("do_center_crop") else "size", 224)
        resolution = size if isinstance(size, int) else size.get("height") or size["shortest_edge"]
        stages = tuple(config.get("depths", (3, 4, 6, 3)))
        a = Architecture("", "resnet", classes, resolution, stages=stages, stem_width=config.get("embedding_size", 64))
        if (groups := config.get("num_groups", 32)) != a.norm_groups:
            raise UserError(f"{file}: its config.json has num_groups = {groups}, and Vitrail needs {a.norm_groups}.")
    a = named(a, config.get("vitrail", {}))

    labels = config.get("id2label") or {}
    names = tuple(str(labels.get(str(i), f"LABEL_{i}")) for i in range(classes))
    is_named = has_head and names != tuple(f"LABEL_{i}" for i in range(classes))
    loss = "sigmoid" if config.get("problem_type") == "multi_label_classification" else "softmax"
    card = dataclasses.replace(_preprocessing(a, preprocessor), class_names=names if is_named else None, loss=loss)
    prefix = f"{kind}." if any(key.startswith(f"{kind}.") for key in stored) else ""
    return Contents(card, _layout(a, prefix, any(".q_proj." in key for key in stored))).check(stored)


def _vit(file: str, config: Mapping[str, Any]) -> Architecture:
    if (activation := config.get("hidden_act", "gelu")) not in _GELUS:
        raise UserError(f"{file}: its config.json has hidden_act = {activation!r}, and Vitrail reads only GELUs.")

    def side(key: str, default: int) -> int:
        value = config.get(key, default)
        height, width = (value, value) if isinstance(value, int) else value
        if height != width:
            raise UserError(f"{file}: its config.json has {key} = {value}, and Vitrail reads only squares.")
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
    resize = "center" if preprocessor.get("do_center_crop") else "squash"
    return Card(a, channels([value / scale for value in mean]), channels([value / scale for value in std]), resize)


def _layout(a: Architecture, prefix: str, renamed: bool = False) -> Layout:
    """`renamed`: as the modules of transformers 5 are called. Its `save_pretrained` writes the older names."""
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
    """Where each tensor goes, and the JSON files to put beside them."""
    a = card.architecture
    if (a.depth and a.stem_width) or a.pool == "mean":
        lacks = "hybrid ViT" if a.stem_width else "ViT with mean pooling"
        raise UserError(f"The transformers format cannot hold {a.name}: it has no {lacks}. Use --format timm.")
    if len(a.stages) > 4:
        raise UserError(f"The transformers format cannot hold {a.name}: its BiT has at most 4 strided stages.")
    if a.pre_logits and a.classes:
        kept = "; the pre-logits layer is its pooler" if a.depth else ""
        log.warning(
            f"A transformers classifier has no pre-logits layer, so the head is left out and this loads with AutoModel"
            f"{kept}. To export a classifier, fine-tune first, or pretrain with `pre_logits: false`."
        )
        a = dataclasses.replace(a, classes=0)

    config: dict[str, Any]
    if a.depth:
        kind, model = "vit", "ViT"
        config = {
            "image_size": a.resolution,
            "patch_size": a.patch_size,
            "hidden_size": a.width,
            "num_hidden_layers": a.depth,
            "num_attention_heads": a.heads,
            "intermediate_size": a.mlp,
            "hidden_act": "gelu" if a.gelu == "exact" else "gelu_pytorch_tanh",
            "layer_norm_eps": a.layer_norm_eps,
        }
    else:
        kind, model, a = "bit", "Bit", dataclasses.replace(a, pre_logits=False)
        config = {
            "depths": a.stages,
            "embedding_size": a.stem_width,
            "hidden_sizes": [4 * a.stem_width << stage for stage in range(len(a.stages))],
            "num_groups": a.norm_groups,
        }
    config |= _FIXED[kind] | {"model_type": kind, "vitrail": extras(a)}
    config["architectures"] = [model + ("ForImageClassification" if a.classes else "Model")]
    if a.classes:
        names = card.class_names or [f"LABEL_{i}" for i in range(a.classes)]
        config |= {"id2label": dict(enumerate(names)), "label2id": {name: i for i, name in enumerate(names)}}
        if card.loss == "sigmoid":
            config["problem_type"] = "multi_label_classification"

    square = {"height": a.resolution, "width": a.resolution}
    preprocessor: dict[str, Any] = {"image_mean": card.mean, "image_std": card.std, "resample": 2}  # bilinear
    preprocessor |= {"image_processor_type": "ViTImageProcessor", "size": square, "do_convert_rgb": True}
    if card.resize == "center":  # the ViT's own processor cannot crop in transformers 4
        preprocessor |= {"image_processor_type": "BitImageProcessor", "do_center_crop": True, "crop_size": square}
        preprocessor["size"] = {"shortest_edge": round(a.resolution / CENTER_FRACTION)}
    return _layout(a, f"{kind}." * bool(a.classes)), {PREPROCESSOR_FILE: preprocessor, "config.json": config}
