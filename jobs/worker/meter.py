"""The metrics of training, and the workers' votes. Both come from the exchange, a few steps after they were made."""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Diverged, Progress, Task, Training
from vitrail.jobs.worker import memory
from vitrail.jobs.worker.bad_samples import BadSamples
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.distinct import DistinctBadImages
from vitrail.jobs.worker.exchange import Exchange, Row
from vitrail.model.cost import published_flops
from vitrail.pipeline.loading.prefetch import Inputs

LONG_STEP_SECONDS = 5

# Dense bf16 TFLOP/s, from the makers' data sheets. The first name that a card's name holds is the one.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}
_PEAKS |= {"L40S": 362, "L40": 181, "L4": 121}


def peak_flops(device: torch.device) -> float | None:
    """Return the device's peak bf16 FLOP/s, or None if it is not a GPU in the table."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((teraflops * 1e12 for card, teraflops in _PEAKS.items() if card in name), None)


class Votes(NamedTuple):
    """Requests that any one worker can make for all, since clocks and messages differ between workers."""

    pause: bool = False
    overdue: bool = False  # a checkpoint, by the clock


class Meter:
    """Reduces each step's loss across workers, checks that it is finite, and logs it with the speed of training."""

    def __init__(
        self,
        task: Task,
        training: Training,
        context: WorkerContext,
        journal: Journal,
        step: int,
        counters: Mapping[str, Any],
        observe: Callable[[Mapping[str, float]], None] = lambda _: None,
    ) -> None:
        """`step` and `counters` are those of the checkpoint that training goes on from.

        `observe` is given the parts of each step's loss.
        """
        self._observe = observe
        self._training, self._context, self._journal = training, context, journal
        self._exchange = Exchange(context.world, context.exchange_seconds, self._take_reduced_step)
        self._bad_images = DistinctBadImages(training.sampler, context.world, counters.get("bad_images", ()))
        empty_captions = sum(dataset.captions.empty for dataset in training.sampler.datasets if dataset.captions)
        self._bad = BadSamples(context, task.max_bad_samples, len(self._bad_images.known), empty_captions)
        self._votes = Votes()  # of the last step that has been reduced
        self._step = self._logged_step = step
        self._started = self._step_ended = time.monotonic()
        self._durations: deque[float] = deque()  # of the steps that have not been reduced
        self._seconds = self._waited = 0.0  # since the last step that was logged
        self._hours_before: float = counters.get("device_hours", 0)
        self._step_seconds: float = counters.get("step_seconds", 0)
        self._usual_seconds: float | None = None
        self._latest: dict[str, float] = {}
        self._part_names: Sequence[str] = ()
        self._task, self._flops_per_image = task, 0
        size, passes = memory.training_pass(task, context.world.size)
        self._micro_batch_size = size if passes > 1 or context.world.device.type == "cuda" else None
        peak = peak_flops(context.world.device) if task.execution.uses_bf16(gpu=True) else None
        if training.optimization.freeze_backbone:
            peak = None  # the count below assumes a whole backward pass
        self._mfu_per_image = task.work.flops / (peak * context.world.size) if peak else 0

    def record(self, inputs: Inputs, result: Tensor, part_names: Sequence[str], votes: Votes) -> None:
        """Queue a step's result from `Learner.step`, which lies on the device, with this worker's votes."""
        self._part_names = part_names
        began, self._step_ended = self._step_ended, time.monotonic()
        self._durations.append(self._step_ended - began)
        self._bad.name(inputs.batch)
        self._exchange.add([self._bad_images.find(inputs.batch)], [inputs.waited, *votes], result)

    def settle(self) -> None:
        """Wait for the device and the other workers, and check every step so far."""
        self._exchange.settle()
        self._count_bad_images()

    def take_votes(self) -> Votes:
        """Return the votes of the last step that has been reduced, and clear them."""
        votes, self._votes = self._votes, Votes()
        return votes

    def counters(self) -> dict[str, Any]:
        """Return the running totals, for a checkpoint."""
        return {
            "bad_samples": self._bad.count,
            "bad_images": sorted(self._bad_images.known),
            "device_hours": self._device_hours,
            "step_seconds": self._step_seconds,
        }

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Leave the time spent in this block out of the speed of training."""
        self.settle()
        started = time.monotonic()
        yield
        self._step_ended += time.monotonic() - started

    @property
    def _device_hours(self) -> float:
        return self._hours_before + (time.monotonic() - self._started) * self._context.world.size / 3600

    def _take_reduced_step(self, sums: Row, maxima: Row) -> None:
        """Check and log one step, from its values reduced over all workers."""
        bad_images, loss_sum, weight, norm_sum, *part_sums = sums
        waited, *votes = maxima  # all wait for the worker that waits longest
        training, world, seconds = self._training, self._context.world, self._durations.popleft()
        self._step, self._votes = self._step + 1, Votes(*map(bool, votes))
        self._seconds += seconds
        self._waited += waited
        self._add_step_time(seconds, waited)
        self._bad_images.take_step(int(bad_images))
        loss, norm = loss_sum / max(weight, 1), norm_sum / world.size
        if not math.isfinite(loss + norm):
            if world.is_main:  # so that the journal says how far training came
                lr = training.optimization.learning_rate(self._step)
                self._journal.log(self._step, {"train/lr": lr, "speed/device_hours": self._device_hours})
            raise Diverged(
                f"The loss or its gradient is not finite at step {self._step} (loss {loss:.4g}, gradient norm "
                f"{norm:.4g}). A lower optimizer.lr or more optimizer.warmup_steps often helps. To see that "
                f"step's batch: {training.peek} --step {self._step} --png batch.png"
            )
        parts = {name: part_sum / max(weight, 1) for name, part_sum in zip(self._part_names, part_sums, strict=True)}
        if weight:
            self._observe(parts)
        if self._step % training.cadence.log_every == 0 or self._step == training.optimization.steps:
            self._count_bad_images()
            self._log(loss, norm, parts)
        if world.is_main:
            self._context.reporter.report(self._progress())

    def _count_bad_images(self) -> None:
        if new := self._bad_images.merge():
            sampler = self._training.sampler
            self._bad.add(new, read=min(self._step * sampler.batch_size, sampler.samples))

    def _add_step_time(self, seconds: float, waited: float) -> None:
        """Add a step's useful time, for goodput. The first step's wait for its stream and a stall count as lost."""
        usual = self._usual_seconds
        if usual is None:
            spent = max(0, seconds - waited)
            self._usual_seconds = spent
        else:
            spent = min(seconds, max(LONG_STEP_SECONDS, 10 * usual))
            self._usual_seconds = 0.9 * usual + 0.1 * spent
        self._step_seconds += spent

    def _speed(self) -> float:
        """Return the images a second since the last step that was logged."""
        return (self._step - self._logged_step) * self._training.sampler.batch_size / self._seconds

    def _log(self, loss: float, norm: float, parts: Mapping[str, float]) -> None:
        self._latest = {
            "train/loss": loss,
            **{f"train/{name}": value for name, value in parts.items()},
            "train/lr": self._training.optimization.learning_rate(self._step),
            "train/grad_norm": norm,
            "data/bad_samples": self._bad.count,
            "speed/images_per_second": self._speed(),
            "speed/data_wait": min(1, self._waited / self._seconds),
            "speed/device_hours": self._device_hours,
        }
        if self._micro_batch_size:
            self._latest["speed/micro_batch_size"] = self._micro_batch_size
        if self._mfu_per_image:
            self._latest["speed/mfu"] = self._speed() * self._mfu_per_image
        if self._context.world.is_main:
            self._journal.log(self._step, self._latest)
        self._logged_step, self._seconds, self._waited = self._step, 0.0, 0.0

    def _progress(self) -> Progress:
        step, sampler, optimization = self._step, self._training.sampler, self._training.optimization
        speed = self._latest.get("speed/images_per_second")
        if not speed and step > self._logged_step + 1:  # one step says more of the start-up than of the rest
            speed = self._speed()
        if not self._flops_per_image and (step > 1 or step == optimization.steps):  # so as not to delay the first
            self._flops_per_image = published_flops(self._task.setup)
        return Progress(
            "training",
            step,
            optimization.steps,
            loss=self._latest["train/loss"] if step == self._logged_step else None,
            images_per_second=speed,
            seconds_left=(optimization.steps - step) * sampler.batch_size / speed if speed else speed,
            data_wait=self._latest.get("speed/data_wait"),
            epochs=optimization.steps * sampler.batch_size / sampler.samples,
            lr=optimization.learning_rate(step),
            step_seconds=self._step_seconds,
            flops_per_image=self._flops_per_image or None,
        )
