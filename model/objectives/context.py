"""What an objective may know of the step that it is in: its number, keyed random numbers and the other workers."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail.errors import UserError
from vitrail.pipeline import rng
from vitrail.pipeline.loading.transfer import send


class Peers(Protocol):
    """The exchanges among workers. Gradients flow back through both."""

    def all_gather(self, rows: Tensor) -> Tensor: ...

    def all_reduce(self, values: Tensor) -> Tensor: ...


@dataclass(frozen=True)
class StepContext:
    """One worker's view of a step, for the n images that a method of an objective is given."""

    seed: int
    number: int | None  # of the step; None where a CUDA graph replays it
    steps: int  # in the stage
    batch_size: int  # of the global batch
    worker_slots: range  # this worker's places in it
    rows: range  # the n images, among the worker's. It is empty for the one filler image of a pass that has none
    device: torch.device
    loss_fn: Callable[[Tensor, Tensor], Tensor]  # logits and targets to the stage's loss on each image's labels
    peers: Peers | None = None  # only where all workers are at the same point, each with all its images
    draws: dict[tuple[str, int], Tensor] = field(default_factory=dict)  # for all the worker's images, as asked for

    @property
    def step(self) -> int:
        """The step's number, from 1."""
        if self.number is None:
            raise UserError("`cuda_graphs` replays one step, and this objective reads `context.step`. Turn it off.")
        return self.number

    @property
    def slots(self) -> Tensor:
        """[n]: each image's place in the global batch, which is its row in what `all_gather` returns."""
        slots = self._slots()
        return torch.arange(slots.start, slots.stop, device=self.device)

    def uniform(self, purpose: str, count: int) -> Tensor:
        """Return [n, count] numbers in [0, 1) that follow from the seed, the purpose, the step and the slot."""
        if (purpose, count) not in self.draws:
            values = rng.uniform(self.seed, purpose, self.step, self.worker_slots, count)
            self.draws[purpose, count] = send(values.astype(np.float32), self.device)
        drawn = self.draws[purpose, count]
        return drawn[self.rows.start : self.rows.stop] if self.rows else drawn.new_zeros(1, count)

    def host_uniform(self, purpose: str, count: int) -> NDArray[np.float64]:
        """Return the numbers of `uniform` as a NumPy array, for choices that decide a tensor's shape."""
        return rng.uniform(self.seed, purpose, self.step, self._slots(), count)

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return every worker's [n, ...] as one [batch_size, ...], in the order of the slots."""
        if len(rows) != len(self._slots()):
            raise UserError(f"`all_gather` takes a row for each of the {len(self._slots())} images, not {len(rows)}.")
        return self._peers().all_gather(rows)

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of every worker's values. Weigh each image's share by `weights`, as some are fillers."""
        return self._peers().all_reduce(values)

    def for_rows(self, rows: range, peers: Peers | None = None) -> Self:
        """Return the context of some of the worker's images."""
        return replace(self, rows=rows, peers=peers)

    def _slots(self) -> range:
        return self.worker_slots[self.rows.start : self.rows.stop] or range(1)

    def _peers(self) -> Peers:
        if self.peers is None:
            raise UserError(
                "`all_gather` and `all_reduce` are for `after_step`, and for the `loss` of an objective that sets "
                "`coupled = True`."
            )
        return self.peers
