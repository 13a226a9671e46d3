"""Which bytes of which tensors a checkpoint's files hold. Each worker works this out alone."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitrail.model.training.checkpoint_store import CheckpointFile, Stored
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.sharding import is_sharded

PART_BYTES = 64 * 2**20  # and less than one tensor more: what a failed request has to send again
ALIGNMENT = 16

Box = tuple[tuple[int, int], ...]  # a block of a tensor: its start and stop along each axis


class Holding(NamedTuple):
    """A worker's shard of a tensor. It is number `replica` of the workers that hold the same."""

    stored: Stored
    shard: int
    replica: int

    @property
    def box(self) -> Box:
        return box_of(self.stored, self.shard)


def holding(tensor: Any, rank: int) -> Holding:
    """Return the shard of a plain or a distributed tensor that the worker of this rank holds."""
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if not is_sharded(tensor):
        return Holding(Stored(dtype, shape), 0, rank)
    mesh = tensor.device_mesh
    axis, shards, shard, replica = 0, 1, 0, 0
    for placement, size, coordinate in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard() and shards == 1:
            axis, shards, shard = placement.dim, size, coordinate
        else:
            assert placement.is_replicate(), f"a checkpoint cannot hold the placements {tensor.placements}"
            replica = replica * size + coordinate
    return Holding(Stored(dtype, shape, axis, shards), shard, replica)


@torch.no_grad()
def box_of(stored: Stored, shard: int) -> Box:
    """Return the block of a tensor that the shard of this number covers."""
    box = [(0, length) for length in stored.shape]
    if stored.shards > 1:
        length = stored.shape[stored.axis]
        chunk = math.ceil(length / stored.shards)
        box[stored.axis] = min(length, shard * chunk), min(length, (shard + 1) * chunk)
    return tuple(box)


def overlap(one: Box, other: Box) -> Box | None:
    """Return the block that two blocks share, or None if they share no value."""
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def copy_overlap(target: Tensor, target_box: Box, source: Tensor, source_box: Box) -> None:
    """Copy the values that `source` and `target` share. Each is the given block of one larger tensor."""

    def within(box: Box, shared: Box) -> tuple[slice, ...]:
        return tuple(slice(start - first, stop - first) for (start, stop), (first, _) in zip(shared, box, strict=True))

    shared = overlap(target_box, source_box)
    if shared is not None:
        target.detach()[within(target_box, shared)].copy_(source[within(source_box, shared)])


def plan(state: Mapping[str, Tensor], world: Distributed) -> tuple[dict[str, Stored], list[CheckpointFile]]:
    """Return the tensors in their stored order, and this worker's files. Replicas divide a shard's bytes evenly."""
    holdings = [(name, holding(tensor, world.rank)) for name, tensor in state.items()]
    holdings.sort(key=lambda each: each[1].stored.shards)
    parts, start = [], 0
    for shards, group in itertools.groupby((each for _, each in holdings), key=lambda each: each.stored.shards):
        same_sharding = list(group)
        sizes = [_padded_size(each.stored, each.box) for each in same_sharding]
        total, replicas = sum(sizes) + 1, world.size // shards
        offsets = itertools.accumulate(sizes[:-1], initial=0)
        # A tensor's offset decides which replica writes it, and in which file. Neighbours with both alike share a file.
        places = [(offset * replicas // total, offset // PART_BYTES) for offset in offsets]
        for (replica, _), run in itertools.groupby(zip(places, sizes, strict=True), key=lambda each: each[0]):
            file_sizes = [size for _, size in run]
            if replica == same_sharding[0].replica and sum(file_sizes):
                parts.append(CheckpointFile(same_sharding[0].shard, start, start + len(file_sizes), sum(file_sizes)))
            start += len(file_sizes)
    return {name: held.stored for name, held in holdings}, parts


def offsets(part: CheckpointFile, tensors: Sequence[tuple[str, Stored]]) -> Iterator[tuple[str, int]]:
    """Yield the name of each tensor that has values in a file, and the byte at which they start."""
    offset = 0
    for name, stored in tensors[part.start : part.stop]:
        if size := _padded_size(stored, box_of(stored, part.shard)):
            yield name, offset
        offset += size


def views(
    data: Tensor, part: CheckpointFile, tensors: Sequence[tuple[str, Stored]]
) -> Iterator[tuple[str, Tensor, Box]]:
    """Yield the pieces that lie in a file's bytes, each with its tensor's name and its place in that tensor."""
    by_name = dict(tensors[part.start : part.stop])
    for name, offset in offsets(part, tensors):
        box, dtype = box_of(by_name[name], part.shard), getattr(torch, by_name[name].dtype)
        shape = [stop - start for start, stop in box]
        yield name, data[offset : offset + math.prod(shape) * dtype.itemsize].view(dtype).view(shape), box


def _padded_size(stored: Stored, box: Box) -> int:
    """Return a block's size in bytes, rounded up to a multiple of `ALIGNMENT`."""
    size: int = math.prod(stop - start for start, stop in box) * getattr(torch, stored.dtype).itemsize
    return size + -size % ALIGNMENT
