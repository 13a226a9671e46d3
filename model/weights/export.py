"""Weights written as a folder that transformers, timm or an ONNX runtime loads."""

import dataclasses
import importlib
import json
import logging
import shutil
import tempfile
from pathlib import Path

import torch

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.model.families import FAMILIES
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.networks import adapted_tensors, assemble
from vitrail.model.families.vit.plain import plain, plain_tensors
from vitrail.model.weights.card import Card
from vitrail.model.weights.formats import files, onnx, timm, transformers
from vitrail.model.weights.formats.layout import NUMERICS
from vitrail.model.weights.store import CARD_FILE, TENSOR_FILE, Weights

log = logging.getLogger(__name__)

_TRANSLATIONS = {"transformers": transformers.write, "timm": timm.write}


def export(weights: Weights, folder: str, form: str | None = None) -> None:
    """By default a library's model goes back to that library, and one of ours to transformers."""
    a = weights.card.architecture
    library = FAMILIES[a.family].library
    form = form or library or "transformers"
    is_source = folder in (
        weights.location,
        weights.location.rpartition("/")[0] * weights.location.endswith(".safetensors"),
    )
    if form != "onnx" and (is_source or CARD_FILE in storage.names(folder)):
        raise UserError(f"{folder} holds weights that the export would overwrite. Give another folder.")
    if form != "onnx" and not library:
        _translate(weights, folder, form)
        return
    if form not in ("onnx", library):
        raise UserError(f"The {form} format cannot hold {a.name}. Use --format {library} or --format onnx.")

    card = dataclasses.replace(weights.card, architecture=dataclasses.replace(a, dropout=0.0, stochastic_depth=0.0))
    backbone = assemble(card.architecture, adapted_tensors(weights, card.architecture, new_head=False)).eval()
    with tempfile.TemporaryDirectory() as draft:
        if form == "onnx":
            onnx.write(backbone, card, Path(draft))
        else:
            _give_back(backbone, card, Path(draft), form)
        for file in sorted(Path(draft).iterdir()):
            with storage.staged(storage.join(folder, file.name)) as place:
                shutil.copyfile(file, place)


@torch.no_grad()
def _give_back(backbone: Backbone, card: Card, folder: Path, library: str) -> None:
    """The library writes its own files, and must make our outputs of them: a factory may have changed its model."""
    a, writer = card.architecture, importlib.import_module(f"{__package__}.formats.{library}_models")
    images = torch.randn(1, 3, a.resolution, a.resolution, generator=torch.Generator().manual_seed(0))
    ours = backbone(images)
    writer.write(backbone, card, folder)
    try:
        if (theirs := writer.outputs(folder, images)) is not None:
            torch.testing.assert_close(theirs, ours, atol=1e-4 * max(1, ours.abs().max().item()), rtol=0)
    except (AssertionError, RuntimeError, TypeError, ValueError) as error:
        reason = " ".join(str(error).split())[:300]
        raise UserError(f"{library} would not give this network's logits: {reason} Use --format onnx.") from None


def _translate(weights: Weights, folder: str, library: str) -> None:
    """One of our networks, as the library's model that does the same."""
    a = weights.card.architecture
    card = dataclasses.replace(weights.card, architecture=plain(a))
    layout, configs = _TRANSLATIONS[library](card)

    # Both libraries fix their epsilons, at our defaults, but for that of transformers' LayerNorm.
    fixed = [key for key in NUMERICS if (library, key) != ("transformers", "layer_norm_eps")]
    if changed := [key for key in fixed if getattr(a, key) != getattr(Architecture, key)]:
        changes = ", ".join(f"{key} {getattr(Architecture, key):g} for {getattr(a, key):g}" for key in changed)
        log.warning(f"{library} fixes its epsilons, so its logits will differ slightly: it has {changes}.")

    if a != plain(a):
        log.info("It is written as a plain ViT with the same outputs: a table of positions, and no layer scales.")
    tensors = plain_tensors(a, dict(weights.tensors()))
    parts = (zip(keys, tensors[name].chunk(len(keys)), strict=True) for name, keys in layout.items())
    stored = {key: part for pairs in parts for key, part in pairs}
    if "head.fc.weight" in stored:  # the head of timm's BiT is a 1x1 convolution
        stored["head.fc.weight"] = stored["head.fc.weight"][:, :, None, None]
    files.write_tensors(storage.join(folder, TENSOR_FILE), stored)
    for name, config in configs.items():
        storage.write(storage.join(folder, name), json.dumps(config, indent=2).encode() + b"\n")
