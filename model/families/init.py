"""A new network's tensors, as the paper's authors initialise them.

Each is drawn from its own generator, keyed by the seed and its name. So a worker that keeps only a shard of each never
holds the whole network, and the result does not depend on how it is sharded.
"""

import hashlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.factory import call_factory
from vitrail.model.families.shapes import tensor_shapes


def initial_tensors(architecture: Architecture, seed: int) -> Iterator[tuple[str, Tensor]]:
    """Every entry of the state dict, on the CPU. A factory initialises its own network."""
    if architecture.family == "custom":
        for name, tensor in call_factory(architecture, _key(seed, "")).state_dict().items():
            biased = name == "head.bias" and architecture.head_bias
            yield name, torch.full_like(tensor, architecture.head_bias) if biased else tensor
    else:
        for name, shape in tensor_shapes(architecture).items():
            generator = torch.Generator().manual_seed(_key(seed, name))
            yield name, _fill(torch.empty(shape, device="cpu"), name, architecture, generator)


def _key(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:8])


def _fill(tensor: Tensor, name: str, architecture: Architecture, generator: torch.Generator) -> Tensor:
    if name == "head.bias":
        return tensor.fill_(architecture.head_bias)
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
