"""Applies `keep_best` to a training stage's task and to its identity."""

import dataclasses
import math
from typing import Any

from vitrail.errors import UserError, nearest
from vitrail.jobs.task import KeepBest, Scoring, Task
from vitrail.pipeline.dataset import Dataset

EVALUATIONS = 10  # in a stage that does not say how often
_MEANS_OVER_CLASSES = ("balanced_top1", "macro_f1", "map")


def watching(task: Task, metric: str, patience: int | None) -> Task:
    """Return the task, set to score `metric` at regular steps and to keep the weights that do best."""
    assert task.training
    signs = dict(task.metrics)
    if metric not in signs:
        advice = nearest(metric, signs) if signs else "List a dataset under `eval`."
        raise UserError(f"keep_best: the stage has no metric `{metric}`. {advice}")
    watched, query = _source(task, metric)
    regular = dataclasses.replace(watched, every=watched.every or math.ceil(task.steps / EVALUATIONS))
    held_steps = task.training.objective.parameter_rate("backbone").held_steps
    settings = KeepBest(metric, signs[metric], patience, task.steps, _effective_samples(query, metric), held_steps)
    training = dataclasses.replace(task.training, keep_best=settings)
    scorings = tuple(regular if scoring is watched else scoring for scoring in task.scorings)
    return dataclasses.replace(task, training=training, scorings=scorings)


def identity(task: Task, metric: str) -> dict[str, Any]:
    """Return the settings of the evaluation that picks the weights. Unlike other scorings, it changes the result."""
    scoring, query = _source(task, metric)
    settings = {"every": scoring.every, "resize": task.card.cropping, "data": query.identity()}
    return settings | {"support": scoring.cache_key(task) if scoring.support or task.card.text else None}


def _effective_samples(dataset: Dataset, metric: str) -> float:
    """Return the n for which the metric's variance is about p (1 - p) / n. Rare classes can lower it."""
    if metric.rpartition("/")[2] not in _MEANS_OVER_CLASSES:
        return dataset.samples
    counts = [count for count in dataset.class_counts().tolist() if count]
    return len(counts) ** 2 / sum(1 / count for count in counts) if counts else 0


def _source(task: Task, metric: str) -> tuple[Scoring, Dataset]:
    """Return the scoring that gives a metric, and the dataset that it is measured on."""
    pairs = ((scoring, query) for scoring in task.scorings for query in scoring.queries)
    return next((scoring, query) for scoring, query in pairs if metric in dict(task.metrics_of(scoring, query)))
