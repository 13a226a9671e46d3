"""A user's own network, made by a function that is named by its import path."""

import inspect
import pkgutil

import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import Architecture


def call_factory(a: Architecture, seed: int = 0) -> nn.Module:
    """`factory(classes=, resolution=, **args)`, on the CPU, with torch's generator seeded for the call alone."""
    assert a.factory is not None
    try:
        factory = pkgutil.resolve_name(a.factory)
    except (ImportError, AttributeError, SyntaxError) as error:
        raise UserError(
            f"Cannot import the factory {a.factory}: {error}. Install its package, or put its folder on PYTHONPATH."
        ) from None
    arguments = {"classes": a.classes, "resolution": a.resolution, **a.args}
    try:
        signature = inspect.signature(factory)
        signature.bind(**arguments)
    except (TypeError, ValueError) as error:
        raise UserError(f"The factory {a.factory} must take the keywords {', '.join(arguments)}: {error}.") from None
    if "classes" not in signature.parameters:  # so that a card cannot call just any function that has **kwargs
        raise UserError(f"The factory {a.factory} must have a parameter named `classes`.")
    with torch.device("cpu"), torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        network = factory(**arguments)

    if not isinstance(network, nn.Module):
        raise UserError(f"The factory {a.factory} must return a torch.nn.Module, not {type(network).__name__}.")
    head = getattr(network, "head", None)
    if not isinstance(head, nn.Linear):
        raise UserError(f"The network of {a.factory} needs a `head`: the torch.nn.Linear that makes the logits.")
    if head.out_features != a.classes:
        raise UserError(f"The `head` of {a.factory} has {head.out_features} outputs, but `classes` was {a.classes}.")
    if not isinstance(getattr(network, "blocks", nn.ModuleList()), nn.ModuleList | nn.Sequential):
        raise UserError(f"The `blocks` of {a.factory} must be a torch.nn.ModuleList or Sequential, or be left out.")
    return network


def measure(a: Architecture) -> tuple[int, int, int]:
    """Parameters, and an image's multiply-adds and stored activations, from a trial pass that checks the protocol."""
    network = call_factory(a).eval()
    images = torch.zeros(2, 3, a.resolution, a.resolution)
    features: list[Tensor] = []
    network.get_submodule("head").register_forward_pre_hook(lambda _, inputs: features.append(inputs[0]))
    weights = {parameter.untyped_storage().data_ptr() for parameter in network.parameters()}
    stored: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        if (address := tensor.untyped_storage().data_ptr()) not in weights:
            stored[address] = tensor.untyped_storage().nbytes() // tensor.element_size()
        return tensor

    counter = FlopCounterMode(display=False)
    hooks = torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor)
    with torch.enable_grad(), hooks, sdpa_kernel(SDPBackend.MATH), counter:  # the counter misses fused CPU attention
        try:
            logits = network(images)
        except Exception as error:
            raise UserError(f"The network of {a.factory} fails on images {list(images.shape)}: {error!r}") from None

    if not isinstance(logits, Tensor) or logits.shape != (2, a.classes):
        found = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
        raise UserError(f"The network of {a.factory} must return logits [2, {a.classes}] for 2 images, not {found}.")
    if len(features) != 1 or features[0].ndim != 2:
        raise UserError(f"The network of {a.factory} must call its `head` once, on features [images, width].")
    trained = {name: parameter for name, parameter in network.named_parameters() if parameter.requires_grad}
    if not logits.requires_grad:
        raise UserError(f"The network of {a.factory} has nothing to train: its logits do not require a gradient.")
    gradients = torch.autograd.grad(logits.sum(), list(trained.values()), allow_unused=True)
    if unused := [name for name, gradient in zip(trained, gradients, strict=True) if gradient is None]:
        raise UserError(
            f"The network of {a.factory} does not use its parameter {unused[0]}, so workers would wait for its "
            "gradient. Remove it, or set its requires_grad to False."
        )
    parameters = sum(parameter.numel() for parameter in network.parameters())
    return parameters, counter.get_total_flops() // 4, sum(stored.values()) // 2
