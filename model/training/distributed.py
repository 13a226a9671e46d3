"""The workers of one run, and the little that they tell each other outside the network."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self, TypeVar, cast

import torch
import torch.distributed as dist

T = TypeVar("T")
Rows = list[list[float]]

# The driver tells a stall from slow work. torch's own limits (10 minutes for NCCL) would end a long compilation.
TIMEOUT = timedelta(hours=24)


@dataclass(frozen=True)
class Distributed:
    """This worker's rank and device, with collectives on plain Python values. Every worker must join each call."""

    rank: int
    size: int
    node_size: int  # workers on each node; all of them if nodes differ
    device: torch.device
    host_group: dist.ProcessGroup  # gloo, so that agreeing on something never waits for the GPU
    background_group: dist.ProcessGroup  # gloo, for the checkpoint thread alone
    exchange_group: dist.ProcessGroup | None = None  # gloo, for `reduce_rows` alone

    @classmethod
    def join(cls, store: dist.Store, rank: int, size: int, device: torch.device, node_size: int | None = None) -> Self:
        """Start torch's process groups. Every worker calls this once, with a store that they all reach."""
        if device.type == "cuda":
            torch.cuda.set_device(device)
            dist.init_process_group("nccl", store=store, rank=rank, world_size=size, device_id=device, timeout=TIMEOUT)
        else:
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=TIMEOUT)
        groups = [cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=TIMEOUT)) for _ in range(3)]
        sizes: list[Any] = [None] * size
        dist.all_gather_object(sizes, node_size or size, group=groups[0])
        nodes_are_alike = len(set(sizes)) == 1
        return cls(rank, size, sizes[0] if nodes_are_alike else size, device, *groups)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def all_reduce(self, values: Sequence[float]) -> list[float]:
        """Return each value summed over the workers."""
        if self.size == 1:
            return list(values)
        summed = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(summed, group=self.host_group)
        return summed.tolist()

    def reduce_rows(self, sums: Rows, maxima: Rows) -> tuple[Rows, Rows]:
        """Return one table summed over the workers, and the other's maxima. One thread at a time may call this."""
        if self.size == 1:
            return sums, maxima
        summed, largest = (torch.tensor(rows, dtype=torch.float64, device="cpu") for rows in (sums, maxima))
        dist.all_reduce(summed, group=self.exchange_group)
        dist.all_reduce(largest, dist.ReduceOp.MAX, group=self.exchange_group)
        return summed.tolist(), largest.tolist()

    def broadcast(self, value: T) -> T:
        """Return rank 0's value, on every worker."""
        box = [value]
        dist.broadcast_object_list(box, src=0, group=self.host_group)
        return box[0]

    def all_gather(self, value: T) -> list[T]:
        """Return every worker's value by rank, on every worker."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.host_group)
        return values

    def new_thread(self, name: str) -> ThreadPoolExecutor:
        """Return a pool of one thread that uses this worker's GPU. A new thread would open a context on GPU 0."""
        if self.device.type == "cuda":
            return ThreadPoolExecutor(1, name, torch.cuda.set_device, (self.device,))
        return ThreadPoolExecutor(1, name)

    def gather(self, value: T) -> list[T]:
        """Return every worker's value by rank on rank 0, and an empty list on the others."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size if self.is_main else []
        dist.gather_object(value, values or None, dst=0, group=self.host_group)
        return values
