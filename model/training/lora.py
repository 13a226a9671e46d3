"""LoRA (Hu et al., 2021) on the linear and convolutional layers of any network.

A layer's two factors are parameters of that layer. So it keeps its class and its names, and FSDP splits them with it.
"""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from vitrail.model.training.tuning import Lora
from vitrail.pipeline import rng

DOWN, UP = "lora_down_weight", "lora_up_weight"  # A [rank, inputs] and B [outputs, rank]


def layers_in(modules: Iterable[nn.Module]) -> list[nn.Linear | nn.Conv2d]:
    """Return the layers that can take an adapter: linear ones, and convolutions that mix all their channels."""
    inside = dict.fromkeys(module for outer in modules for module in outer.modules())
    return [
        each for each in inside if isinstance(each, nn.Linear) or (isinstance(each, nn.Conv2d) and each.groups == 1)
    ]


def attach(layer: nn.Linear | nn.Conv2d, settings: Lora) -> None:
    """Give a layer its factors, which are yet to be filled, and make its output include them."""
    outputs, inputs = len(layer.weight), layer.weight[0].numel()
    layer.register_parameter(DOWN, nn.Parameter(layer.weight.new_zeros(settings.rank, inputs)))
    layer.register_parameter(UP, nn.Parameter(layer.weight.new_zeros(outputs, settings.rank)))
    if type(layer).forward is nn.Linear.forward:
        layer.register_forward_hook(functools.partial(_add_low_rank, settings.scale))
    else:  # a convolution may pad or standardise its kernel in its own way, so it is given the merged one
        vars(layer)["forward"] = functools.partial(_with_merged_weight, layer, layer.forward, settings.scale)


def initial_tensors(network: nn.Module, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield each factor's first value, as peft draws them: A is uniform within 1 / sqrt(inputs), and B is zero."""
    for name, parameter in network.named_parameters():
        if name.endswith(UP):
            yield name, torch.zeros(parameter.shape, device="cpu")
        elif name.endswith(DOWN):
            generator, bound = (
                torch.Generator().manual_seed(int(rng.key(seed, name))),
                1 / math.sqrt(parameter.shape[1]),
            )
            yield name, torch.empty(parameter.shape, device="cpu").uniform_(-bound, bound, generator=generator)


def merged(tensors: dict[str, Tensor], settings: Lora) -> dict[str, Tensor]:
    """Return a whole state dictionary without its factors, and with their products added to the weights."""
    result = {name: tensor for name, tensor in tensors.items() if not name.endswith((DOWN, UP))}
    for layer in (name.removesuffix(DOWN) for name in tensors if name.endswith(DOWN)):
        result[f"{layer}weight"] = _merge(
            tensors[f"{layer}weight"], tensors[layer + DOWN], tensors[layer + UP], settings.scale
        )
    return result


def _merge(weight: Tensor, down: Tensor, up: Tensor, scale: float) -> Tensor:
    return weight + scale * (up @ down).view_as(weight)


def _add_low_rank(scale: float, layer: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
    reduced = functional.linear(inputs[0], layer.lora_down_weight)
    # One fused product adds the update, which spares two passes over the output.
    summed = torch.addmm(output.flatten(0, -2), reduced.flatten(0, -2), layer.lora_up_weight.T, alpha=scale)
    return summed.view(output.shape)


def _with_merged_weight(layer: Any, forward: Callable[..., Tensor], scale: float, *inputs: Any) -> Tensor:
    vars(layer)["weight"] = _merge(layer.weight, layer.lora_down_weight, layer.lora_up_weight, scale)
    try:
        return forward(*inputs)
    finally:
        del vars(layer)["weight"]
