"""From an architecture to a module, and the tensors that fill it: new ones, or stored ones made to fit."""

import hashlib
import math
import pkgutil
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from vitrail.errors import UserError
from vitrail.model.families import FAMILIES
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone


def build(a: Architecture, seed: int = 0) -> Backbone:
    """Return the architecture's backbone.

    One of ours is on the meta device, with its tensors yet to be filled. Anyone else's is on the CPU, drawn from
    `seed`.
    """
    with torch.device("meta"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        backbone: Backbone = pkgutil.resolve_name(FAMILIES[a.family].backbone)(a)
    return backbone


def assemble(a: Architecture, tensors: Iterable[tuple[str, Tensor]]) -> Backbone:
    """Return the whole network on the CPU, made of `tensors`."""
    backbone = build(a)
    backbone.network.load_state_dict(dict(tensors), assign=next(backbone.parameters()).is_meta)  # assigning unties
    return backbone


def adapt_tensors(
    tensors: Iterable[tuple[str, Tensor]], source: Architecture, target: Architecture, new_head: bool, location: str
) -> Iterator[tuple[str, Tensor]]:
    """Yield every entry of `target`'s state dict, from the tensors of `source`. A new head is zero."""
    backbone = build(target)
    missing_shapes = {name: tensor.shape for name, tensor in backbone.network.state_dict().items()}
    head = backbone.head_names() if new_head else set()
    growing = backbone.head_names() if not new_head and target.classes > source.classes > 0 else set()
    for name, tensor in backbone.adapt_state_dict(tensors, source):
        if name in head:
            continue
        if name in growing:
            tensor = _with_rows(tensor, target.classes)
        shape = missing_shapes.pop(name, None)
        if shape != tensor.shape:
            has = "no such tensor" if shape is None else f"it as {list(shape)}"
            holds = f"{location} holds {name} as {list(tensor.shape)}"
            raise UserError(f"{holds}, but {target.name} at {target.pixels} has {has}.")
        yield name, tensor

    for name, shape in missing_shapes.items():
        if name not in head:
            raise UserError(f"{location} lacks the tensor {name}, which {target.name} needs.")
        yield name, torch.full(shape, float(target.head_bias) if name.endswith("bias") else 0.0, device="cpu")


def _with_rows(tensor: Tensor, classes: int) -> Tensor:
    """Return a head's tensor with rows for more classes. They start as the mean class, which is never the best."""
    return torch.cat([tensor, tensor.mean(0, keepdim=True).expand(classes - len(tensor), *tensor.shape[1:])])


def initial_tensors(architecture: Architecture, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Yield every entry of a new network's state dict, on the CPU. Someone else's network comes initialised.

    Ours are drawn as the paper's authors do, each from a generator keyed by the seed and its name. So a worker that
    keeps only a shard of each never holds the whole network, and the result does not depend on how it is sharded.
    """
    backbone = build(architecture, _key(seed, ""))
    biases = {name for name in backbone.head_names() if name.endswith("bias") and architecture.head_bias}
    for name, tensor in backbone.network.state_dict().items():
        if name in biases:
            tensor = torch.full(tensor.shape, float(architecture.head_bias), device="cpu")
        elif tensor.is_meta and name.endswith((".scale1", ".scale2")):
            tensor = torch.full(tensor.shape, float(architecture.layer_scale), device="cpu")
        elif tensor.is_meta:
            tensor = initial_tensor(name, tensor.shape, seed)
        yield name, tensor


def initial_tensor(name: str, shape: torch.Size, seed: int) -> Tensor:
    """Return the starting value of one of our networks' tensors, which its name, shape and the seed decide."""
    return _fill(torch.empty(shape, device="cpu"), name, torch.Generator().manual_seed(_key(seed, name)))


def _key(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8])


def _fill(tensor: Tensor, name: str, generator: torch.Generator) -> Tensor:
    if name == "positions":
        return tensor.normal_(0, 0.02, generator=generator)
    if name in ("class_token", "head.weight") or name.endswith(".bias"):
        return tensor.zero_()
    if tensor.ndim == 1:  # a norm's scale; each unit of a hybrid's stem starts as its shortcut
        return tensor.fill_(0 if name.startswith("stem.") and name.endswith(".norm3.weight") else 1)
    fan_out, fan_in = tensor.shape[0], math.prod(tensor.shape[1:])
    if ".attention." in name or ".mlp." in name:  # Xavier uniform, with q, k and v each a layer of its own
        bound = math.sqrt(6 / (fan_in + (fan_out // 3 if ".qkv." in name else fan_out)))
        return tensor.uniform_(-bound, bound, generator=generator)
    return tensor.normal_(0, fan_in**-0.5, generator=generator)  # LeCun normal
