"""A ViT of ours as the plain one that every library has, with the same outputs."""

import dataclasses

import torch.nn.functional as F
from torch import Tensor

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.vit.network import sincos_positions


def plain(a: Architecture) -> Architecture:
    return dataclasses.replace(a, positions="learned", class_position=True, layer_scale=0.0)


def plain_tensors(a: Architecture, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Every token gets a row in a table of positions, and each layer scale goes into the layer before it."""
    found = dict(tensors)
    if a.depth:
        table = sincos_positions(a)[None] if a.positions == "sincos" else found["positions"]
        found["positions"] = F.pad(table, (0, 0, a.tokens - table.shape[1], 0))
    for block in (f"blocks.{i}" for i in range(a.depth) if a.layer_scale):
        for layer, name in ((f"{block}.attention.out", "scale1"), (f"{block}.mlp.out", "scale2")):
            scale = found.pop(f"{block}.{name}")
            found[f"{layer}.weight"] = found[f"{layer}.weight"] * scale[:, None]
            found[f"{layer}.bias"] = found[f"{layer}.bias"] * scale
    return found
