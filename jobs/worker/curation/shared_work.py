"""Work that is cut into pieces which do not depend on the workers. Each piece is stored, so none is done twice.

A piece's file is Arrow's. Where it has a batch of rows for each piece of the next step, those two steps make a shuffle.
"""

import ctypes
import sys
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import RunError
from vitrail.jobs.task import Paused, Progress
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.parts import Rows, part_name

FORMAT = 1
EXTENSION = "arrow"


def write_batches(location: str, batches: Sequence[Rows], readers: storage.Readers) -> None:
    """Store batches that have the same columns, each [n] or [n, width]."""
    records = [pa.record_batch({name: _as_arrow(column) for name, column in rows.items()}) for rows in batches]
    schema = records[0].schema.with_metadata({"vitrail.format": str(FORMAT)})
    with storage.staged(location, readers) as draft, pa.ipc.new_file(str(draft), schema) as file:
        for record in records:
            file.write_batch(record)


def read_batch(folder: str, piece: int, batch: int = 0) -> Rows:
    """Return one batch of a piece's file, and read no other."""
    location = storage.join(folder, part_name(piece, EXTENSION))
    try:
        with storage.open_file(location, block=2**16) as file:
            record = pa.ipc.open_file(file, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(batch)
    except pa.ArrowInvalid:
        raise RunError(f"{storage.redact(location)} is damaged. Delete it, and it is computed again.") from None
    return {name: _as_numpy(record[name]) for name in record.schema.names}


def joined(batches: Iterable[Rows]) -> Rows:
    """Return batches end to end."""
    listed = list(batches)
    return {name: np.concatenate([rows[name] for rows in listed]) for name in listed[0]}


def dealt(rows: Rows, owners: NDArray[np.int64], count: int) -> list[Rows]:
    """Return `count` batches, each with the rows that `owners` gives it, in their order."""
    groups = np.split(np.argsort(owners, kind="stable"), np.bincount(owners, minlength=count).cumsum()[:-1])
    return [{name: column[group] for name, column in rows.items()} for group in groups]


@dataclass(frozen=True)
class SharedWork:
    """Shares pieces out among the workers. Every worker must make each call."""

    context: WorkerContext
    readers: storage.Readers  # embeddings and sketches tell much about the images

    def missing(self, folder: str, count: int) -> list[int]:
        """Return those of the first `count` pieces that are not stored."""
        world = self.context.world
        stored = set(world.broadcast(storage.names(folder) if world.is_main else []))
        return [piece for piece in range(count) if part_name(piece, EXTENSION) not in stored]

    def fill(self, activity: str, folder: str, count: int, work: Callable[[int], Sequence[Rows]]) -> None:
        """Store `work(piece)` for each piece that is missing."""

        def store(piece: int) -> None:
            write_batches(storage.join(folder, part_name(piece, EXTENSION)), work(piece), self.readers)

        self.each(activity, self.missing(folder, count), store)

    def each(self, activity: str, pieces: Sequence[int], work: Callable[[int], None]) -> None:
        """Call `work` for this worker's share of the pieces, reporting progress and heeding a pause."""
        world, reporter = self.context.world, self.context.reporter
        for first in range(0, len(pieces), world.size):
            self.context.on_batch()
            if first + world.rank < len(pieces):
                work(pieces[first + world.rank])
                _return_freed_memory()
            if world.is_main:
                reporter.report(Progress(activity, min(first + world.size, len(pieces)), len(pieces)))
            if world.all_reduce([reporter.pause_wanted()])[0]:
                raise Paused


def _return_freed_memory() -> None:
    """Give back what the allocators keep. Arrow's and C's cannot use each other's, so their peaks would add up."""
    pa.default_memory_pool().release_unused()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)


def _as_arrow(column: NDArray[np.generic]) -> pa.Array:
    return pa.array(column) if column.ndim == 1 else pa.FixedSizeListArray.from_arrays(column.ravel(), column.shape[1])


def _as_numpy(column: pa.Array) -> NDArray[np.generic]:
    if pa.types.is_fixed_size_list(column.type):
        return np.asarray(_as_numpy(column.flatten()).reshape(len(column), column.type.list_size))
    return np.asarray(column.to_numpy(zero_copy_only=False, writable=True))
