"""VTAB-1k: the plain mean of 19 tasks, and of its three groups. Tasks are recognised by their datasets' names."""

import re
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from vitrail.jobs.report.naming import grouped
from vitrail.jobs.report.results import Result

# Patterns for a name in lower case, with all but letters and digits removed.
GROUPS = {
    "Natural": {
        "Caltech101": "caltech101|caltech(?!256)",
        "CIFAR-100": "cifar100",
        "DTD": "dtd",
        "Flowers-102": "flowers",
        "Pets": "pets|iiitpet",
        "SUN397": "sun397",
        "SVHN": "svhn",
    },
    "Specialised": {
        "Camelyon": "camelyon|pcam",
        "EuroSAT": "eurosat",
        "Resisc45": "resisc",
        "Retinopathy": "retinopathy",
    },
    "Structured": {
        "CLEVR count": "clevr.*count",
        "CLEVR distance": "clevr.*dist",
        "DMLab": "dmlab",
        "dSprites location": "dspr.*(loc|pos)",
        "dSprites orientation": "dspr.*ori",
        "KITTI distance": "kitti",
        "smallNORB azimuth": "norb.*azi",
        "smallNORB elevation": "norb.*ele",
    },
}
TASKS = {task: pattern for tasks in GROUPS.values() for task, pattern in tasks.items()}
MEAN = "VTAB-1k"


@dataclass(frozen=True)
class Vtab:
    """One model's scores. A mean is absent unless every one of its tasks has a score."""

    tasks: Mapping[str, Result]
    means: Mapping[str, Result]  # by group, and under MEAN


def task_of(dataset: str) -> str | None:
    """Return the VTAB task that a dataset's name stands for, or None."""
    plain = re.sub(r"[^a-z0-9]", "", dataset.lower())
    return next((task for task, pattern in TASKS.items() if re.search(pattern, plain)), None)


def vtab_scores(results: Sequence[Result]) -> list[Vtab]:
    """Return the VTAB scores of each model that was scored on at least one whole group of tasks."""
    scores = []
    for row in grouped(results, lambda result: (result.kind, result.model, result.variant, result.metric)):
        by_preference = sorted(row, key=lambda result: _preference(result.dataset))
        tasks = {task: result for result in by_preference if (task := task_of(result.dataset))}
        means = {
            name: _mean([tasks[task] for task in members], name if name == MEAN else f"VTAB {name.lower()}")
            for name, members in {MEAN: TASKS, **GROUPS}.items()
            if members.keys() <= tasks.keys()
        }
        if means:
            scores.append(Vtab(tasks, means))
    return scores


def _preference(dataset: str) -> int:
    """Rank a task's datasets: the test set, which is the one that counts, above its hold-out or training set."""
    words = set(re.split(r"[^a-z]+", dataset.lower()))
    if "test" in words:
        return 2
    if words & {"train", "val", "validation", "holdout", "dev"}:
        return 0
    return 1


def _mean(tasks: list[Result], name: str) -> Result:
    seeds = tasks[0].by_seeds.keys()
    if all(task.by_seeds.keys() == seeds for task in tasks):
        by_seeds = {seed: statistics.fmean(task.by_seeds[seed] for task in tasks) for seed in seeds}
    else:  # no deviation can be given
        by_seeds = {(): statistics.fmean(task.mean for task in tasks)}
    return replace(tasks[0], dataset=name, by_seeds=by_seeds)
