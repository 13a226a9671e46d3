"""Layers of someone else's network that take their randomness from each image's own draws.

The draws are dealt before a pass, and stay set for a recomputation.
"""

from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from vitrail.model.families.dropout import dropout, keys_of

_CHANNEL_DROPOUTS = (nn.Dropout1d, nn.Dropout2d, nn.Dropout3d)


class Drop(nn.Module):
    """Dropout of whole branches or of features, with a draw for each."""

    def __init__(self, rate: float, draws: slice, axis: int) -> None:
        super().__init__()
        self.drop_prob, self.draws, self.axis = rate, draws, axis
        self.scales: Tensor | None = None  # [n, draws]

    def deal(self, noise: Tensor | None) -> None:
        """Set the scales for the next pass from the images' noise, [n, all draws]. With None, nothing is dropped."""
        self.scales = None if noise is None else (noise[:, self.draws] >= self.drop_prob) / (1 - self.drop_prob)

    def forward(self, x: Tensor) -> Tensor:
        if self.scales is None:
            return x
        scales = self.scales.repeat_interleave(x.shape[0] // self.scales.shape[0], 0)  # an image's windows share them
        shape = [x.shape[0]] + [1] * (x.ndim - 1)
        shape[self.axis] *= scales.shape[1]
        return x * scales.to(x.dtype).reshape(shape)


@dataclass(frozen=True)
class Site:
    """One of torch's dropout layers, as a pass calls it."""

    layer: Any
    block: nn.Module | None  # the one that all its calls are in
    axes: tuple[int, ...]  # for each call, the axis of its input that runs over the images


class KeyedDropout:
    """Makes one of torch's dropout layers take its masks from each image's own draws.

    It takes over the layer's `forward`. The layer stays, since its owner may read its `p`.
    """

    def __init__(self, site: Site, draws: slice) -> None:
        self.layer, self.axes, self.draws = site.layer, site.axes, draws
        self.keys: Tensor | None = None  # [n, calls, KEYS]
        self.turn = 0
        vars(site.layer)["forward"] = self.forward
        if len(site.axes) > 1 and site.block is not None:
            self._count_within(site.block)

    def deal(self, noise: Tensor | None) -> None:
        """Set the keys for the next pass from the images' noise, [n, all draws]. With None, nothing is dropped."""
        self.keys = None if noise is None else keys_of(noise[:, self.draws])
        self.turn = 0

    def forward(self, x: Tensor) -> Tensor:
        """Return `x` under the mask of this call, which is the layer's `turn`-th in the pass."""
        if self.keys is None or not self.layer.training:
            return x
        keys, axis = self.keys[:, self.turn], self.axes[self.turn]
        if len(self.axes) > 1:
            self.turn = (self.turn + 1) % len(self.axes)
        shared = x.ndim - 2 if isinstance(self.layer, _CHANNEL_DROPOUTS) else 0
        by_image = x.movedim(axis, 0).unflatten(0, (keys.shape[0], -1))  # [n, an image's windows, ...]
        dropped = dropout(by_image, self.layer.p, keys, shared).flatten(0, 1).movedim(0, axis)
        return x.copy_(dropped) if self.layer.inplace else dropped

    def _count_within(self, block: nn.Module) -> None:
        """Reset `turn` whenever the block starts, since a recomputation may stop before the block's last call."""
        forward = block.forward

        def counted(*inputs: Any, **named: Any) -> Any:
            if self.turn:
                self.turn = 0
            return forward(*inputs, **named)

        vars(block)["forward"] = counted


def dropout_sites(network: nn.Module, blocks: list[nn.Module], size: tuple[int, int]) -> list[Site]:
    """Return the dropout layers that can be keyed by image.

    They are found by a pass on two images and one on three: one axis of each of a layer's inputs must grow.
    """
    forwards = [kind.forward for kind in (nn.Dropout, *_CHANNEL_DROPOUTS)]
    layers = [m for m in network.modules() if type(m).forward in forwards and 0 < vars(m)["p"] < 1]
    if not layers:
        return []
    calls_on_two, calls_on_three = (_calls(network, blocks, layers, torch.zeros(n, 3, *size)) for n in (2, 3))
    sites = []
    for layer in layers:
        if not calls_on_two[layer] or len(calls_on_two[layer]) != len(calls_on_three[layer]):
            continue
        axes = [
            _grown(small, large)
            for (_, small), (_, large) in zip(calls_on_two[layer], calls_on_three[layer], strict=True)
        ]
        enclosing_blocks = {block for block, _ in calls_on_two[layer]}
        # In a recomputation, a block that ran twice could not tell its two runs apart.
        is_counted = len(enclosing_blocks) == 1 and all(
            len(calls_on_two.get(block, [0])) == 1 for block in enclosing_blocks
        )
        if is_counted and min(axes) >= 0 and not (isinstance(layer, _CHANNEL_DROPOUTS) and any(axes)):
            sites.append(Site(layer, enclosing_blocks.pop(), tuple(axes)))
    return sites


def _grown(two: torch.Size, three: torch.Size) -> int:
    """Return the one axis that is in proportion to the number of images, or -1."""
    for axis in range(len(two)):
        if three == (*two[:axis], 1.5 * two[axis], *two[axis + 1 :]):
            return axis
    return -1


def _calls(network: nn.Module, blocks: list[nn.Module], layers: list[nn.Module], images: Tensor) -> dict[Any, Any]:
    """Run a pass, and return each layer's and block's calls: the block that was running, and the input's shape."""
    calls: dict[Any, Any] = {module: [] for module in (*blocks, *layers)}
    running: list[nn.Module | None] = [None]

    def enter(module: nn.Module, inputs: tuple[Any, ...], named: dict[str, Any]) -> None:
        running.append(module if module in blocks else running[-1])
        first_tensor = next((x for x in (*inputs, *named.values()) if isinstance(x, Tensor)), images)
        calls[module].append((running[-1], first_tensor.shape))

    def leave(*_: Any) -> None:
        running.pop()

    with ExitStack() as hooks, torch.random.fork_rng(devices=[]), torch.no_grad():
        for module in calls:
            hooks.enter_context(module.register_forward_pre_hook(enter, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(leave))
        network(images)
    return calls
