"""Keeps a running trial's `uptime.json`."""

import logging
import time
from collections.abc import Callable
from typing import Any, Self

from vitrail.cluster import storage
from vitrail.jobs.output.uptime import Uptime, figures
from vitrail.jobs.task import Progress, Task
from vitrail.model.training import checkpoint_store

logger = logging.getLogger(__name__)


class Goodput:
    """Measures the share of a trial's wall time that went on work that was kept, and counts its restarts."""

    def __init__(self, task: Task, is_trained: bool, on_change: Callable[[dict[str, Any]], None]) -> None:
        self._task, self._is_trained, self._on_change = task, is_trained, on_change
        self._uptime = Uptime.read(task.folder) or Uptime(inherited_seconds=self._checkpointed_seconds())
        # Scores that are added to a finished training are no part of its time.
        self._counts = not is_trained or self._uptime.running_since is not None
        self._uptime.note_lost_driver(task.folder)
        self._scoring: tuple[float, float] | None = None  # the first and the last news of it from these workers

    def __enter__(self) -> Self:
        self._store(running=True)
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        self._keep_scoring()
        self._store(running=False, is_cut_short=error is not None)

    def hear(self, progress: Progress) -> None:
        """Update the time spent on kept work from a worker's progress report."""
        if progress.step_seconds is not None:
            self._uptime.kept_seconds = progress.step_seconds - self._uptime.inherited_seconds
            if progress.step == progress.steps:
                self._is_trained = True
                self._store(running=True)
        elif not self._task.training:
            started = self._scoring[0] if self._scoring else time.monotonic()
            self._scoring = started, time.monotonic()

    def restarted(self) -> None:
        """Count a restart, and drop the time of the work that it lost."""
        self._uptime.restarts += 1
        if self._task.part_folders:  # those that were written are kept
            self._keep_scoring()
        self._scoring = None
        self._store(running=True, is_cut_short=True)

    def _keep_scoring(self) -> None:
        if self._scoring:
            self._uptime.kept_seconds += self._scoring[1] - self._scoring[0]

    def _checkpointed_seconds(self) -> float:
        if not self._task.training:
            return 0
        commit = checkpoint_store.latest(storage.join(self._task.folder, "checkpoints"))
        return commit.counters.get("step_seconds", 0) if commit else 0

    def _store(self, *, running: bool, is_cut_short: bool = False) -> None:
        try:
            with storage.patience(5):  # the figures are written again later, and must hold nothing up
                if is_cut_short and self._task.training and not self._is_trained:
                    self._uptime.kept_seconds = max(0, self._checkpointed_seconds() - self._uptime.inherited_seconds)
                if self._counts:
                    self._uptime.write(self._task.folder, running=running)
                    self._on_change(figures([self._uptime]))
        except OSError as error:
            logger.warning("%s", storage.redact(f"Goodput was not stored this time: {error}"))
