"""Reading a checkpoint, on any number of workers and under any strategy. Nothing is used before all is verified."""

import logging
import warnings
from collections.abc import Callable, Container, Iterable, Iterator, Mapping
from contextlib import suppress

import torch
import torch.distributed as dist
from torch import Tensor

from vitrail.errors import RunError
from vitrail.model.training import checkpoint_dcp, checkpoint_layout, checkpoint_store
from vitrail.model.training.checkpoint_layout import Box
from vitrail.model.training.checkpoint_store import CheckpointFile, Commit
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.sharding import local
from vitrail.model.weights.checksum import Damaged

Pieces = Iterable[tuple[str, Tensor, Box]]


def resume(
    folder: str, state: Mapping[str, Tensor], world: Distributed, say: Callable[[int, str], None]
) -> Commit | None:
    """Fill `state` from the newest sound checkpoint. With none, it stays as it is. Every worker must call this."""
    passed_over = []

    def warn(message: str) -> None:
        passed_over.append(message)
        say(logging.WARNING, message)

    candidates = checkpoint_store.commits(folder, warn=warn) if world.is_main else iter(())
    while commit := world.broadcast(next(candidates, None)):
        try:
            load(commit, state, world)
            return commit
        except Damaged as damage:
            if world.is_main:
                warn(checkpoint_store.passing_over(commit.location, damage))
                with suppress(OSError):  # the next reader then finds it out for itself
                    checkpoint_store.note_damage(commit.location, damage)
    if passed_over:
        say(logging.WARNING, "There is no sound checkpoint, so training starts again from step 1.")
    return None


def load(commit: Commit, state: Mapping[str, Tensor], world: Distributed) -> None:
    """Fill `state` in place, or leave it untouched and raise `Damaged` on every worker."""
    boxes = {name: checkpoint_layout.holding(tensor, world.rank).box for name, tensor in state.items()}
    pieces: Pieces = ()
    own_damage = None
    read = _read_dcp if commit.format == 1 else _read
    try:
        pieces = read(commit, state, boxes, world)
    except Damaged as damage:
        own_damage = str(damage)
    damages = [message for message in world.gather(own_damage) if message]
    first_damage = world.broadcast(damages[0] if damages else None)
    if first_damage:
        raise Damaged(first_damage)
    filled = set()
    for name, piece, box in pieces:
        if name in state:
            checkpoint_layout.copy_overlap(local(state[name]), boxes[name], piece, box)
            filled.add(name)
    for name in state.keys() - filled:
        source = _stored_name(name, filled)
        if source != name:
            state[name].copy_(state[source])


def whole_state(commit: Commit) -> dict[str, Tensor]:
    """Return all the tensors of a checkpoint, unsharded. This needs no process group."""
    if commit.format == 1:
        reader = checkpoint_dcp.Reader(commit.location)
        shapes = reader.shapes
        pieces = reader.pieces({name: tuple((0, n) for n in shape) for name, shape in shapes.items()})
    else:
        shapes = {name: stored.shape for name, stored in commit.tensors.items()}
        tensors = list(commit.tensors.items())
        pieces = (view for part in commit.parts for view in checkpoint_layout.views(_data(commit, part), part, tensors))
    state: dict[str, Tensor] = {}
    for name, piece, box in pieces:
        if name not in state:
            state[name] = piece.new_empty(shapes[name])
        checkpoint_layout.copy_overlap(state[name], tuple((0, n) for n in shapes[name]), piece, box)
    return state


def _read(commit: Commit, state: Mapping[str, Tensor], boxes: Mapping[str, Box], world: Distributed) -> Pieces:
    """Read and verify the files that this worker needs, and return their pieces.

    A file that most workers need is read by one of them, and is sent to the others once the pieces are asked for.
    """
    _check_fit(commit, {name: stored.shape for name, stored in commit.tensors.items()}, state)
    tensors = list(commit.tensors.items())

    def is_needed(part: CheckpointFile) -> bool:
        distinct = {(stored, boxes[name]) for name, stored in tensors[part.start : part.stop] if name in boxes}
        return any(
            checkpoint_layout.overlap(checkpoint_layout.box_of(stored, part.shard), own_box) is not None
            for stored, own_box in distinct
        )

    needed = [is_needed(part) for part in commit.parts]
    demand = world.all_reduce(needed)
    common = [part for part, workers in zip(commit.parts, demand, strict=True) if workers > (world.size + 1) / 2]
    readers = {part: i % world.size for i, part in enumerate(common)}
    own = {}
    for part, is_needed_here in zip(commit.parts, needed, strict=True):
        reads_it = readers[part] == world.rank if part in readers else is_needed_here
        if reads_it:
            own[part] = _data(commit, part)

    def pieces() -> Iterator[tuple[str, Tensor, Box]]:
        for part in [*readers, *(own.keys() - readers.keys())]:
            data = own.pop(part) if part in own else torch.empty(part.size, dtype=torch.uint8, device="cpu")
            if part in readers:
                dist.broadcast(data, readers[part], group=world.host_group)
            yield from checkpoint_layout.views(data, part, tensors)

    return pieces()


def _read_dcp(commit: Commit, state: Mapping[str, Tensor], boxes: Mapping[str, Box], world: Distributed) -> Pieces:
    reader = checkpoint_dcp.Reader(commit.location)
    _check_fit(commit, reader.shapes, state)
    return list(reader.pieces({name: box for name, box in boxes.items() if name in reader.shapes}))


def _data(commit: Commit, part: CheckpointFile) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # that the bytes must not be written to, which they are not
        return torch.frombuffer(checkpoint_store.read_part(commit.location, part), dtype=torch.uint8)


def _check_fit(commit: Commit, shapes: Mapping[str, tuple[int, ...]], state: Mapping[str, Tensor]) -> None:
    """Raise an error unless the checkpoint has every tensor of the state, in the same shape."""
    for name, tensor in state.items():
        if shapes.get(_stored_name(name, shapes)) != tuple(tensor.shape):
            raise RunError(
                f"The checkpoint {commit.location} has no {name} of shape {list(tensor.shape)}. If the network's code "
                "or its library has changed, undo that, or start afresh with --restart. Otherwise delete that folder."
            )


def _stored_name(name: str, stored: Container[str]) -> str:
    """Return the stored tensor that fills `name`. Some checkpoints have no average of the running statistics."""
    if name not in stored and name.startswith("average.") and name.endswith((".running_mean", ".running_var")):
        return "network." + name.removeprefix("average.")
    return name
