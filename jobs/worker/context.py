"""One worker's place in a run: the other workers, its source of batches and its reporter."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Protocol

from vitrail.jobs.task import Progress, Reader, Task
from vitrail.model.training.distributed import Distributed
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import BatchSpec, one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.prefetch import Inputs, to_device
from vitrail.pipeline.sampling.order import worker_slots
from vitrail.pipeline.sampling.sampler import EvalSampler, TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation


class Reporter(Protocol):
    """A worker's channel to the driver. No call waits for an answer."""

    def report(self, progress: Progress) -> None:
        """Send the task's progress."""

    def say(self, level: int, message: str) -> None:
        """Write a message in the driver's log, at a level of `logging`."""

    def pause_wanted(self) -> bool:
        """Return whether this worker has been asked to save its work and stop."""


@dataclass(frozen=True)
class WorkerContext:
    """Everything that a worker needs to run a task, apart from the task itself."""

    world: Distributed
    reader: Reader
    reporter: Reporter
    exchange_seconds: float = 0.5  # how late metrics and votes may be; 0 waits for them at every step
    on_batch: Callable[[], None] = lambda: None
    groups: int = 1  # of workers, side by side on the same nodes

    def inputs(self, sampler: TrainSampler | EvalSampler, steps: range, classes: int) -> Generator[Inputs, None, None]:
        """Yield this worker's slice of each step, on its device."""
        slots = worker_slots(sampler.batch_size, self.world.rank, self.world.size)
        with closing(to_device(self.reader(sampler, steps, slots), sampler.spec, classes, self.world.device)) as stream:
            for inputs in stream:
                self.on_batch()
                yield inputs

    def scoring_batch_size(self, task: Task, samples: int) -> int:
        """Return the batch size, of all workers together, for scoring `samples` images. Each worker's is even."""
        per_worker = min(task.execution.scoring_batch_size, math.ceil(samples / self.world.size))
        return (per_worker + per_worker % 2) * self.world.size

    def scoring_passes(self, task: Task, batch_size: int) -> int:
        """Return the forward passes that each worker makes of its slice of a scoring batch."""
        return math.ceil(batch_size / self.world.size / task.execution.scoring_batch_size)


def scoring_spec(card: Card, crop: Crop | None = None) -> BatchSpec:
    """Return the batch that scoring gives a network: each image once, cropped and normalised as its card says."""
    normalise = Augmentation(mean=card.mean, std=card.std)
    return one_view(card.architecture.resolution, crop or Crop(*card.cropping), normalise)
