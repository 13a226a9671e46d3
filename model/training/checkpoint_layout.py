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
    dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)
    if not is_sharded(tensor):
        return Holding(Stored(dtype, shape), 0, rank)
    mesh, (axis, shards, shard, replica) = tensor.device_mesh, (0, 1, 0, 0)
    for placement, size, at in zip(tensor.placements, mesh.shape, mesh.get_coordinate(), strict=True):
        if placement.is_shard() and shards == 1:
            axis, shards, shard = placement.dim, size, at
        else:
            assert placement.is_replicate(), f"a checkpoint cannot hold the placements {tensor.placements}"
            replica = replica * size + at
    return Holding(Stored(dtype, shape, axis, shards), shard, replica)


@torch.no_grad()
def box_of(stored: Stored, shard: int) -> Box:
    box = [(0, length) for length in stored.shape]
    if stored.shards > 1:
        length = stored.shape[stored.axis]
        chunk = -(-length // stored.shards)
        box[stored.axis] = min(length, shard * chunk), min(length, (shard + 1) * chunk)
    return tuple(box)


def overlap(one: Box, other: Box) -> Box | None:
    shared = tuple((max(a, c), min(b, d)) for (a, b), (c, d) in zip(one, other, strict=True))
    return shared if all(start < stop for start, stop in shared) else None


def copy_overlap(target: Tensor, target_box: Box, source: Tensor, source_box: Box) -> None:
    def within(box: Box, shared: Box) -> tuple[slice, ...]:
        return tuple(slice(start - first, stop - first) for (start, stop), (first, _) in zip(shared, box, strict=True))

    if (shared := overlap(target_box, source_box)) is not None:
        target.detach()[within(target_box, shared)].copy_(source[within(source_box, shared)])


def plan(state: Mapping[str, Tensor], world: Distributed) -> tuple[dict[str, Stored], list[CheckpointFile]]:
    """The tensors in their stored order, and this worker's files. Replicas divide their shard's bytes evenly."""
    holdings = [(name, holding(tensor, world.rank)) for name, tensor in state.items()]
    holdings.sort(key=lambda each: each[1].stored.shards)
    parts, start = [], 0
    for shards, group in itertools.groupby((each for _, each in holdings), key=lambda each: each.stored.shards):
        alike = list(group)
        sizes = [_padded_size(each.stored, each.box) for each in alike]
        total, replicas = sum(sizes) + 1, world.size // shards
        offsets = itertools.accumulate(sizes[:-1], initial=0)
        places = [(offset * replicas // total, offset // PART_BYTES) for offset in offsets]
        for (replica, _), run in itertools.groupby(zip(places, sizes, strict=True), key=lambda each: each[0]):
            in_part = [size for _, size in run]
            if replica == alike[0].replica and sum(in_part):
                parts.append(CheckpointFile(alike[0].shard, start, start + len(in_part), sum(in_part)))
            start += len(in_part)
    return {name: each.stored for name, each in holdings}, parts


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
    size: int = math.prod(stop - start for start, stop in box) * getattr(torch, stored.dtype).itemsize
    return size + -size % ALIGNMENT
