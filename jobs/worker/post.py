"""One worker's place in a run: its team, its source of batches and its line to the driver."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Protocol

from vitrail.jobs.task import Progress, Reader, Task
from vitrail.model.team import Team
from vitrail.pipeline.augmentation import Augmentation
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
