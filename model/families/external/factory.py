"""A user's own network, made by a function that is named by its import path."""

import inspect
import pkgutil
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import Architecture, Cost
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.networks import build


class Factory(Backbone):
    def __init__(self, a: Architecture) -> None:
        super().__init__(a)
        self.wrapped = call_factory(a)
        vars(self).update(head=self.wrapped.head, blocks=getattr(self.wrapped, "blocks", ()))  # unregistered

    @property
    def network(self) -> nn.Module:
        return self.wrapped

    def outputs(self, images: Tensor, noise: Tensor | None = None) -> tuple[Tensor, Tensor]:
        seen: list[Tensor] = []
        with self.head.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
            logits = self.wrapped(images)
        if len(seen) != 1 or seen[0].ndim != 2:
            raise UserError("It must call its `head` once, on features [images, width].")
        return seen[0], logits


def call_factory(a: Architecture) -> nn.Module:
    """`factory(classes=, resolution=, **args)`, on the CPU."""
    arguments = {"classes": a.classes, "resolution": a.resolution, **a.args}
    try:
        factory = pkgutil.resolve_name(str(a.factory))
    except (ImportError, AttributeError, SyntaxError) as error:
        remedy = "Install its package, or put its folder on PYTHONPATH."
        raise UserError(f"Cannot import the factory {a.factory}: {error}. {remedy}") from None
    try:
        (signature := inspect.signature(factory)).bind(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"The factory {a.factory} must take the keywords {', '.join(arguments)}: {error}.") from None
    # So that a card cannot call just any function that has **kwargs.
    a.require("classes" in signature.parameters, "the factory must have a parameter named `classes`")
    with torch.device("cpu"):
        network: nn.Module = factory(**arguments)
    a.require(isinstance(network, nn.Module), f"it must return a torch.nn.Module, not {type(network).__name__}")
    head: Any = getattr(network, "head", None)
    a.require(isinstance(head, nn.Linear), "the network needs a `head`: the torch.nn.Linear that makes the logits")
    a.require(head.out_features == a.classes, f"`head` has {head.out_features} outputs, but `classes` was {a.classes}")
    is_listed = isinstance(getattr(network, "blocks", nn.ModuleList()), nn.ModuleList | nn.Sequential)
    a.require(is_listed, "`blocks` must be a torch.nn.ModuleList or Sequential, or be left out")
    return network


def measure(a: Architecture) -> Cost:
    """From a trial pass, which also checks the protocol."""
    backbone, images = build(a).eval(), torch.zeros(2, 3, a.resolution, a.resolution)
    weights = {parameter.untyped_storage().data_ptr() for parameter in backbone.parameters()}
    stored: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            stored[address] = tensor.untyped_storage().nbytes() // tensor.element_size()
        return tensor

    counter = FlopCounterMode(display=False)
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with torch.enable_grad(), hooks, sdpa_kernel(SDPBackend.MATH), counter:  # the counter misses fused CPU attention
        try:
            logits = backbone(images)
        except Exception as error:
            raise UserError(f"The network of {a.factory} fails on images {list(images.shape)}: {error!r}") from None
    found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    a.require(found == [2, a.classes], f"the network must return logits [2, {a.classes}] for 2 images, not {found}")
    a.require(logits.requires_grad, "the network has nothing to train: its logits do not require a gradient")
    logits.sum().backward()
    for name, parameter in backbone.network.named_parameters():
        problem = f"the network does not use its parameter {name}. Remove it, or set its requires_grad to False"
        a.require(parameter.grad is not None or not parameter.requires_grad, problem)  # workers would wait for it
    macs, values = counter.get_total_flops() // 4, sum(stored.values()) // 2
    matrices = sum(map(Tensor.numel, backbone.block_matrices()))
    return Cost(sum(parameter.numel() for parameter in backbone.parameters()), macs, macs, values, values, matrices)
