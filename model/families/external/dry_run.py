"""Learns about someone else's network by running one training pass on two images, on the CPU."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from vitrail.model.families.architecture import Architecture, Sizes

if TYPE_CHECKING:
    from vitrail.model.families.external.foreign import Foreign


@dataclass(frozen=True)
class DryRun:
    """The findings of a trial pass. Modules and parameters are given by name."""

    sizes: Sizes
    blocks: tuple[str, ...]  # those that are called, which is how FSDP learns to gather them
    unused: tuple[str, ...]  # trainable parameters that get no gradient
    random: tuple[str, ...]  # modules that draw from torch's generator in training
    always_random: bool  # whether they do so in evaluation too
    by_place: bool  # whether an image's keyed masks depend on its place in the pass


_DONE: dict[Architecture, DryRun] = {}


def try_out(backbone: "Foreign") -> DryRun:
    """Run the network on two images, and return what that shows. A library's network is tried once a process."""
    a = backbone.architecture
    if backbone.is_users or a not in _DONE:
        with trying(backbone):
            _DONE[a] = _run(backbone)
    return _DONE[a]


@contextmanager
def trying(backbone: "Foreign") -> Iterator[None]:
    """Put the network in training mode, for passes that change neither its statistics nor torch's generator."""
    kept_statistics = backbone.keeps_statistics
    backbone.keeps_statistics = True
    with torch.random.fork_rng(devices=[]), torch.enable_grad():
        backbone.train()
        yield
    backbone.keeps_statistics = kept_statistics


def _run(backbone: "Foreign") -> DryRun:
    a, network = backbone.architecture, backbone.network
    images = torch.randn(2, 3, *a.size, generator=torch.Generator().manual_seed(0))
    watch = _Watch(network)
    with watch.watching():
        logits = backbone(images)
    returned = list(logits.shape) if isinstance(logits, Tensor) else type(logits).__name__
    expected = [2, a.classes or returned[-1]]
    a.require(returned == expected, f"the network must return logits {expected} for 2 images, not {returned}")
    a.require(logits.requires_grad, "the network has nothing to train: its logits do not require a gradient")
    used_parameters = _leaves(logits)
    del logits

    for module in watch.random:
        module.training = False
    before = torch.get_rng_state()
    with torch.no_grad():
        features, _ = backbone.outputs(images)
    a.require(features.ndim == 2, "it must call its `head` once, on features [images, width]")
    always_random = not torch.equal(before, torch.get_rng_state())

    names = {module: name for name, module in network.named_modules()}
    blocks = [block for block in backbone.blocks if block in watch.called]
    has_keyed_layers = backbone.is_users and backbone.noise_draws > 0
    return DryRun(
        sizes=Sizes(sum(map(Tensor.numel, network.parameters())), features.shape[1], backbone.patch_size),
        blocks=tuple(names[block] for block in blocks),
        unused=tuple(name for name, p in network.named_parameters() if p.requires_grad and p not in used_parameters),
        random=tuple(names[module] for module in watch.random),
        always_random=always_random,
        by_place=has_keyed_layers and not always_random and _is_by_place(backbone, images),
    )


@torch.no_grad()
def _is_by_place(backbone: "Foreign", images: Tensor) -> bool:
    """Return whether swapping two images, with their noise, changes their features.

    Keyed layers take each image's rows to lie together, which a network may not keep to.
    """
    noise = torch.rand(len(images), backbone.noise_draws, generator=torch.Generator().manual_seed(0))
    features, swapped = backbone.outputs(images, noise)[0], backbone.outputs(images.flip(0), noise.flip(0))[0]
    return bool((features - swapped.flip(0)).norm() > 1e-4 * features.norm())


class _Watch:
    """Records which modules are called, and which draw random numbers themselves."""

    def __init__(self, network: nn.Module) -> None:
        self._network = network
        self._running: list[nn.Module] = []
        self._state = torch.get_rng_state()
        self.called: set[nn.Module] = set()
        self.random: list[nn.Module] = []

    @contextmanager
    def watching(self) -> Iterator[None]:
        with ExitStack() as hooks:
            for module in self._network.modules():
                hooks.enter_context(module.register_forward_pre_hook(self._enter))
                hooks.enter_context(module.register_forward_hook(self._leave))
            yield

    def _enter(self, module: nn.Module, *_: Any) -> None:
        self._note_draws()
        self._running.append(module)
        self.called.add(module)

    def _leave(self, module: nn.Module, *_: Any) -> None:
        self._note_draws()
        self._running.pop()

    def _note_draws(self) -> None:
        before, self._state = self._state, torch.get_rng_state()
        if self._running and not torch.equal(before, self._state) and self._running[-1] not in self.random:
            self.random.append(self._running[-1])


def _leaves(output: Tensor) -> set[Tensor]:
    """Return the parameters that an output depends on, by walking its autograd graph."""
    nodes: list[Any] = [output.grad_fn]
    seen = {None, *nodes}
    for node in nodes:
        fresh = {before for before, _ in node.next_functions} - seen
        seen |= fresh
        nodes += fresh
    return {node.variable for node in nodes if hasattr(node, "variable")}
