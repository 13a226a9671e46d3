"""Polyak averaging of a network's parameters."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor


class MovingAverage:
    """An exponential moving average, corrected as Adam's moments are so that the starting weights have no share."""

    def __init__(self, parameters: Mapping[str, Tensor], decay: float) -> None:
        self._live = [parameter.detach() for parameter in parameters.values()]
        self._decay = decay
        self.tensors = {name: live.clone() for name, live in zip(parameters, self._live, strict=True)}

    def update(self, step: int) -> None:
        for kind in {type(live) for live in self._live}:  # sharded parameters and whole buffers cannot share a kernel
            pairs = [pair for pair in zip(self.tensors.values(), self._live, strict=True) if type(pair[1]) is kind]
            averages, lives = zip(*pairs, strict=True)
            torch._foreach_lerp_(averages, lives, (1 - self._decay) / (1 - self._decay**step))

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Put the average in the network for the length of the block."""
        self._swap()
        try:
            yield
        finally:
            self._swap()

    def _swap(self) -> None:
        for live, averaged in zip(self._live, self.tensors.values(), strict=True):
            held = live.clone()
            live.copy_(averaged)
            averaged.copy_(held)
