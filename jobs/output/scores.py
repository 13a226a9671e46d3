"""A trial's stored scores, each named by what decides it. So adding an evaluation set only evaluates that set."""

import dataclasses
import hashlib
import json
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.task import Evaluation, Probe, Task
from vitrail.pipeline.dataset import Dataset

FORMAT = 1


def of_evaluation(task: Task, evaluation: Evaluation) -> str:
    return _location(task, evaluation.dataset, task.objective.loss, evaluation.predictions)


def of_probe(task: Task, probe: Probe, query: Dataset) -> str:
    return _location(task, query, probe.support.identity(), probe.shots, probe.repeats)


def write(location: str, metrics: dict[str, float]) -> None:
    storage.write_json(location, FORMAT, {"metrics": metrics})


def stored(task: Task) -> tuple[dict[str, float], Task]:
    """The task's metrics that are stored, and the task with only the scores that are not."""
    metrics: dict[str, float] = {}

    def is_missing(location: str) -> bool:
        if found := storage.exists(location):
            metrics.update(storage.read_json(location, FORMAT)["metrics"])
        return not found

    evaluations = tuple(each for each in task.evaluations if is_missing(of_evaluation(task, each)))
    probes = []
    for probe in task.probes:
        if queries := tuple(query for query in probe.queries if is_missing(of_probe(task, probe, query))):
            probes.append(dataclasses.replace(probe, queries=queries))
    return metrics, dataclasses.replace(task, evaluations=evaluations, probes=tuple(probes))


def _location(task: Task, dataset: Dataset, *settings: Any) -> str:
    decided_by = json.dumps([dataset.identity(), task.card.resize, *settings], sort_keys=True)
    digest = hashlib.sha256(decided_by.encode()).hexdigest()[:16]
    return storage.join(task.folder, "scores", f"{dataset.name}-{digest}.json")
