"""Folders of timm's that hold one of its own models, in and out."""

import json
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import timm
import torch
from PIL import Image
from torch import Tensor

from vitrail.errors import UserError
from vitrail.model.families import checked
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.external import RANDOMNESS
from vitrail.model.families.external.timm import check_buildable, create
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats import timm as configs
from vitrail.model.weights.formats.files import TensorShapes, tensor_reader
from vitrail.model.weights.formats.layout import WeightsHeader
from vitrail.pipeline.decoding.crop import as_resolution

_OF_OTHER_WEIGHTS = {"tag", "label_names", "label_descriptions", "license", "origin_url", "origin_name", "notes"}


def read(stored: TensorShapes, config: Mapping[str, Any]) -> WeightsHeader:
    """Return the header of timm's weights as timm's own model, which then loads the tensors."""
    a = _architecture(stored, config)

    def load(tensors: dict[str, Tensor]) -> Mapping[str, Tensor]:
        with _loading(stored, a):
            return create(a, tensors, config.get("pretrained_cfg", config).get("label_offset") or 0).state_dict()

    return WeightsHeader(configs.card_of(a, config), {}, load=load)


class Reference:
    """The model and the transform that timm makes of a folder."""

    preprocessing_remedy = (
        "To use the image's middle instead, edit `pretrained_cfg` in its config.json: give it "
        'a `crop_pct` of at most 1 and the `crop_mode` "center".'
    )

    def __init__(self, stored: TensorShapes, config: Mapping[str, Any]) -> None:
        a = _architecture(stored, config)
        check_buildable(a)
        with tempfile.TemporaryDirectory() as folder, tensor_reader(stored) as read, _loading(stored, a):
            Path(folder, "config.json").write_text(json.dumps(config), "utf-8")
            overlay = {"state_dict": {key: read(key) for key in stored}, "source": None, "num_classes": a.classes}
            with torch.random.fork_rng(devices=[]):
                self._model = timm.create_model(
                    f"local-dir:{folder}", pretrained=True, num_classes=a.classes, pretrained_cfg_overlay=overlay
                ).eval()
        settings = timm.data.resolve_model_data_config(self._model)
        self._mode = "L" if a.grey else "RGB"  # as timm's own scripts read the files
        if a.grey and len(settings["mean"]) > 1:  # timm leaves the three values of the weights that it started from
            raise UserError(
                f"{stored.file} takes one channel, and its config.json has a `mean` and a `std` for three. Give each "
                "the one number that it was trained with."
            )
        self._transform = timm.data.create_transform(**settings)
        self.interpolation: str | None = settings["interpolation"]

    def pixels(self, picture: Image.Image) -> Tensor:
        """Return the model's input [channels, height, width], from timm's own transform."""
        pixels: Tensor = self._transform(picture.convert(self._mode))
        return pixels

    def outputs(self, card: Card, pixels: Tensor) -> tuple[Tensor, None]:
        """Return the model's logits, or its features if it has no head. timm gives no probabilities."""
        return self._model(pixels), None


def _architecture(stored: TensorShapes, config: Mapping[str, Any]) -> Architecture:
    settings = config.get("pretrained_cfg", config)
    model_args = config.get("model_args") or {}
    arguments = {key: model_args[key] for key in model_args if key != "num_classes" and not RANDOMNESS.search(key)}
    arguments = {key: settings[key] for key in ("global_pool",) if settings.get(key)} | arguments

    channels, height, width = settings.get("input_size") or (3, 224, 224)
    channels = model_args.get("in_chans", channels)
    if channels not in (1, 3):
        raise UserError(f"{stored.file} takes images of {channels} channels, and Vitrail reads only RGB or grey.")
    if channels == 1:
        arguments["in_chans"] = 1
    takes_any_size = model_args.get("dynamic_img_size") or model_args.get("strict_img_size") is False
    size = model_args.get("img_size")
    if size and settings.get("fixed_input_size") and not takes_any_size:
        height, width = (size, size) if isinstance(size, int) else size

    classes = model_args.get("num_classes", config.get("num_classes", settings.get("num_classes", 1000)))
    head = f"{settings.get('classifier')}.weight"
    if head in stored:  # it may have been replaced by hand
        classes = stored[head][0] - (settings.get("label_offset") or 0)
    name, resolution = f"timm/{config['architecture']}", as_resolution((height, width))
    return checked(Architecture(name, "timm", classes, resolution, args=arguments, grey=channels == 1))


@contextmanager
def _loading(stored: TensorShapes, a: Architecture) -> Iterator[None]:
    try:
        yield
    except (RuntimeError, AssertionError) as error:
        raise UserError(f"{stored.file} is not a whole {a.name}: {' '.join(str(error).split())[:400]}") from None


def write(backbone: Backbone, card: Card, folder: Path) -> None:
    """Have timm save its own model into the folder, with the card's preprocessing, class names and loss."""
    model: Any = backbone.network
    a = card.architecture
    if not hasattr(model, "pretrained_cfg"):
        raise UserError(
            f"The timm format cannot hold your own network {a.name}. Use --format onnx, or vitrail.model.load."
        )
    stated = configs.preprocessing_of(card)
    model.pretrained_cfg = {key: value for key, value in model.pretrained_cfg.items() if key not in _OF_OTHER_WEIGHTS}
    extra: dict[str, Any] = {"vitrail": {"loss": card.loss}}
    if a.classes and card.class_names:
        extra["label_names"] = card.class_names
    untie_state(model)
    timm.models.save_for_hf(model, str(folder), extra, safe_serialization=True, data_config=stated)


def untie_state(model: Any) -> None:
    """Make a model's state dict hold copies. timm cannot otherwise save a module that is in two places, as in CoaT."""
    model.register_state_dict_post_hook(lambda _, state, *__: state.update({key: state[key].clone() for key in state}))


def outputs(folder: Path, images: Tensor) -> Tensor:
    """Load an exported folder with timm, and return its outputs for images [n, 3, H, W]."""
    result: Tensor = timm.create_model(f"local-dir:{folder}", pretrained=True).eval()(images)
    return result
