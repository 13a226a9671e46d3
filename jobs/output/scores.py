"""A trial's stored scores, each named by what decides it. So adding an evaluation set only evaluates that set."""

import dataclasses
import hashlib
import json

from vitrail.cluster import storage
from vitrail.jobs.output import breakdown
from vitrail.jobs.task import Scoring, Task
from vitrail.pipeline.dataset import Dataset

FORMAT = 1


def location_of(task: Task, scoring: Scoring, query: Dataset, folder: str = "scores") -> str:
    crop = task.card.resize if task.card.cropping[1:] == (None, "bilinear") else task.card.cropping
    decided_by = json.dumps([scoring.identity_of(query), crop, *scoring.decided_by(task)], sort_keys=True)
    digest = hashlib.sha256(decided_by.encode()).hexdigest()[:16]
    return storage.join(task.folder, folder, f"{query.name}-{digest}.json")


def write(location: str, metrics: dict[str, float]) -> None:
    storage.write_json(location, FORMAT, {"metrics": metrics})


def stored(task: Task) -> tuple[dict[str, float], Task]:
    """The task's metrics that are stored, and the task with only the scores that are missing or lack a wanted one."""
    metrics: dict[str, float] = {}

    def is_missing(scoring: Scoring, query: Dataset) -> bool:
        if not storage.exists(location := location_of(task, scoring, query)):
            return True
        metrics.update(found := storage.read_json(location, FORMAT)["metrics"])
        return any(name in task.wanted and name not in found for name, _ in task.metrics_of(scoring, query))

    left = []
    for scoring in task.scorings:
        if queries := tuple(query for query in scoring.queries if is_missing(scoring, query)):
            left.append(dataclasses.replace(scoring, queries=queries))
    return metrics, dataclasses.replace(task, scorings=tuple(left))


def breakdowns(task: Task) -> dict[str, str]:
    """By dataset, the locations of those that go with the task's stored scores."""
    pairs = ((scoring, query) for scoring in task.scorings for query in scoring.queries)
    places = ((query.name, location_of(task, scoring, query, breakdown.FOLDER)) for scoring, query in pairs)
    return {name: location for name, location in places if storage.exists(location)}


def forget(task: Task, query: Dataset, metric: str) -> None:
    """Remove the stored scores that have this metric, whatever their settings."""
    for name in storage.names(folder := storage.join(task.folder, "scores")):
        if f"{query.name}/{metric}" in storage.read_json(storage.join(folder, name), FORMAT)["metrics"]:
            storage.remove(storage.join(folder, name))
