"""Weights written as a folder that transformers or timm loads."""

import dataclasses
import json
import logging

import torch.nn.functional as F

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.vit.network import sincos_positions
from vitrail.model.weights.formats import files, timm, transformers
from vitrail.model.weights.formats.layout import NUMERICS
from vitrail.model.weights.store import CARD_FILE, TENSOR_FILE, Weights

log = logging.getLogger(__name__)

_WRITERS = {"transformers": transformers.write, "timm": timm.write}


def export(weights: Weights, folder: str, library: str) -> None:
    a = weights.card.architecture
    if a.factory:
        raise UserError(f"The {library} format cannot hold your own network {a.name}. Use vitrail.model.load.")
    file = storage.join(folder, TENSOR_FILE)
    if weights.location in (folder, file) or CARD_FILE in storage.names(folder):
        raise UserError(f"{folder} holds weights that the export would overwrite. Give another folder.")
    card = dataclasses.replace(weights.card, architecture=dataclasses.replace(a, positions="learned"))
    layout, configs = _WRITERS[library](card)

    # Both libraries fix their epsilons, at our defaults, but for that of transformers' LayerNorm.
    fixed = [key for key in NUMERICS if (library, key) != ("transformers", "layer_norm_eps")]
    if changed := [key for key in fixed if getattr(a, key) != getattr(Architecture, key)]:
        changes = ", ".join(f"{key} {getattr(Architecture, key):g} for {getattr(a, key):g}" for key in changed)
        log.warning(f"{library} fixes its epsilons, so its logits will differ slightly: it has {changes}.")

    tensors = dict(weights.tensors())
    if a.positions == "sincos":
        log.info("The sine-cosine positions are written as a table.")
        tensors["positions"] = F.pad(sincos_positions(a), (0, 0, a.tokens - a.grid**2, 0))[None]
    parts = (zip(keys, tensors[name].chunk(len(keys)), strict=True) for name, keys in layout.items())
    stored = {key: part for pairs in parts for key, part in pairs}
    if "head.fc.weight" in stored:  # the head of timm's BiT is a 1x1 convolution
        stored["head.fc.weight"] = stored["head.fc.weight"][:, :, None, None]
    files.write_tensors(file, stored)
    for name, config in configs.items():
        storage.write(storage.join(folder, name), json.dumps(config, indent=2).encode() + b"\n")
