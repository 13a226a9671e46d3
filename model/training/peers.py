"""The exchanges that a loss over the global batch needs, with gradients that flow back to each worker."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitrail.model.training.distributed import Distributed
from vitrail.pipeline.sampling.order import worker_slots


class WorkerPeers:
    """Differentiable gathers and sums over the workers. Shares may be uneven; an empty one has a filler row."""

    def __init__(self, world: Distributed, batch_size: int) -> None:
        self._rank = world.rank
        self._shares = [worker_slots(batch_size, rank, world.size) for rank in range(world.size)]

    def all_gather(self, rows: Tensor) -> Tensor:
        """Return all workers' rows, in the order of their slots."""
        gathered: Tensor = rows if len(self._shares) == 1 else _GatherRows.apply(rows, self._shares, self._rank)
        return gathered

    def all_reduce(self, values: Tensor) -> Tensor:
        """Return the sum of all workers' values."""
        summed: Tensor = values if len(self._shares) == 1 else SumOverWorkers.apply(values)
        return summed


class SumOverWorkers(torch.autograd.Function):
    """A differentiable all-reduce. Every worker's loss depends on the sum, so its gradient is summed too."""

    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        summed = values.contiguous().clone()
        dist.all_reduce(summed)
        return summed

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> Tensor:
        return SumOverWorkers.forward(context, gradients[0])


class _GatherRows(torch.autograd.Function):
    """A differentiable all-gather. Every worker's loss depends on every row, so a row's gradients are summed."""

    @staticmethod
    def forward(context: Any, rows: Tensor, shares: list[range], rank: int) -> Tensor:
        context.own = shares[rank]
        padded = rows.new_zeros(len(shares[0]), *rows.shape[1:])  # no worker has more than the first
        padded[: len(rows)] = rows
        pieces = [torch.empty_like(padded) for _ in shares]
        dist.all_gather(pieces, padded)
        return torch.cat([piece[: len(share)] for piece, share in zip(pieces, shares, strict=True)])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        summed = SumOverWorkers.forward(context, gradients[0])
        own = context.own
        gradient = summed[own.start : own.stop] if own else torch.zeros_like(summed[:1])  # that of the filler row
        return gradient, None, None
