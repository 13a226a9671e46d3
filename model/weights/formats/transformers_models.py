"""Folders of transformers' that hold one of its own models, in and out."""

import dataclasses
import inspect
import json
import math
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn

from vitrail.errors import UserError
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
    from_tensors,
    pooled,
    quiet,
    resolution_options,
    takes_images,
)
from vitrail.model.weights.card import Card, channels
from vitrail.model.weights.formats import transformers as configs
from vitrail.model.weights.formats.files import TensorShapes, tensor_reader
from vitrail.model.weights.formats.layout import WeightsHeader, some
from vitrail.pipeline.decoding.crop import as_resolution, as_size

_HEAD_KERNEL = re.compile(r"(classifier|cls_classifier|head|fc)(\.\w+)?\.weight")


def read(stored: TensorShapes, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> WeightsHeader:
    a, labels = _architecture(stored, config), _label_count(stored, config)
    card = configs.labelled(_measure_preprocessing(a, _processor(stored, a, preprocessor)), config)
    card = dataclasses.replace(card, architecture=checked(card.architecture))

    def load(tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
        model, report = _from_pretrained(a.args, labels, tensors)
        part = model if a.classes else body_of(model)
        start = next(name for name, module in model.named_modules() if module is part)
        unpooled = POOLER in a.args and not a.classes
        missing = {
            key for key in report["missing_keys"] if key.startswith(start) and not (unpooled and "pooler." in key)
        }
        unexpected = {key for key in report["unexpected_keys"] if "pooler." not in key}
        misshapen = {key for key, *_ in report["mismatched_keys"]}
        found = {"lacks": missing, "has the unexpected": unexpected, "has the wrong shape for the": misshapen}
        if problems := [f"{verb} {some(keys)}" for verb, keys in found.items() if keys]:
            raise UserError(f"{stored.file} is not a whole `{a.name}` model: it {', and '.join(problems)}.")
        return {name: t for name, t in part.state_dict().items() if not (unpooled and name.startswith("pooler."))}

    return WeightsHeader(card, {}, load=load)


class Reference:
    """The image processor and the model that transformers makes of a folder."""

    preprocessing_remedy = (
        "To use the whole image as a square instead, save this processor in its folder, with the model's own values: "
        "`ViTImageProcessor(size=..., image_mean=..., image_std=...).save_pretrained(folder)`."
    )

    def __init__(self, stored: TensorShapes, config: Mapping[str, Any], preprocessor: Mapping[str, Any]) -> None:
        self._stored, self._config = stored, config
        self._architecture = _architecture(stored, config)
        self._processor = _processor(stored, self._architecture, preprocessor)
        resample = getattr(self._processor, "resample", None)
        self.interpolation = None if resample is None else Image.Resampling(int(resample)).name.lower()

    def pixels(self, picture: Image.Image) -> Tensor:
        return _processed(self._processor, picture.convert("L") if self._architecture.grey else picture)

    def outputs(self, card: Card, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        a, arguments = card.architecture, dict(self._architecture.args)
        if a.classes and not self._architecture.classes:  # a classifier that was saved under another class's name
            arguments["architectures"] = _classifier_names(self._architecture.name)[:1]
        if arguments["model_type"] == "vit_mae":
            arguments["mask_ratio"] = 0.0  # or it would hide patches at random
        with tensor_reader(self._stored) as read:
            tensors = {key: read(key) for key in self._stored}
        model, _ = _from_pretrained(arguments, _label_count(self._stored, self._config), tensors)
        body = body_of(model.eval())
        options = resolution_options(body, a.size)
        if not a.classes:
            if POOLER in arguments:  # it is random: the weights have none
                body.pooler = None
            return pooled(body, body(pixel_values=pixels, **options)), None

        logits = model(pixel_values=pixels, **options)[0]
        model.config.problem_type = self._config.get("problem_type")
        model.config.id2label = {number: str(number) for number in range(a.classes)}  # PVT's is left unset
        with quiet():
            pipeline = transformers.ImageClassificationPipeline(model, image_processor=self._processor, device="cpu")
        ranked = pipeline.postprocess({"logits": logits}, top_k=a.classes)
        return logits, torch.tensor([[entry["score"] for entry in ranked]])


def _architecture(stored: TensorShapes, config: Mapping[str, Any]) -> Architecture:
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
    classifiers = _classifier_names(kind)
    if not saved_from and classifiers and any(key.startswith("classifier.") for key in stored):
        arguments["architectures"] = [saved_from := classifiers[0]]

    with quiet(), torch.device("meta"):
        body = body_of(declared(settings := configuration(arguments))(settings))
    if not takes_images(body):
        raise UserError(f"{file} is a `{kind}` model, which has no image backbone.")
    if (count := getattr(body.config, "num_channels", 3)) not in (1, 3):
        raise UserError(f"{file} takes images of {count} channels, and Vitrail reads only RGB or grey.")
    if POOLER in inspect.signature(type(body)).parameters:
        with quiet(), torch.device("meta"):
            learnt = [name for name, _ in type(body)(body.config).named_parameters() if name.startswith("pooler.")]
        if learnt and not configs.has_trained_pooler(stored):
            arguments[POOLER] = False
    size = as_resolution(getattr(body.config, "image_size", None) or 224)
    classes = _label_count(stored, config) if saved_from in classifiers else 0
    return Architecture(kind, "transformers", classes, size, args=arguments, grey=count == 1)


def _classifier_names(kind: str) -> list[str]:
    names = CLASSIFIERS.get(kind, ())
    return [names] if isinstance(names, str) else list(names)


def _label_count(stored: TensorShapes, config: Mapping[str, Any]) -> int:
    """Return the number of the head's outputs. config.json keeps the old number when a head is replaced by hand."""
    kernels = [shape for key, shape in stored.items() if _HEAD_KERNEL.fullmatch(key) and len(shape) > 1]
    if len(kernels) == 1:
        return kernels[0][0]
    return len(config.get("id2label") or ()) or int(config.get("num_labels", 2))


def _from_pretrained(arguments: Mapping[str, Any], labels: int, tensors: dict[str, Tensor]) -> tuple[Any, Any]:
    """Return the model that the weights were saved from, and transformers' report on tensors that did not fit."""
    settings = configuration(arguments)
    settings.num_labels = labels
    return from_tensors(declared(settings), settings, tensors)


def _processor(stored: TensorShapes, a: Architecture, preprocessor: Mapping[str, Any]) -> Any:
    if not preprocessor:
        raise UserError(
            f"{stored.file} has no {configs.PREPROCESSOR_FILE} beside it to say how its images are resized and "
            "normalised. Save the processor that it was trained with in its folder: "
            "`AutoImageProcessor.from_pretrained(base_model).save_pretrained(folder)`, or after transforms of your "
            "own, `ViTImageProcessor(size=..., image_mean=..., image_std=...).save_pretrained(folder)`."
        )
    settings = configs.with_resize(cleaned(preprocessor), a.args) | ({"do_convert_rgb": False} if a.grey else {})
    with tempfile.TemporaryDirectory() as folder, quiet():
        Path(folder, "config.json").write_text(json.dumps(a.args), "utf-8")
        Path(folder, configs.PREPROCESSOR_FILE).write_text(json.dumps(settings), "utf-8")
        return cast(Any, transformers.AutoImageProcessor).from_pretrained(folder, trust_remote_code=False)


def _processed(processor: Any, picture: Image.Image) -> Tensor:
    with quiet():
        return torch.as_tensor(processor(picture, return_tensors="pt")["pixel_values"][0]).float()


def _measure_preprocessing(a: Architecture, processor: Any) -> Card:
    """Each model's processor has its own defaults and rules, so it is given known pictures and its results are read."""

    def processed(*colours: Any) -> Any:
        picture = np.stack(np.broadcast_arrays(*colours, np.zeros((512, 1024)))[:3], -1).astype(np.uint8)
        return _processed(processor, Image.fromarray(picture[..., 0] if a.grey else picture)).double().numpy()

    black, white, red = (processed(*colour)[:, 0, 0] for colour in ((0, 0, 0), (255, 255, 255), (255, 0, 0)))
    order = slice(None, None, 1 if red[0] != black[0] else -1)
    mean, std = (-black / (white - black))[order], (1 / (white - black))[order]
    # One ramp rises from left to right and one from top to bottom, so their slopes tell how much of each side is kept.
    ramps = [processed(ramp, 0, 0)[order][0] * std[0] for ramp in (np.arange(1024) // 4, np.arange(512)[:, None] // 2)]
    across, down = (
        len(line) * np.polyfit(np.arange(len(line))[4:-4], line[4:-4], 1)[0] * 255 / 256
        for line in (ramps[0].mean(0), ramps[1].mean(1))
    )
    side = len(ramps[0])
    resize = "squash" if across > 0.75 * down else "center"
    a = dataclasses.replace(a, resolution=as_resolution(ramps[0].shape), blue_first=order.step < 0)
    card = Card(a, channels(mean.round(5) + 0), channels(std.round(5)), resize)
    return configs.resized_to(card, round(side / down), getattr(processor, "resample", 2))


def write(backbone: Backbone, card: Card, folder: Path) -> None:
    model: Any = backbone.network
    a = card.architecture
    if isinstance(model, nn.ModuleDict):
        raise UserError(
            f"transformers has no classifier for `{a.name}`. Use --format onnx for the whole network, or "
            "--backbone-only for the network without its classifier."
        )
    if a.classes:
        for key, value in configs.labels_of(card).items():
            setattr(model.config, key, value)
    if cast(Transformers, backbone).options:
        _fix_positions(backbone)
    with quiet():
        model.save_pretrained(folder)
    (folder / configs.PREPROCESSOR_FILE).write_text(json.dumps(configs.preprocessor_of(card), indent=2) + "\n", "utf-8")


def _fix_positions(backbone: Backbone) -> None:
    """Store the table that the model interpolates for this resolution, so that it runs there without being told to."""
    a = backbone.architecture
    for module in (cast(Any, module) for module in backbone.modules() if hasattr(module, "interpolate_pos_encoding")):
        holder, name = module, "position_embeddings"
        if isinstance(getattr(module, "position_embedding", None), nn.Embedding):
            holder, name = module.position_embedding, "weight"
        config = body_of(next(m for m in backbone.modules() if isinstance(m, transformers.PreTrainedModel))).config
        if isinstance(table := getattr(holder, name, None), Tensor) and isinstance(config.patch_size, int):
            old, new = (
                math.prod(side // config.patch_size for side in as_size(as_resolution(size)))
                for size in (config.image_size, a.size)
            )
            count = table.shape[-2] + new - old
            with torch.no_grad():
                resized = module.interpolate_pos_encoding(torch.zeros(1, count, table.shape[-1]), *a.size)
            setattr(holder, name, nn.Parameter(resized.reshape(*table.shape[:-2], count, -1)))
            config.image_size = a.to_dict()["resolution"]


def outputs(folder: Path, images: Tensor) -> Tensor | None:
    """What transformers makes of an export, if it is a classifier."""
    config = configuration(json.loads((folder / "config.json").read_text("utf-8")))
    with quiet():
        model = declared(config).from_pretrained(folder).eval()
    logits: Tensor | None = model(pixel_values=images).get("logits")
    return logits
