"""Samples that would not decode: named in the log, counted, and held to the stage's budget."""

import logging
from collections.abc import Sequence

import numpy as np

from vitrail.errors import UserError, counted
from vitrail.jobs.task import MOST_UNDECODABLE
from vitrail.jobs.worker.context import WorkerContext
from vitrail.model.training.distributed import Distributed
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.dataset import Dataset


class BadSamples:
    """Logs the samples that do not decode, and raises an error once they exceed `max_bad_samples`."""

    NAMED = 100  # by each worker; past that the log would only drown

    def __init__(self, context: WorkerContext, limit: int | None, count: int = 0, expected: int = 0) -> None:
        """`expected` are known to be bad beforehand, as empty captions are. The default budget leaves room for them."""
        self.count = count
        self._context, self._limit, self._expected = context, limit, expected
        self._logged: dict[str, None] = {}

    def name(self, batch: Batch) -> int:
        """Log this worker's bad samples, and return how many there are."""
        for sample in batch.bad:
            if sample not in self._logged and len(self._logged) < self.NAMED:
                self._logged[sample] = None
                self._context.reporter.say(logging.WARNING, f"Bad sample, given no weight: {sample}")
        return len(batch.bad)

    def add(self, count: int, read: int) -> None:
        """Add all workers' count of new bad samples, and raise if it is too many for the `read` samples so far.

        Every worker calls this with the same numbers.
        """
        self.count += count
        budget = self._expected + max(10, read // 1000) if self._limit is None else self._limit
        if self.count > budget:
            world = self._context.world
            names_by_worker = world.gather(list(self._logged)[-3:])
            latest = world.broadcast([name for names in names_by_worker for name in names][:3])
            raise UserError(
                f"{self.count} of the {read:,} samples read would not decode, and max_bad_samples allows {budget}. "
                f"Among them: {'; '.join(latest)}. List them all with `vitrail inspect --verify`, or raise "
                "max_bad_samples and run again."
            )


class Losses:
    """Counts the images, and the whole classes, that one pass over a scored dataset loses to decoding errors."""

    def __init__(self, dataset: Dataset) -> None:
        self._count = 0
        self._decoded, self._failed = np.zeros((2, dataset.classes + 1), bool)  # by class; padding marks the last

    def add(self, batch: Batch) -> None:
        """Count the undecodable images of this worker's batch, and note which classes did and did not decode."""
        failed = (batch.ids >= 0) & (batch.weights == 0)
        self._count += int(failed.sum())
        self._failed[batch.labels[failed]] = True
        self._decoded[batch.labels[batch.weights > 0]] = True

    def totals(self, world: Distributed) -> tuple[int, list[int]]:
        """Return how many images all workers lost, and the classes that lost every one. All call this at once."""
        count = int(world.all_reduce([self._count])[0])
        if not count:
            return 0, []
        decoded = np.array(world.all_reduce(self._decoded[:-1].tolist())) > 0
        failed = np.array(world.all_reduce(self._failed[:-1].tolist())) > 0
        return count, np.flatnonzero(failed & ~decoded).tolist()


def describe_excess(dataset: Dataset, count: int, classes: Sequence[int]) -> str | None:
    """Return a sentence if `count` lost images, or these lost classes, are too much to score a dataset without."""
    if count > MOST_UNDECODABLE * dataset.samples:
        images = counted(dataset.samples, "image")
        return f"{count:,} of the {images} of {dataset.name} would not decode, which is over {MOST_UNDECODABLE:.0%}."
    if classes:
        name = dataset.class_names[classes[0]] if dataset.class_names else classes[0]
        return f"No image of the class {name!r} in {dataset.name} decodes."
    return None
