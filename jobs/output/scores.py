"""A trial's stored scores, each named by what decides it. So adding an evaluation set only evaluates that set."""

import dataclasses
import hashlib
import json

from vitrail.cluster import storage
from vitrail.jobs.task import Scoring, Task
from vitrail.pipeline.dataset import Dataset

FORMAT = 1


def location_of(task: Task, scoring: Scoring, query: Dataset) -> str:
    decided_by = json.dumps([query.identity(), task.card.resize, *scoring.decided_by(task)], sort_keys=True)
    digest = hashlib.sha256(decided_by.encode()).hexdigest()[:16]
    return storage.join(task.folder, "scores", f"{query.name}-{digest}.json")


def write(location: str, metrics: dict[str, float]) -> None:
    storage.write_json(location, FORMAT, {"metrics": metrics})


def stored(task: Task) -> tuple[dict[str, float], Task]:
    """The task's metrics that are stored, and the task with only the scores that are not."""
    metrics: dict[str, float] = {}

    def is_missing(location: str) -> bool:
        if found := storage.exists(location):
            metrics.update(storage.read_json(location, FORMAT)["metrics"])
        return not found

    left = []
    for scoring in task.scorings:
        if queries := tuple(query for query in scoring.queries if is_missing(location_of(task, scoring, query))):
            left.append(dataclasses.replace(scoring, queries=queries))
    return metrics, dataclasses.replace(task, scorings=tuple(left))


def forget(task: Task, query: Dataset, metric: str) -> None:
    """Remove the stored scores that have this metric, whatever their settings."""
    for name in storage.names(folder := storage.join(task.folder, "scores")):
        if f"{query.name}/{metric}" in storage.read_json(storage.join(folder, name), FORMAT)["metrics"]:
            storage.remove(storage.join(folder, name))
