"""The metrics of training. Steps leave their results on the device, and they are fetched several steps at a time."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Diverged, Progress, Task, Training
from vitrail.jobs.worker.context import WorkerContext

LONGEST_UNCHECKED = 100  # steps that a non-finite loss may go unnoticed

# Dense bf16 TFLOP/s, from the makers' data sheets. The first name that a card's name holds is the one.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H200 NVL": 835, "H100": 989, "H200": 989, "B200": 2250, "A100": 312}
_PEAKS |= {"L40S": 362, "L40": 181, "L4": 121}


def peak_flops(device: torch.device) -> float | None:
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((teraflops * 1e12 for card, teraflops in _PEAKS.items() if card in name), None)


class Meter:
    def __init__(
        self, task: Task, training: Training, context: WorkerContext, journal: Journal, step: int, hours: float
    ) -> None:
        self._training, self._context, self._journal = training, context, journal
        self._results: list[Tensor] = []  # of the steps up to self._step that have not been fetched
        self._step = self._logged_step = step
        self._started = self._logged_at = time.monotonic()
        self._hours_before, self._waited = hours, 0.0
        self._latest: dict[str, float] = {}
        peak = peak_flops(context.world.device) if task.execution.uses_bf16(gpu=True) else None
        if training.optimization.freeze_backbone:
            peak = None  # the count below assumes a whole backward pass
        self._mfu_per_image = task.work.flops_done / (peak * context.world.size) if peak else 0

    @property
    def device_hours(self) -> float:
        return self._hours_before + (time.monotonic() - self._started) * self._context.world.size / 3600

    def record(self, step: int, result: Tensor, waited: float, bad_samples: int) -> None:
        """Take a step's result, and log it if it is due."""
        self._step = step
        self._results.append(result)
        self._waited += waited
        steps = self._training.optimization.steps
        if step % self._training.cadence.log_every == 0 or step == steps:
            self._log(step, bad_samples)
        elif len(self._results) >= LONGEST_UNCHECKED:
            self.fetch()
        if self._context.world.is_main:
            self._context.reporter.report(self._progress(step))

    def _progress(self, step: int) -> Progress:
        sampler, optimization = self._training.sampler, self._training.optimization
        speed = self._latest.get("speed/images_per_second")
        if not speed and step > self._logged_step + 1:  # one step says more of the start-up than of the rest
            speed = self._speed(step, time.monotonic())
        return Progress(
            "training",
            step,
            optimization.steps,
            loss=self._latest["train/loss"] if step == self._logged_step else None,
            images_per_second=speed,
            seconds_left=speed and (optimization.steps - step) * sampler.batch_size / speed,
            data_wait=self._latest.get("speed/data_wait"),
            epochs=optimization.steps * sampler.batch_size / sampler.samples,
            lr=optimization.learning_rate(step),
        )

    def _speed(self, step: int, now: float) -> float:
        """In images a second, since the last step that was logged."""
        return (step - self._logged_step) * self._training.sampler.batch_size / (now - self._logged_at)

    def fetch(self) -> tuple[float, float]:
        """Wait for the device, and check that every step was finite. Returns the last one's loss and gradient norm."""
        loss = norm = math.nan
        if self._results:
            world, first = self._context.world, self._step - len(self._results) + 1
            totals = world.all_reduce(torch.stack(self._results).flatten().tolist())
            self._results.clear()
            for step, at in enumerate(range(0, len(totals), 3), first):
                loss, norm = totals[at] / max(totals[at + 1], 1), totals[at + 2] / world.size
                if not math.isfinite(loss + norm):
                    raise Diverged(
                        f"The loss or its gradient is not finite at step {step} (loss {loss:.4g}, gradient norm "
                        f"{norm:.4g}). A lower optimizer.lr or more optimizer.warmup_steps often helps. To see that "
                        f"step's batch: {self._training.peek} --step {step} --png batch.png"
                    )
        return loss, norm

    @contextmanager
    def aside(self) -> Iterator[None]:
        """Time spent in this block does not count against the speed of training."""
        self.fetch()
        started = time.monotonic()
        yield
        self._logged_at += time.monotonic() - started

    def _log(self, step: int, bad_samples: int) -> None:
        loss, norm = self.fetch()
        world, now = self._context.world, time.monotonic()
        seconds, speed = now - self._logged_at, self._speed(step, now)
        self._latest = {
            "train/loss": loss,
            "train/lr": self._training.optimization.learning_rate(step),
            "train/grad_norm": norm,
            "data/bad_samples": bad_samples,
            "speed/images_per_second": speed,
            "speed/data_wait": min(1, world.all_reduce([self._waited])[0] / world.size / seconds),
            "speed/device_hours": self.device_hours,
        }
        if self._mfu_per_image:
            self._latest["speed/mfu"] = speed * self._mfu_per_image
        if world.is_main:
            self._journal.log(step, self._latest)
        self._logged_step, self._logged_at, self._waited = step, now, 0.0
