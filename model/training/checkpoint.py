"""Distributed checkpoints, written in the background. They load on any worker count and under any strategy."""

import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from vitrail.cluster import storage
from vitrail.cluster.errors import RunError
from vitrail.model.training import checkpoint_store
from vitrail.model.training.distributed import Distributed

warnings.filterwarnings("ignore", message="TypedStorage is deprecated")


def load(location: str, state: dict[str, Tensor], world: Distributed) -> None:
    """Fill `state` in place. Its metadata is a pickle, so `location` must be a checkpoint of the job's own."""
    remote = storage.is_remote(location)
    reader = FsspecReader(location, **storage.options(location)) if remote else dcp.FileSystemReader(location)
    try:
        dcp.load(state, storage_reader=reader, process_group=world.host_group)
    except dcp.CheckpointException as error:
        raise RunError(
            f"Cannot load the checkpoint {location}: {_cause(error)}. If it is damaged, delete that folder, and the "
            "job resumes from the one before."
        ) from None


class Saver:
    """Every worker calls `save` at the same steps. Training waits only for a copy to host memory."""

    def __init__(
        self,
        folder: str,
        keep: int,
        world: Distributed,
        before_commit: Callable[[], None] = lambda: None,
        spared: int | None = None,
    ) -> None:
        self._spared = spared  # the step whose checkpoint is never pruned
        self._folder, self._keep, self._world, self._before_commit = folder, keep, world, before_commit
        pinned = world.device.type == "cuda"
        self._stager = DefaultStager(
            StagingOptions(pinned, use_shared_memory=False, use_async_staging=False, use_non_blocking_copy=pinned)
        )
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="checkpoint")
        self._writing: Future[None] | None = None

    def save(self, step: int, state: dict[str, Tensor], counters: dict[str, float]) -> None:
        self.wait()  # the last one is still being read from the buffers that this one is copied to
        location = self._world.broadcast(checkpoint_store.new_location(self._folder, step))
        self._writing = self._thread.submit(self._write, location, step, self._stager.stage(state), counters)

    def check(self) -> None:
        """Raise the error of a write that has failed. Workers see it at different steps, so nothing is exchanged."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        writing, self._writing = self._writing, None
        if writing:
            writing.result()

    def close(self) -> None:
        self.wait()
        self._thread.shutdown()
        self._stager.close()

    @contextmanager
    def closing(self, after: type[Exception]) -> Iterator[None]:
        """Close at the block's end, or `after` an error that all workers raise. After any other, a write may hang."""
        try:
            yield
        except after:
            self.close()
            raise
        self.close()

    def _write(self, location: str, step: int, staged: Any, counters: dict[str, float]) -> None:
        remote = storage.is_remote(location)
        try:
            writer = FsspecWriter(location, **storage.options(location)) if remote else _DiskWriter(location)
            dcp.save(staged, storage_writer=writer, process_group=self._world.background_group)
            if self._world.is_main:
                self._before_commit()
                checkpoint_store.commit(location, step, counters)
        except (dcp.CheckpointException, OSError) as error:
            storage.remove(location)
            raise RunError(
                f"Cannot write the checkpoint {location}: {_cause(error)}. Earlier checkpoints are intact: mend the "
                "cause and run the same command to resume."
            ) from None
        if self._world.is_main:
            checkpoint_store.prune(self._folder, self._keep, upto=step, spared=self._spared)


class _DiskWriter(dcp.FileSystemWriter):
    def write_data(self, plan: dcp.SavePlan, planner: dcp.SavePlanner) -> Any:
        try:
            return super().write_data(plan, planner)
        except RuntimeError:  # `torch.save` hides why a write failed, so let a plain one fail in the open
            Path(self.path, "probe").write_bytes(bytes(2**20))
            raise


def _cause(error: BaseException) -> str:
    if isinstance(error, dcp.CheckpointException):
        error, _ = next(iter(error.failures.values()))
    return str(error).strip() or type(error).__name__
