"""Stopping a run whose features collapse, and keeping its last good weights."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from typing import Any

from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.task import Diverged, Task
from vitrail.model.training.step import Learner
from vitrail.model.weights.store import save_weights

FOLDER = "last-good-weights"

_WINDOWS, _FEWEST_STEPS, _MOST_STEPS = 20, 5, 100  # a run is judged in so many windows, each of so many steps
# Shares of the highest mean that any window has had. Above GOOD the weights are copied, and below COLLAPSED it stops.
_GOOD_RANK, _COLLAPSED_RANK = 0.7, 0.3
_GOOD_SPREAD, _COLLAPSED_SPREAD = 0.3, 0.02


@dataclass
class _Record:
    """What the guard has seen. It is part of each checkpoint, so a resumed run stops at the same step."""

    steps: int = 0  # in this window; the next two are sums over them
    rank: float = 0
    spread: float = 0
    highest_rank: float = 0
    highest_spread: float = 0
    good_step: int = 0


class CollapseGuard:
    """Watches the features' rank and spread. For an objective that does not ask for that, it does nothing."""

    def __init__(self, task: Task, learner: Learner) -> None:
        self._task, self._learner, self._record = task, learner, _Record()
        self._is_on = learner.objective.watches_features
        self._window = min(max(math.ceil(task.steps / _WINDOWS), _FEWEST_STEPS), _MOST_STEPS)
        self._good = {name: live.clone() for name, live in learner.weights().items()} if self._is_on else {}

    def observe(self, parts: Mapping[str, float]) -> None:
        """Take in the parts of one step's loss."""
        if self._is_on:
            self._record.steps += 1
            self._record.rank += parts["effective_rank"]
            self._record.spread += parts["spread"]

    def is_due(self, step: int) -> bool:
        """Return whether a window ends at this step."""
        return self._is_on and (step % self._window == 0 or step == self._task.steps)

    def check(self, step: int) -> None:
        """Judge the window, all of whose steps must have been observed. Raise `Diverged` if the features collapsed."""
        record = self._record
        if not record.steps:
            return
        rank, spread = record.rank / record.steps, record.spread / record.steps
        record.steps, record.rank, record.spread = 0, 0, 0
        record.highest_rank, record.highest_spread = max(record.highest_rank, rank), max(record.highest_spread, spread)
        if rank < _COLLAPSED_RANK * record.highest_rank or spread < _COLLAPSED_SPREAD * record.highest_spread:
            raise Diverged(
                f"The features have collapsed by step {step}: their effective rank is {rank:.3g} and was "
                f"{record.highest_rank:.3g}, and their spread is {spread:.3g} and was {record.highest_spread:.3g}. "
                "Lower optimizer.lr, or raise objective.momentum or objective.koleo."
            )
        if rank >= _GOOD_RANK * record.highest_rank and spread >= _GOOD_SPREAD * record.highest_spread:
            record.good_step = step
            with self._learner.final_weights():
                for name, live in self._learner.weights().items():
                    self._good[name].copy_(live)

    @contextmanager
    def saving_if_diverged(self) -> Iterator[None]:
        """If training diverges within this block, save the last good weights, and add their place to the error."""
        try:
            yield
        except Diverged as error:
            if not self._is_on:
                raise
            location, replica = storage.join(self._task.folder, FOLDER), self._learner.replica
            tensors = self._learner.as_saved(self._good)
            if replica.world.is_main:
                save_weights(location, self._task.card, tensors)
            kept = f"The last good weights, of step {self._record.good_step}, are in {storage.redact(location)}"
            raise Diverged(f"{error}\n{kept}") from None

    def state(self) -> dict[str, Tensor]:
        """Return the last good weights, named as they are in a checkpoint."""
        return {f"last_good.{name}": tensor for name, tensor in self._good.items()}

    def counters(self) -> dict[str, Any]:
        """Return what it has seen, for a checkpoint."""
        return {"collapse": asdict(self._record)} if self._is_on else {}

    def resume(self, counters: Mapping[str, Any]) -> None:
        """Restore what `counters` gave to a checkpoint."""
        self._record = _Record(**counters.get("collapse", {}))
