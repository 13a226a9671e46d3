"""A stage's trials, given what the stages before it made: which of them run, in which folders, and which wins."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import cast

from vitrail.jobs.driver.folders import StageFolders, weights_of
from vitrail.jobs.driver.identity import Identity, identify
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Results, Trial, of_objective, resolve
from vitrail.jobs.task import Task
from vitrail.model.weights.store import Weights, open_weights


def record_results(
    job: Job, assets: Assets, trials: dict[str, list[Trial]], results: Results, finished: Sequence[tuple[Trial, Task]]
) -> None:
    """Add what one stage's finished trials have made to `results`.

    If that is a dataset, the later stages of `trials` are worked out again, with it in place of its stand-in.
    """
    every_reads = [earlier for stage in trials.values() for trial in stage for earlier in trial.reads.values()]
    for trial, task in finished:
        if task.training and (location := weights_of(task.folder)):
            results[trial] = open_weights(location)
        elif trial in every_reads:
            results[trial] = trial.settings.made_dataset(trial.stage, task)
    if any(trial in every_reads for trial, _ in finished):
        names = list(trials)
        settled = {name: trials[name] for name in names[: names.index(finished[0][0].stage) + 1]}
        trials.update(resolve(job, assets, names[-1], settled, results))


def place(
    candidates: list[Trial], results: Results, folders: StageFolders, *, restart: bool = False, refuse: bool = True
) -> list[tuple[Trial, Task, Identity]]:
    """Return the trials whose earlier trials have finished, each with their weights and its folder filled in."""
    trials = [trial for trial in candidates if all(earlier in results for earlier in trial.needs)]
    tasks = [
        _with_weights(trial.task, {key: cast(Weights, results[followed]) for key, followed in trial.follows.items()})
        for trial in trials
    ]
    identities = [identify(trial.settings, task) for trial, task in zip(trials, tasks, strict=True)]
    assigned = folders.assign(list(zip(trials, identities, strict=True)), restart, refuse)
    tasks = [dataclasses.replace(task, folder=folder) for task, folder in zip(tasks, assigned, strict=True)]
    return list(zip(trials, tasks, identities, strict=True))


def _with_weights(task: Task, made: Mapping[str, Weights]) -> Task:
    return dataclasses.replace(
        task, source=made.get("from", task.source), sources={**task.sources, **of_objective(made)}
    )


def winner(select: str, task: Task, metrics: Sequence[Mapping[str, float]]) -> int:
    """Return the place of the best metrics, and of equals the first. A missing or non-finite score always loses."""
    sign = dict(task.metrics)[select]
    ranks = [sign * scores[select] if is_finite(scores.get(select)) else -math.inf for scores in metrics]
    return ranks.index(max(ranks))


def is_finite(score: float | None) -> bool:
    """Return whether a stored score is a number. One that was not finite is stored as null."""
    return score is not None and math.isfinite(score)
