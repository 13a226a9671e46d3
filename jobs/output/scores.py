"""A trial's stored scores, each named by what decides it. So adding an evaluation set only evaluates that set."""

import dataclasses
import hashlib
import json
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import breakdown
from vitrail.jobs.task import Scoring, Task
from vitrail.pipeline.dataset import Dataset

FORMAT = 1


def location_of(task: Task, scoring: Scoring, query: Dataset, folder: str = "scores") -> str:
    """Return where a score is stored, or with another `folder`, a file that goes with it."""
    crop = task.card.resize if task.card.cropping[1:] == (None, "bilinear") else task.card.cropping
    digest = _hash([scoring.identity_of(query), crop, *scoring.cache_key(task)])
    return storage.join(task.folder, folder, f"{query.name}-{digest}.json")


def naming_of(task: Task, scoring: Scoring, query: Dataset) -> str | None:
    """Return a hash of what a score's predictions and breakdown depend on beside its location, such as names."""
    named_by = scoring.named_by(task, query)
    return _hash(named_by) if named_by else None


def write(task: Task, scoring: Scoring, query: Dataset, metrics: dict[str, float], tolerated: int) -> None:
    """Store a score. `tolerated` is the `max_bad_samples` that it could not have been measured without, or 0."""
    content = {"metrics": metrics, "named": naming_of(task, scoring, query), "tolerated": tolerated}
    storage.write_json(location_of(task, scoring, query), FORMAT, content)


def stored(task: Task) -> tuple[dict[str, float], Task]:
    """Return the task's stored metrics, and the task with only the scores that have yet to be measured."""
    metrics: dict[str, float] = {}
    unmeasured = []
    for scoring in task.scorings:
        missing = []
        for query in scoring.queries:
            content = _read_if_current(task, scoring, query)
            stored_metrics = content["metrics"] | scoring.seen.get(query.name, {}) if content else {}
            metrics |= stored_metrics
            lacks_wanted = any(
                name in task.wanted and name not in stored_metrics for name, _ in task.metrics_of(scoring, query)
            )
            if not content or lacks_wanted:
                missing.append(query)
        if missing:
            unmeasured.append(dataclasses.replace(scoring, queries=tuple(missing)))
    return metrics, dataclasses.replace(task, scorings=tuple(unmeasured))


def breakdowns(task: Task) -> dict[str, str]:
    """Return, by dataset, the locations of the breakdowns that go with the task's stored scores."""
    pairs = ((scoring, query) for scoring in task.scorings for query in scoring.queries)
    places = ((query.name, location_of(task, scoring, query, breakdown.FOLDER)) for scoring, query in pairs)
    return {name: location for name, location in places if storage.exists(location)}


def forget(task: Task, query: Dataset, metric: str) -> None:
    """Remove the stored scores that have this metric, whatever their settings."""
    folder = storage.join(task.folder, "scores")
    for name in storage.names(folder):
        if f"{query.name}/{metric}" in storage.read_json(storage.join(folder, name), FORMAT)["metrics"]:
            storage.remove(storage.join(folder, name))


def _read_if_current(task: Task, scoring: Scoring, query: Dataset) -> dict[str, Any] | None:
    """Return a stored score's file, unless it is missing or measuring again would give something else."""
    if not storage.exists(location := location_of(task, scoring, query)):
        return None
    content = storage.read_json(location, FORMAT)
    if (predictions := scoring.predictions_of(task, query)) and not storage.exists(predictions):
        return None
    if content.get("tolerated", 0) > (task.max_bad_samples or 0):
        return None
    if "named" in content and content["named"] != naming_of(task, scoring, query):
        return None
    return content if scoring.still_holds(task, query, content) else None


def _hash(settings: list[Any]) -> str:
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16]
