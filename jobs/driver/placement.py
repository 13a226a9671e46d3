"""A stage's trials, given what the stages before it made: which of them run, in which folders, and which wins."""

import dataclasses
from collections.abc import Mapping, Sequence

from vitrail.jobs.driver.folders import StageFolders
from vitrail.jobs.driver.identity import Identity, identify
from vitrail.jobs.settings.trials import Trial
from vitrail.jobs.task import Task
from vitrail.model.weights.store import Weights

Results = dict[Trial, Weights]  # of the trials that later stages follow


def place(
    candidates: list[Trial], results: Results, folders: StageFolders, *, restart: bool = False, refuse: bool = True
) -> list[tuple[Trial, Task, Identity]]:
    """The trials whose source is there, each with its source and folder filled in."""
    trials = [trial for trial in candidates if trial.parent is None or trial.parent in results]
    tasks = [dataclasses.replace(t.task, source=results[t.parent]) if t.parent else t.task for t in trials]
    identities = [identify(trial.settings, task) for trial, task in zip(trials, tasks, strict=True)]
    assigned = folders.assign(list(zip(trials, identities, strict=True)), restart, refuse)
    tasks = [dataclasses.replace(task, folder=folder) for task, folder in zip(tasks, assigned, strict=True)]
    return list(zip(trials, tasks, identities, strict=True))


def winner(select: str, task: Task, metrics: Sequence[Mapping[str, float]]) -> int:
    """Which trial's metrics are best. Of equals, the first."""
    sign = dict(task.metrics)[select]
    return max(range(len(metrics)), key=lambda i: sign * metrics[i][select])
