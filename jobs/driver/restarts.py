"""`max_restarts`, which a command's trials share. Progress renews it, so only a crash loop uses it up."""

import threading

from vitrail.cluster import storage
from vitrail.jobs.task import Task
from vitrail.model.training import checkpoint_store

Headway = tuple[int, ...]


def headway(task: Task) -> Headway:
    """Return how far a trial has come, as a tuple that grows with all work that a restart keeps."""
    if task.training:
        commit = checkpoint_store.latest(storage.join(task.folder, "checkpoints"))
        return 0, commit.step if commit else 0
    parts = sum(len(storage.names(folder)) for folder in task.part_folders)
    return 1, -sum(len(scoring.queries) for scoring in task.scorings), parts


class Restarts:
    """The count of restarts since the last progress, which threads share."""

    def __init__(self, limit: int) -> None:
        self.limit = limit
        self._used, self._lock = 0, threading.Lock()
        self._furthest: dict[str, Headway] = {}  # by trial, at its faults
        self._shared: Exception | None = None

    def renew(self) -> None:
        """Set the count back to zero."""
        with self._lock:
            self._used = 0

    def spend(self, trial: str, reached: Headway | None, shared: Exception | None) -> int:
        """Count a restart and return its number, starting afresh if the trial has `reached` further than before.

        A fault that is `shared` by all trials counts once.
        """
        with self._lock:
            if reached is not None and reached > self._furthest.setdefault(trial, reached):
                self._used, self._furthest[trial] = 0, reached
            already_counted = shared is not None and shared is self._shared and self._used > 0
            if not already_counted:
                self._used += 1
            self._shared = shared or self._shared
            return self._used
