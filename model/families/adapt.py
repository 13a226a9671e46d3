"""Stored weights made to fit a network at another resolution, or with another head."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.factory import call_factory
from vitrail.model.families.shapes import tensor_shapes
from vitrail.model.weights.store import Weights


def adapted_tensors(weights: Weights, target: Architecture, new_head: bool) -> Iterator[tuple[str, Tensor]]:
    """Every entry of `target`'s state dict. Weights that came with no head get a zero one."""
    if target.family == "custom":
        wanted = {name: tuple(tensor.shape) for name, tensor in call_factory(target).state_dict().items()}
    else:
        wanted = tensor_shapes(target)
    zero_head = new_head or not weights.has_head
    dropped = ("head.",) * zero_head + ("pre_logits.",) * (weights.card.architecture.pre_logits > target.pre_logits)

    for name, tensor in weights.tensors():
        if name.startswith(dropped):
            continue
        if name == "positions" and target.family != "custom":
            tensor = resize_positions(tensor, weights.card.architecture, target.grid)
        shape = wanted.pop(name, None)
        if shape != tensor.shape:
            has = "no such tensor" if shape is None else f"it as {list(shape)}"
            raise UserError(
                f"{weights.location} holds {name} as {list(tensor.shape)}, "
                f"but {target.name} at {target.resolution} px has {has}."
            )
        yield name, tensor

    for name, shape in wanted.items():
        if not (zero_head and name.startswith("head.")):
            raise UserError(f"{weights.location} lacks the tensor {name}, which {target.name} needs.")
        yield name, torch.full(shape, float(target.head_bias) if name == "head.bias" else 0.0, device="cpu")


def resize_positions(positions: Tensor, source: Architecture, grid: int) -> Tensor:
    """[1, tokens, D] interpolated to grid x grid patches, by the rule that the weights came with."""
    if grid == source.grid:
        return positions
    class_slot, patches = positions.split([source.tokens - source.grid**2, source.grid**2], 1)
    resized = F.interpolate(
        patches.unflatten(1, (source.grid, source.grid)).permute(0, 3, 1, 2),
        size=(grid, grid),
        mode="bilinear" if source.position_resize == "bilinear" else "bicubic",
        align_corners=source.position_resize == "bilinear",
        antialias=source.position_resize == "antialiased",
    )
    return torch.cat([class_slot, resized.flatten(2).mT], 1)
