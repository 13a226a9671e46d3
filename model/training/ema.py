"""Polyak averaging of a network's parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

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

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the network for the length of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, averaged in zip(self._live, self._averages, strict=True):
            original = live.clone()
            live.copy_(averaged)
            averaged.copy_(original)
