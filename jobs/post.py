"""One worker's place in a run: its team, its source of batches and its line to the driver."""

import logging
from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from vitrail.cluster.errors import UserError
from vitrail.jobs.task import Progress, Reader, Task
from vitrail.model.team import Team
from vitrail.pipeline.augmentation import Augmentation
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.device import Inputs, to_device
from vitrail.pipeline.feed import EvalFeed, TrainFeed
from vitrail.pipeline.order import worker_slots


class Line(Protocol):
    """To the driver. No call waits for an answer."""

    def report(self, progress: Progress) -> None: ...

    def say(self, level: int, message: str) -> None: ...

    def pause_wanted(self) -> bool: ...


@dataclass(frozen=True)
class Post:
    team: Team
    reader: Reader
    line: Line

    def inputs(
        self, feed: TrainFeed | EvalFeed, steps: range, augmentation: Augmentation, classes: int
    ) -> Generator[Inputs, None, None]:
        """This worker's slice of each step, on its device."""
        slots = worker_slots(feed.batch_size, self.team.rank, self.team.size)
        return to_device(self.reader(feed, steps, slots), augmentation, classes, self.team.device)

    def passes(self, task: Task, batch_size: int) -> int:
        size = self.team.size
        return task.execution.passes(max(len(worker_slots(batch_size, rank, size)) for rank in range(size)))


class BadSamples:
    """The team's count of samples that would not decode, held to the stage's budget."""

    NAMED = 100  # by each worker; past that the log would only drown

    def __init__(self, post: Post, limit: int | None, count: int = 0) -> None:
        self.count = count
        self._post, self._limit = post, limit
        self._named: dict[str, None] = {}

    def name(self, batch: Batch) -> int:
        """Log this worker's bad samples, and return how many there are."""
        for sample in batch.bad:
            if sample not in self._named and len(self._named) < self.NAMED:
                self._named[sample] = None
                self._post.line.say(logging.WARNING, f"Bad sample, given no weight: {sample}")
        return len(batch.bad)

    def add(self, count: int, read: int) -> None:
        """Add the whole team's count for a step. Every worker calls this with the same numbers."""
        self.count += count
        budget = max(10, read // 1000) if self._limit is None else self._limit
        if self.count > budget:
            team = self._post.team
            latest = team.share([name for names in team.gather(list(self._named)[-3:]) for name in names][:3])
            raise UserError(
                f"{self.count} of the {read:,} samples read would not decode, and max_bad_samples allows {budget}. "
                f"Among them: {'; '.join(latest)}. List them all with `vitrail inspect --verify`, or raise "
                "max_bad_samples and run again."
            )
