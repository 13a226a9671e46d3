"""From an architecture to a module.

Every network, ours or a user's, maps images [n, 3, H, W] to logits [n, classes]. Its `head` is an `nn.Linear` that is
called once, on the features. Its optional `blocks`, an `nn.ModuleList`, are the units of compilation, sharding,
activation checkpointing and layer-wise decay.
"""

from collections.abc import Iterable

import torch
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.factory import call_factory
from vitrail.model.families.resnet import BigTransferResNet
from vitrail.model.families.vit import VisionTransformer


def build(architecture: Architecture) -> nn.Module:
    """The network on the default device, with its tensors still to be filled. A factory's is always on the CPU."""
    if architecture.family == "custom":
        return call_factory(architecture)
    return BigTransferResNet(architecture) if architecture.family == "resnet" else VisionTransformer(architecture)


def assemble(architecture: Architecture, tensors: Iterable[tuple[str, Tensor]]) -> nn.Module:
    """The whole network on the CPU, made of `tensors`."""
    with torch.device("meta"):
        network = build(architecture)
    network.load_state_dict(dict(tensors), assign=architecture.family != "custom")  # assigning would untie weights
    return network


def layer_depths(network: nn.Module) -> dict[str, int]:
    """Each parameter's depth: 0 before the blocks, i + 1 in block i, and len(blocks) + 1 after them."""
    last = len(getattr(network, "blocks", ())) + 1
    depths, past_blocks = {}, False
    for name, _ in network.named_parameters():  # in the order of their definition
        first, _, rest = name.partition(".")
        if first == "blocks":
            depths[name], past_blocks = int(rest.partition(".")[0]) + 1, True
        else:
            depths[name] = last if past_blocks or first == "head" else 0
    return depths
