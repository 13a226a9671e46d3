"""Weights written as a folder that transformers, timm or an ONNX runtime loads."""

import dataclasses
import importlib
import json
import logging
import tempfile
from pathlib import Path
from types import ModuleType

import torch
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.families import FAMILIES
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.networks import assemble
from vitrail.model.families.vit.plain import plain, plain_tensors
from vitrail.model.weights import destination, probe
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats import files, onnx, timm, transformers
from vitrail.model.weights.formats.layout import NUMERICS
from vitrail.model.weights.store import CARD_FILE, TENSOR_FILE, Weights
from vitrail.model.weights.text import load_text_tower, text_side_of
from vitrail.model.weights.text_side import TextSide

log = logging.getLogger(__name__)

_TRANSLATIONS = {"transformers": transformers.write, "timm": timm.write}
_TOLERANCE = 1e-4  # as a share of the largest logit
_TOLERANCE_WITH_OTHER_EPSILONS = 2e-3  # less than two ways of resizing an image make


def export(weights: Weights, folder: str, form: str | None = None, backbone_only: bool = False) -> None:
    """Write `weights` into `folder`. By default a library's model goes back to that library, and ours to transformers.

    What is written gives the same outputs as the weights. With `backbone_only`, those are the features.
    """
    source = weights.card.architecture
    library = FAMILIES[source.family].library
    form = form or library or ("timm" if source.family == "hybrid" else "transformers")  # which has no hybrids
    is_source = folder == weights.location or (
        weights.location.endswith(".safetensors") and folder == weights.location.rpartition("/")[0]
    )
    if form != "onnx" and (is_source or CARD_FILE in storage.names(folder)):
        raise UserError(f"{folder} holds weights that the export would overwrite. Give another folder.")
    if library and form not in ("onnx", library):
        raise UserError(f"The {form} format cannot hold {source.name}. Use --format {library} or --format onnx.")

    side = None if backbone_only else _text_side(weights)
    a = _exported_architecture(source, form, backbone_only)
    card = dataclasses.replace(weights.card, architecture=a)
    backbone = assemble(a, weights.adapted_to(a, new_head=False)).eval()
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch)
        if form == "onnx":
            onnx.write(backbone, card, draft)
        else:
            images = torch.randn(1, 3, *a.size, generator=torch.Generator().manual_seed(0))
            with torch.no_grad():
                ours = backbone(images)
                if library:
                    _library_models(form).write(backbone, card, draft)
                else:
                    _translate(backbone.state_dict(), card, draft, form)
                _check_read_back(draft, form, a, backbone.own_channels(images), ours)
                if side and form == "transformers":
                    from vitrail.model.weights.formats.transformers_pairs import add_text_side

                    add_text_side(draft, side, load_text_tower(weights, side), images, ours)
        if side and form != "transformers":
            log.info("The %s format holds only the image tower.", form)
        destination.publish(draft, folder)


def _text_side(weights: Weights) -> TextSide | None:
    try:
        return text_side_of(weights)
    except UserError as error:
        raise UserError(f"{error} For the image tower alone, give --backbone-only.") from None


def _exported_architecture(source: Architecture, form: str, backbone_only: bool) -> Architecture:
    a = dataclasses.replace(source, dropout=0.0, stochastic_depth=0.0)
    has_pooler = form == "transformers" and a.depth > 0  # it holds a ViT's pre-logits layer, but takes no head
    keeps_pre_logits = form == "onnx" or (has_pooler and (backbone_only or not a.classes))
    if a.pre_logits and not keeps_pre_logits and not backbone_only:
        raise UserError(
            f"{a.name} has a pre-logits layer, which {form}'s classifiers lack. Use --format onnx for the whole "
            "network, or --backbone-only for the network without its classifier."
        )
    if backbone_only:
        return dataclasses.replace(a, classes=0, pre_logits=a.pre_logits and keeps_pre_logits)
    return a


def _library_models(library: str) -> ModuleType:
    return importlib.import_module(f"{__package__}.formats.{library}_models")


def _check_read_back(folder: Path, library: str, a: Architecture, images: Tensor, ours: Tensor) -> None:
    """Have the library load the export, and raise unless it gives our outputs: a factory may have changed its model."""
    # Both libraries fix their epsilons, at our defaults, but for that of transformers' LayerNorm.
    fixed = [key for key in NUMERICS if (library, key) != ("transformers", "layer_norm_eps")]
    has_other_epsilons = any(getattr(a, key) != getattr(Architecture, key) for key in fixed)
    tolerance = _TOLERANCE_WITH_OTHER_EPSILONS if has_other_epsilons else _TOLERANCE
    try:
        theirs = _library_models(library).outputs(folder, images)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{library} would not give this network's logits: {reason} Use --format onnx.") from None
    if theirs is not None and (difference := probe.describe_difference(ours, theirs, tolerance)):
        raise UserError(f"{library} would not give this network's logits: they {difference}. Use --format onnx.")


def _translate(tensors: dict[str, Tensor], card: Card, folder: Path, library: str) -> None:
    """Write one of our networks as the library's model that does the same."""
    a = card.architecture
    layout, configs = _TRANSLATIONS[library](dataclasses.replace(card, architecture=plain(a)))
    if a != plain(a):
        log.info("It is written as a plain ViT with the same outputs: a table of positions, and no layer scales.")
    tensors = plain_tensors(a, tensors)
    stored: dict[str, Tensor] = {}
    for name, keys in layout.items():
        stored.update(zip(keys, tensors[name].chunk(len(keys)), strict=True))
    if "head.fc.weight" in stored:  # the head of timm's BiT is a 1x1 convolution
        stored["head.fc.weight"] = stored["head.fc.weight"][:, :, None, None]
    files.write_tensors(str(folder / TENSOR_FILE), stored)
    for name, config in configs.items():
        (folder / name).write_text(json.dumps(config, indent=2) + "\n", "utf-8")
