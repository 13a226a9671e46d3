"""Samples that would not decode: named in the log, counted, and held to the stage's budget."""

import logging

from vitrail.cluster.errors import UserError
from vitrail.jobs.worker.context import WorkerContext
from vitrail.pipeline.batch import Batch


class BadSamples:
    NAMED = 100  # by each worker; past that the log would only drown

    def __init__(self, context: WorkerContext, limit: int | None, count: int = 0) -> None:
        self.count = count
        self._context, self._limit = context, limit
        self._named: dict[str, None] = {}

    def name(self, batch: Batch) -> int:
        """Log this worker's bad samples, and return how many there are."""
        for sample in batch.bad:
            if sample not in self._named and len(self._named) < self.NAMED:
                self._named[sample] = None
                self._context.reporter.say(logging.WARNING, f"Bad sample, given no weight: {sample}")
        return len(batch.bad)

    def add(self, count: int, read: int) -> None:
        """Add all workers' count for a step. Every worker calls this with the same numbers."""
        self.count += count
        budget = max(10, read // 1000) if self._limit is None else self._limit
        if self.count > budget:
            world = self._context.world
            latest = world.broadcast([name for names in world.gather(list(self._named)[-3:]) for name in names][:3])
            raise UserError(
                f"{self.count} of the {read:,} samples read would not decode, and max_bad_samples allows {budget}. "
                f"Among them: {'; '.join(latest)}. List them all with `vitrail inspect --verify`, or raise "
                "max_bad_samples and run again."
            )
