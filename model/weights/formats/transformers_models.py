"""Folders of transformers' that hold one of its own models, in and out."""

import dataclasses
import inspect
import json
import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from vitrail.cluster.errors import UserError
from vitrail.model.families import checked
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.external.transformers import (
    CLASSIFIERS,
    POOLER,
    Transformers,
    body_of,
    cleaned,
    configuration,
    declared,
    quiet,
    takes_images,
)
from vitrail.model.weights.card import Card, channels
from vitrail.model.weights.formats import transformers as configs
from vitrail.model.weights.formats.files import Header
from vitrail.model.weights.formats.layout import Contents, some

log = logging.getLogger(__name__)


def read(stored: Header, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> Contents:
    file, kind = stored.file, config["model_type"]
    saved_from = (config.get("architectures") or [""])[0]
    if "auto_map" in config and not (kind in transformers.CONFIG_MAPPING and hasattr(transformers, saved_from)):
        raise UserError(
            f"{file} needs code from its own repository, which is never run. If you trust that code, install it and "
            "build the network in a function of yours: `model: {factory: module:function}`."
        )
    if config.get("quantization_config"):
        raise UserError(f"{file} is quantised, so it cannot be trained. Give the weights that it was made from.")
    arguments = cleaned(config)
    classifiers = [CLASSIFIERS[kind]] if isinstance(CLASSIFIERS.get(kind), str) else CLASSIFIERS.get(kind, ())
    if not saved_from and classifiers and any(key.startswith("classifier.") for key in stored):
        arguments["architectures"] = [saved_from := classifiers[0]]
    labels = len(config.get("id2label") or ()) or config.get("num_labels", 2)

    with quiet(), torch.device("meta"):
        body = body_of(declared(settings := configuration(arguments))(settings))
    if not takes_images(body):
        raise UserError(f"{file} is a `{kind}` model, which has no image backbone.")
    if POOLER in inspect.signature(type(body)).parameters:
        with quiet(), torch.device("meta"):
            learnt = [name for name, _ in type(body)(body.config).named_parameters() if name.startswith("pooler.")]
        if learnt and not configs.has_trained_pooler(stored):
            arguments[POOLER] = False
    size = getattr(body.config, "image_size", None) or 224
    if not isinstance(size, int) and size[0] != size[-1]:
        raise UserError(f"{file} takes images of {size} px, and Vitrail reads only squares.")
    a = Architecture(
        kind,
        "transformers",
        labels * (saved_from in classifiers),
        size if isinstance(size, int) else size[0],
        args=arguments,
    )
    card = _preprocessing(a, preprocessor) if preprocessor else Card(a)
    card = dataclasses.replace(
        configs.labelled(card, config), architecture=checked(card.architecture), sets_defaults=True
    )

    def load(tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
        settings = configuration(arguments)
        settings.num_labels = labels
        with quiet():
            model, report = declared(settings).from_pretrained(
                None,
                config=settings,
                state_dict=tensors,
                dtype=torch.float32,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
            )
        part = model if a.classes else body_of(model)
        start = next(name for name, module in model.named_modules() if module is part)
        unpooled = POOLER in arguments and not a.classes
        missing = {
            key for key in report["missing_keys"] if key.startswith(start) and not (unpooled and "pooler." in key)
        }
        unexpected = {key for key in report["unexpected_keys"] if "pooler." not in key}
        misshapen = {key for key, *_ in report["mismatched_keys"]}
        found = {"lacks": missing, "has the unexpected": unexpected, "has the wrong shape for the": misshapen}
        if problems := [f"{verb} {some(keys)}" for verb, keys in found.items() if keys]:
            raise UserError(f"{file} is not a whole `{kind}` model: it {', and '.join(problems)}.")
        return {name: t for name, t in part.state_dict().items() if not (unpooled and name.startswith("pooler."))}

    return Contents(card, {}, load=load)


def _preprocessing(a: Architecture, preprocessor: Mapping[str, Any]) -> Card:
    """Each model's processor has its own defaults and rules, so it is given known pictures and its results are read."""
    with tempfile.TemporaryDirectory() as folder, quiet():
        Path(folder, "config.json").write_text(json.dumps(a.args))
        Path(folder, configs.PREPROCESSOR_FILE).write_text(json.dumps(cleaned(preprocessor)))
        processor = cast(Any, transformers.AutoImageProcessor).from_pretrained(folder, trust_remote_code=False)

    def processed(*colours: Any) -> Any:
        picture = np.stack(np.broadcast_arrays(*colours, np.zeros((512, 1024)))[:3], -1).astype(np.uint8)
        pixels = np.asarray(processor(Image.fromarray(picture), return_tensors="pt")["pixel_values"][0], np.float64)
        a.require(pixels.ndim == 3 and len(pixels) == 3, "its processor gives something other than one whole image")
        return pixels

    black, white, red = (processed(*colour)[:, 8, 8] for colour in ((0, 0, 0), (255, 255, 255), (255, 0, 0)))
    order = slice(None, None, 1 if red[0] != black[0] else -1)
    mean, std = (-black / (white - black))[order], (1 / (white - black))[order]
    ramps = processed(np.arange(1024) // 4, np.arange(512)[:, None] // 2, 0)[order] * std[:, None, None]
    # Red rises from left to right and green from top to bottom, so their slopes tell how much of each side is kept.
    across, down = (
        len(line) * np.polyfit(np.arange(len(line))[4:-4], line[4:-4], 1)[0] * 255 / 256
        for line in (ramps[0].mean(0), ramps[1].mean(1))
    )
    side = min(ramps.shape[1:])
    resize = "squash" if ramps.shape[1] == ramps.shape[2] and across > 0.75 * down else "center"
    a = dataclasses.replace(a, resolution=side, blue_first=order.step < 0)
    card = Card(a, channels(mean.round(5) + 0), channels(std.round(5)), resize)
    return configs.resized_to(card, round(side / down), getattr(processor, "resample", 2))


def write(backbone: Backbone, card: Card, folder: Path) -> None:
    model: Any = backbone.network
    a = card.architecture
    if isinstance(model, nn.ModuleDict):
        log.warning(
            f"transformers has no classifier for `{a.name}`, so this is the backbone without its head. "
            "--format onnx keeps the head."
        )
        model = model.body
    elif a.classes:
        for key, value in configs.labels_of(card).items():
            setattr(model.config, key, value)
    if cast(Transformers, backbone).options:
        _fix_positions(backbone)
    with quiet():
        model.save_pretrained(folder)
    (folder / configs.PREPROCESSOR_FILE).write_text(json.dumps(configs.preprocessor_of(card), indent=2) + "\n")


def _fix_positions(backbone: Backbone) -> None:
    """Store the table that the model interpolates for this resolution, so that it runs there without being told to."""
    side = backbone.architecture.resolution
    for module in (cast(Any, module) for module in backbone.modules() if hasattr(module, "interpolate_pos_encoding")):
        holder, name = module, "position_embeddings"
        if isinstance(getattr(module, "position_embedding", None), nn.Embedding):
            holder, name = module.position_embedding, "weight"
        config = body_of(next(m for m in backbone.modules() if isinstance(m, transformers.PreTrainedModel))).config
        if isinstance(table := getattr(holder, name, None), Tensor) and isinstance(config.patch_size, int):
            count = table.shape[-2] + (side // config.patch_size) ** 2 - (config.image_size // config.patch_size) ** 2
            with torch.no_grad():
                resized = module.interpolate_pos_encoding(torch.zeros(1, count, table.shape[-1]), side, side)
            setattr(holder, name, nn.Parameter(resized.reshape(*table.shape[:-2], count, -1)))
            config.image_size = side


def outputs(folder: Path, images: Tensor) -> Tensor | None:
    """What transformers makes of an export, if it is a classifier."""
    config = configuration(json.loads((folder / "config.json").read_text()))
    with quiet():
        model = declared(config).from_pretrained(folder).eval()
    flips = json.loads((folder / configs.PREPROCESSOR_FILE).read_text()).get("do_flip_channel_order")
    logits: Tensor | None = model(pixel_values=images.flip(1) if flips else images).get("logits")
    return logits
