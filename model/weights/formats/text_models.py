"""Reading the text side of transformers' folders: a text model alone, or that of a model for images and text."""

import json
from collections.abc import Container, Mapping
from typing import Any

import torch
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families.external.text_tower import UNMASKED_TOWERS, tower_class
from vitrail.model.families.external.transformers import cleaned, configuration, from_tensors, quiet
from vitrail.model.weights.formats.files import TensorShapes, read_config, tensor_reader
from vitrail.model.weights.formats.layout import some
from vitrail.model.weights.text_side import TOKENIZER_FILES, TextSide
from vitrail.pipeline.fields.tokens import Tokenizer

DUAL_ENCODER = "vision-text-dual-encoder"
_PAIRS = {"siglip": "siglip_text_model", "clip": "clip_text_model", DUAL_ENCODER: None}
_TOWER = "text_model."
_OTHERS = {  # our names for a pair's tensors beside its towers
    "text_projection.weight": "text_projection.weight",
    "image_projection.weight": "visual_projection.weight",
    "logit_scale": "logit_scale",
    "logit_bias": "logit_bias",
}
_USUAL_TOKENS, _MOST_TOKENS = 64, 256  # a model for whole documents would waste most of its work on padding


def is_pair(config: Mapping[str, Any], tensors: Container[str]) -> bool:
    """Return whether these are the weights of a whole CLIP, SigLIP or dual encoder."""
    return config.get("model_type") in _PAIRS and "logit_scale" in tensors


def read_pair(stored: TensorShapes, config: Mapping[str, Any], folder: str, image_width: int) -> TextSide:
    """Return the text side of weights that `is_pair` accepts."""
    tower = tower_config(config, folder)
    projects = "visual_projection.weight" in stored
    width = stored["visual_projection.weight"][0] if projects else image_width
    loss = "siglip" if config["model_type"] == "siglip" else "clip"
    return TextSide(tower, read_tokenizer(folder, config, tower), loss, width, projects, projects)


def tower_config(config: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Return the settings of the text model in a config.json, or of its text tower."""
    kind = config.get("model_type")
    if kind in _PAIRS:
        tower = {**(config.get("text_config") or {}), **(config.get("text_config_dict") or {})}
        config = tower | {"model_type": _PAIRS[kind] or tower["model_type"]}
    settings = {key: value for key, value in cleaned(config).items() if key != "architectures"}
    with quiet():
        is_text_model = kind is not None and hasattr(configuration(settings), "vocab_size")
    if not is_text_model or "vision_config" in settings or config.get("quantization_config"):
        raise UserError(f"{storage.redact(folder)} holds no plain text model of transformers, and no CLIP or SigLIP.")
    return settings


def read_tokenizer(folder: str, config: Mapping[str, Any], tower: Mapping[str, Any]) -> Tokenizer:
    """Return the tokenizer that lies in a folder, once it is known to suit the tower."""
    shown, names = storage.redact(folder), storage.names(folder)
    files = {name: storage.read(storage.join(folder, name)) for name in TOKENIZER_FILES if name in names}
    if not files:
        raise UserError(
            f"{shown} has no tokenizer. Save the one that it was trained with there: "
            "`AutoTokenizer.from_pretrained(base_model).save_pretrained(folder)`."
        )
    kind = tower["model_type"] if config["model_type"] == DUAL_ENCODER else config["model_type"]
    files["config.json"] = json.dumps({"model_type": kind}).encode()  # some tokenizers are known only by their model
    with quiet():
        settings = configuration(tower)
    stated = read_config(storage.join(folder, "tokenizer_config.json")) if "tokenizer_config.json" in files else {}
    positions, length = positions_of(tower), stated.get("model_max_length") or _MOST_TOKENS + 1
    if length > _MOST_TOKENS:
        length = positions if tower["model_type"] in UNMASKED_TOWERS else _USUAL_TOKENS
    tokenizer = Tokenizer(files, int(min(length, positions)))
    try:
        with quiet():
            tokens = len(tokenizer.library)
    except Exception as error:  # the library refuses with errors of every kind
        raise UserError(f"The tokenizer in {shown} cannot be loaded: {' '.join(str(error).split())[:300]}") from None
    if not len(tokenizer.library.all_special_ids) < tokens <= settings.vocab_size:
        raise UserError(
            f"The tokenizer in {shown} has {tokens:,} tokens, and the model {settings.vocab_size:,}. Save the "
            "tokenizer that it was trained with there."
        )
    return tokenizer


def positions_of(tower: Mapping[str, Any]) -> int:
    """Return the most tokens that a text model takes."""
    with quiet():
        return int(getattr(configuration(tower), "max_position_embeddings", None) or _MOST_TOKENS)


def tower_tensors(stored: TensorShapes, config: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return a text tower's state dict, as the library loads it. A pooler that was never trained is left out."""
    is_in_pair = "logit_scale" in stored
    keys = [key for key in stored if key.startswith(_TOWER) or not is_in_pair]
    with tensor_reader(stored) as read:
        tensors = {key.removeprefix(_TOWER) if is_in_pair else key: read(key) for key in keys}
    with quiet():
        settings = configuration(config)
    tower, report = from_tensors(tower_class(settings), settings, tensors)
    missing = set(report["missing_keys"]) | {key for key, *_ in report["mismatched_keys"]}
    if needed := {key for key in missing if not key.startswith("pooler.")}:
        raise UserError(f"{stored.file} is not a whole `{config['model_type']}` model: it lacks the {some(needed)}.")
    return {name: tensor for name, tensor in tower.state_dict().items() if name not in missing}


def pair_tensors(stored: TensorShapes, side: TextSide) -> dict[str, Tensor]:
    """Return the state dict of a `TextTower`, from weights that `is_pair` accepts."""
    tensors = {f"tower.{name}": tensor for name, tensor in tower_tensors(stored, side.config).items()}
    with tensor_reader(stored) as read:
        tensors |= {name: read(key).float() for name, key in _OTHERS.items() if key in stored}
    tensors.setdefault("logit_bias", torch.zeros(1))
    return tensors | {name: tensors[name].reshape(1) for name in ("logit_scale", "logit_bias")}
