"""What `keep_best` makes of a training stage's task and identity."""

import dataclasses
from typing import Any

from vitrail.cluster.errors import UserError, nearest
from vitrail.jobs.task import KeepBest, Scoring, Task
from vitrail.pipeline.dataset import Dataset

EVALUATIONS = 10  # in a stage that does not say how often


def watching(task: Task, metric: str, patience: int | None) -> Task:
    assert task.training
    signs = dict(task.metrics)
    if metric not in signs:
        advice = nearest(metric, signs) if signs else "List a dataset under `eval`."
        raise UserError(f"keep_best: the stage has no metric `{metric}`. {advice}")
    watched, _ = _source(task, metric)
    regular = dataclasses.replace(watched, every=watched.every or -(-task.steps // EVALUATIONS))
    training = dataclasses.replace(task.training, keep_best=KeepBest(metric, signs[metric], patience))
    scorings = tuple(regular if each is watched else each for each in task.scorings)
    return dataclasses.replace(task, training=training, scorings=scorings)


def identity(task: Task, metric: str) -> dict[str, Any]:
    """The evaluation that picks the weights decides the result, as no other does."""
    scoring, query = _source(task, metric)
    settings = {"every": scoring.every, "resize": task.card.cropping, "data": query.identity()}
    return settings | {"support": scoring.decided_by(task) if scoring.support else None}


def _source(task: Task, metric: str) -> tuple[Scoring, Dataset]:
    return next((s, q) for s in task.scorings for q in s.queries if metric in dict(task.metrics_of(s, q)))
