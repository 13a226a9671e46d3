"""A ViT of ours as the plain one that every library has, with the same outputs."""

import dataclasses

import torch.nn.functional as F
from torch import Tensor

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.vit.network import sincos_positions


def plain(a: Architecture) -> Architecture:
    """Return the architecture with a learned position for every token, and with no layer scale."""
    return dataclasses.replace(a, positions="learned", class_position=True, layer_scale=0.0)


def plain_tensors(a: Architecture, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors for `plain(a)`: a position for every token, and each layer scale folded into its layer."""
    converted = dict(tensors)
    if a.depth:
        table = sincos_positions(a)[None] if a.positions == "sincos" else converted["positions"]
        converted["positions"] = F.pad(table, (0, 0, a.tokens - table.shape[1], 0))
    if not a.layer_scale:
        return converted
    for i in range(a.depth):
        block = f"blocks.{i}"
        for layer, name in ((f"{block}.attention.out", "scale1"), (f"{block}.mlp.out", "scale2")):
            scale = converted.pop(f"{block}.{name}")
            converted[f"{layer}.weight"] = converted[f"{layer}.weight"] * scale[:, None]
            converted[f"{layer}.bias"] = converted[f"{layer}.bias"] * scale
    return converted
