"""Folders of timm's that hold one of its own models, in and out."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import timm
from torch import Tensor

from vitrail.cluster.errors import UserError
from vitrail.model.families import checked
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.external import RANDOMNESS
from vitrail.model.families.external.timm import create
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats import timm as configs
from vitrail.model.weights.formats.files import Header
from vitrail.model.weights.formats.layout import Contents

_OF_OTHER_WEIGHTS = {"tag", "label_names", "label_descriptions", "license", "origin_url", "origin_name", "notes"}


def read(stored: Header, config: Mapping[str, Any]) -> Contents:
    settings = config.get("pretrained_cfg", config)
    given = config.get("model_args") or {}
    arguments = {key: given[key] for key in given if key != "num_classes" and not RANDOMNESS.search(key)}
    arguments = {key: settings[key] for key in ("global_pool",) if settings.get(key)} | arguments
    size = given.get("img_size") or settings.get("input_size", [3, 224, 224])[1:]
    height, width = (size, size) if isinstance(size, int) else size
    if height != width and settings.get("fixed_input_size"):
        raise UserError(f"{stored.file} takes images of {height} x {width} px, and Vitrail reads only squares.")
    classes = given.get("num_classes", config.get("num_classes", settings.get("num_classes", 1000)))
    a = checked(Architecture(f"timm/{config['architecture']}", "timm", classes, min(height, width), args=arguments))

    def load(tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
        try:
            return create(a, tensors, settings.get("label_offset") or 0).state_dict()
        except (RuntimeError, AssertionError) as error:
            raise UserError(f"{stored.file} is not a whole {a.name}: {' '.join(str(error).split())[:400]}") from None

    return Contents(dataclasses.replace(configs.card_of(a, config), sets_defaults=True), {}, load=load)


def write(backbone: Backbone, card: Card, folder: Path) -> None:
    model: Any = backbone.network
    a = card.architecture
    if not hasattr(model, "pretrained_cfg"):
        raise UserError(
            f"The timm format cannot hold your own network {a.name}. Use --format onnx, or vitrail.model.load."
        )
    stated = configs.preprocessing_of(card)
    model.pretrained_cfg = {key: value for key, value in model.pretrained_cfg.items() if key not in _OF_OTHER_WEIGHTS}
    extra: dict[str, Any] = {"vitrail": {"loss": card.loss}}
    extra |= {"label_names": card.class_names} if a.classes and card.class_names else {}
    untie_state(model)
    timm.models.save_for_hf(model, str(folder), extra, safe_serialization=True, data_config=stated)


def untie_state(model: Any) -> None:
    """timm cannot save a model that holds one module in two places, as CoaT does, unless its state is of copies."""
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({key: state[key].clone() for key in state}))


def outputs(folder: Path, images: Tensor) -> Tensor:
    """What timm makes of an export."""
    found: Tensor = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(images)
    return found
