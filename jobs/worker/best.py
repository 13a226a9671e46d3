"""The weights of the best evaluation so far. They are part of each checkpoint, so a resume changes nothing."""

import logging
import math
from collections.abc import Callable, Mapping

from torch import Tensor

from vitrail.errors import counted
from vitrail.jobs.task import KeepBest
from vitrail.jobs.worker.context import WorkerContext

_STANDARD_ERRORS = 2  # a smaller difference between two scores is taken for noise


class Best:
    """Holds a copy of the weights that have scored best. Without `keep_best` it holds nothing and does nothing."""

    def __init__(
        self, settings: KeepBest | None, weights: Callable[[], dict[str, Tensor]], context: WorkerContext
    ) -> None:
        self._settings, self._weights, self._context = settings, weights, context
        self._tensors = {name: live.clone() for name, live in weights().items()} if settings else {}
        self.step: int | None = None  # of the best evaluation
        self._value = 0.0
        self._evaluations_without_gain = 0
        self._loss = 0.0  # on the same dataset; 0 where the metric has none beside it

    @property
    def is_out_of_patience(self) -> bool:
        """Whether `patience` evaluations in a row have shown no gain, so that training should stop."""
        if self._settings is None or not self._settings.patience:
            return False
        return self._evaluations_without_gain >= self._settings.patience

    def consider(self, step: int, metrics: Mapping[str, float]) -> None:
        """Copy the network's current weights if rank 0's scores show a gain. Of equal scores, the first is kept.

        The last evaluation needs no gain: it also wins if it is behind by no more than noise and has a lower loss.
        """
        settings = self._settings
        if not settings:
            return
        dataset = settings.metric.rpartition("/")[0]
        value, loss = self._context.world.broadcast((metrics.get(settings.metric), metrics.get(f"{dataset}/loss", 0.0)))
        if value is None or not math.isfinite(value):
            return
        if self.step is None or settings.sign * value > settings.sign * self._value:
            self._evaluations_without_gain = 0
        else:
            if step > settings.held_steps:
                self._evaluations_without_gain += 1
            is_last = step == settings.last_step or self.is_out_of_patience
            if not (is_last and loss < self._loss and is_noise(self._value, value, settings.samples)):
                return
        self.step, self._value, self._loss = step, value, loss if math.isfinite(loss) else 0.0
        for name, live in self._weights().items():
            self._tensors[name].copy_(live)

    def restore(self, last_step: int) -> None:
        """Put the best weights in the network."""
        settings = self._settings
        if not settings or self.step is None:
            return
        for name, live in self._weights().items():
            live.copy_(self._tensors[name])
        message = f"Keeping the weights of step {self.step}, with {settings.metric} {self._value:.4f}."
        if self.is_out_of_patience:
            evaluations = counted(self._evaluations_without_gain, "evaluation")
            message = f"Stopped at step {last_step}: no gain in {evaluations}. {message}"
        if self._context.world.is_main:
            self._context.reporter.say(logging.INFO, message)

    def state(self) -> dict[str, Tensor]:
        """Return the copied weights, named as they are in a checkpoint."""
        return {f"best.{name}": tensor for name, tensor in self._tensors.items()}

    def counters(self) -> dict[str, float]:
        """Return the best step, its score and its loss, and the evaluations since, for a checkpoint."""
        if self.step is None:
            return {}
        return {
            "best_step": self.step,
            "best_value": self._value,
            "best_loss": self._loss,
            "since_best": self._evaluations_without_gain,
        }

    def resume(self, counters: Mapping[str, float]) -> None:
        """Restore what `counters` gave to a checkpoint."""
        if "best_step" in counters:
            self.step, self._evaluations_without_gain = int(counters["best_step"]), int(counters["since_best"])
            self._value, self._loss = counters["best_value"], counters.get("best_loss", 0.0)


def is_noise(first: float, second: float, samples: float) -> bool:
    """Return whether two scores between 0 and 1, each measured on so many images, may differ by chance alone."""
    variance = first * (1 - first) + second * (1 - second)
    return samples * (first - second) ** 2 <= _STANDARD_ERRORS**2 * variance
