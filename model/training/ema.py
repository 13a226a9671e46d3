"""Polyak averaging of a network's parameters."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager

import torch
from torch import Tensor, nn

from vitrail.model.training.sharding import local


class MovingAverage:
    """An exponential moving average, corrected as Adam's moments are so that the starting weights have no share."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._decay = decay
        self.tensors = {name: live.detach().clone() for name, live in parameters.items()}
        self._live = [local(live.detach()) for live in parameters.values()]
        self._averages = [local(average) for average in self.tensors.values()]

    def update(self, step: int) -> None:
        """Move the average towards the current parameters, after the step of this number, counted from 1."""
        torch._foreach_lerp_(self._averages, self._live, (1 - self._decay) / (1 - self._decay**step))

    def applied(self) -> AbstractContextManager[None]:
        """Put the average in the network for the length of a block."""
        return swapped(self._live, self._averages)


@contextmanager
def swapped(first: Sequence[Tensor], second: Sequence[Tensor]) -> Iterator[None]:
    """Exchange the values of two lists of tensors for the length of the block."""

    def swap() -> None:
        for one, other in zip(first, second, strict=True):
            original = one.clone()
            one.copy_(other)
            other.copy_(original)

    swap()
    try:
        yield
    finally:
        swap()


def local_state(module: nn.Module) -> list[Tensor]:
    """Return this worker's part of each of a module's stored tensors. One that has several names comes once."""
    return [local(tensor.detach()) for tensor in dict.fromkeys(module.state_dict(keep_vars=True).values())]
