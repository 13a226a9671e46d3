"""Writing checkpoints in the background. Training waits for a copy to host memory, and goes on past a failed write."""

import concurrent.futures
import dataclasses
import logging
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import Outage, UserError
from vitrail.model.training import checkpoint_layout, checkpoint_store
from vitrail.model.training.checkpoint_store import CheckpointFile, Commit
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.host_buffer import HostBuffer
from vitrail.model.training.sharding import local
from vitrail.model.weights import checksum

PATIENCE_SECONDS = 5.0  # a write that is older holds up no later save

logger = logging.getLogger(__name__)


class Snapshot:
    """A copy in host memory of the part of the state that this worker's checkpoint files hold."""

    def __init__(self, state: Mapping[str, Tensor], world: Distributed) -> None:
        self.tensors, parts = checkpoint_layout.plan(state, world)
        self._device = world.device
        listed = list(self.tensors.items())
        self.files = {part: HostBuffer(part.size, pinned=world.device.type == "cuda") for part in parts}
        self._places = {
            name: (buffer, offset)
            for part, buffer in self.files.items()
            for name, offset in checkpoint_layout.offsets(part, listed)
        }

    @torch.no_grad()
    def take(self, state: Mapping[str, Tensor]) -> None:
        """Copy the state to the host, and wait until it is there."""
        for name, (buffer, offset) in self._places.items():
            buffer.put(offset, local(state[name]))
        if self._device.type == "cuda":
            torch.cuda.current_stream(self._device).synchronize()

    def write(self, location: str) -> list[CheckpointFile]:
        """Store the files in the folder `location`, and return them with their checksums."""
        written = []
        for part, buffer in self.files.items():
            blocks = [block.numpy().data for block in buffer.blocks]
            with storage.staged(storage.join(location, part.name)) as draft, draft.open("wb") as file:
                file.writelines(blocks)
            written.append(part._replace(crc32=checksum.crc32(*blocks)))
        return written


class Saver:
    """Writes checkpoints in a background thread. Every worker makes one, and calls `save` at the same steps.

    `save` exchanges nothing with the other workers. Each call has its turn in the background, where the workers agree
    whether it is written, and then on its outcome. Rank 0 tells `say` of every save that is skipped or fails.
    """

    def __init__(
        self,
        folder: str,
        keep: int,
        world: Distributed,
        before_commit: Callable[[], None] = lambda: None,
        spared: int | None = None,
        say: Callable[[int, str], None] = logger.log,
    ) -> None:
        self._spared = spared  # the step whose checkpoint is never skipped or pruned
        self._folder, self._keep, self._world, self._before_commit = folder, keep, world, before_commit
        self._say, self._token = say, world.broadcast(checkpoint_store.new_token())
        self._thread = world.new_thread("checkpoint")
        self._turns: list[Future[None]] = []
        self._snapshots: list[Snapshot] = []
        self._patient_until, self._has_failed = 0.0, False
        self.saved_step: int | None = None  # of the last that was committed; after `wait`, the same on every worker

    @property
    def is_writing(self) -> bool:
        return bool(self._turns) and not self._turns[-1].done()

    def save(self, step: int, state: Mapping[str, Tensor], counters: dict[str, float], last: bool = False) -> None:
        """Copy the state to the host, and queue it to be written as the checkpoint of `step`.

        The save is skipped if an earlier write is slow or stuck, unless it is the `last` before a pause, which waits.
        """
        patience = 0 if self._has_failed else max(0, self._patient_until - time.monotonic())
        concurrent.futures.wait(self._turns, None if last else patience)
        self.check()
        snapshot = None
        if not self.is_writing or step == self._spared:
            if self.is_writing or not self._snapshots:  # an earlier write still reads from the last one
                self._snapshots.append(Snapshot(state, self._world))
            snapshot = self._snapshots[-1]
            snapshot.take(state)
            self._patient_until = time.monotonic() + PATIENCE_SECONDS
        else:
            self._warn(f"No checkpoint at step {step}: an earlier one is still being written. Training goes on.")
        self._turns.append(self._thread.submit(self._turn, step, snapshot, dict(counters)))

    def check(self) -> None:
        """Raise what went wrong in the background, other than storage's failures: a lost worker, or a bug."""
        while self._turns and self._turns[0].done():
            self._turns.pop(0).result()

    def wait(self) -> None:
        """Wait until every queued save has been written, skipped or has failed."""
        while self._turns:
            self._turns.pop(0).result()

    def close(self) -> None:
        """Wait for the queued saves, then stop the thread and free the host memory."""
        self.wait()
        self._thread.shutdown()
        self._snapshots.clear()

    @contextmanager
    def closing(self, after: type[Exception]) -> Iterator[None]:
        """Close at the block's end, or `after` an error that all workers raise. After any other, a write may hang."""
        try:
            yield
        except after:
            self.close()
            raise
        self.close()

    def _turn(self, step: int, snapshot: Snapshot | None, counters: dict[str, float]) -> None:
        """In the background, write a checkpoint if every worker has taken a snapshot for it."""
        busy = torch.tensor([snapshot is None], dtype=torch.int32, device="cpu")
        dist.all_reduce(busy, group=self._world.background_group)
        if snapshot and busy.item():
            self._warn(f"No checkpoint at step {step}: a worker was still writing an earlier one.")
        elif snapshot:
            self._write(step, snapshot, counters)

    def _write(self, step: int, snapshot: Snapshot, counters: dict[str, float]) -> None:
        """Write this worker's files, have rank 0 commit them all, and tell every worker whether it did."""
        location = checkpoint_store.new_location(self._folder, step, self._token)
        outcome: list[CheckpointFile] | Exception
        try:
            outcome = snapshot.write(location)
        except (OSError, UserError) as error:
            outcome = _picklable(error, f"worker {self._world.rank}: " if self._world.size > 1 else "")
        outcomes: list[Any] | None = [None] * self._world.size if self._world.is_main else None
        dist.gather_object(outcome, outcomes, dst=0, group=self._world.background_group)
        saved = None
        if outcomes:
            saved = self._commit(Commit(location, step, counters, tensors=snapshot.tensors), outcomes)
        failed = torch.tensor([saved is None], dtype=torch.int32, device="cpu")
        dist.broadcast(failed, src=0, group=self._world.background_group)
        self._has_failed = bool(failed.item())
        if not self._has_failed:
            self.saved_step = step
        if saved:
            try:
                checkpoint_store.prune(self._folder, self._keep, saved, self._spared)
            except (OSError, UserError) as error:
                self._warn(f"Old checkpoints were not removed this time: {error}")

    def _commit(self, commit: Commit, outcomes: list[Any]) -> Commit | None:
        """On rank 0, write the marker if every worker wrote its files. Return the commit, or None if it failed."""
        try:
            failures = [outcome for outcome in outcomes if isinstance(outcome, Exception)]
            if failures:
                raise failures[0]
            commit = dataclasses.replace(commit, parts=[part for parts in outcomes for part in parts])
            self._before_commit()
            checkpoint_store.commit(commit)
            return commit
        except (OSError, UserError) as error:
            cause = str(error).rstrip(".")
            self._warn(f"The checkpoint of step {commit.step} was not saved: {cause}. Earlier checkpoints are intact.")
            if not isinstance(error, Outage):  # a full disk needs the room; what an outage leaves is pruned later
                with suppress(OSError, UserError):
                    checkpoint_store.remove(commit.location)
            return None

    def _warn(self, message: str) -> None:
        if self._world.is_main:
            self._say(logging.WARNING, storage.redact(message))


def _picklable(error: Exception, prefix: str) -> OSError:
    """Return the error as a plain `Outage` or `OSError`, since a client's own errors may not survive pickling."""
    return (Outage if isinstance(error, Outage) else OSError)(f"{prefix}{error}")
