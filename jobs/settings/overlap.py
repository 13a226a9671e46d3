"""Which datasets a job scores after training on which, so that `plan` and `run` can warn of shared images."""

from collections import defaultdict
from collections.abc import Iterable

from vitrail.jobs.task import Task
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.overlap import warn_of_overlap


def check_overlap(lineages: Iterable[list[Task]]) -> None:
    """Each lineage is a trial's task, and then those that its weights descend from."""
    trained: dict[str, Dataset] = {}
    scored: dict[str, dict[str, Dataset]] = defaultdict(dict)
    for lineage in lineages:
        before = [dataset for task in lineage if task.training for dataset in task.training.sampler.datasets]
        for scoring in lineage[0].scorings:
            learnt = {dataset.name: dataset for dataset in [*before, *filter(None, [scoring.support])]}
            trained |= learnt
            # Whoever scores the very dataset that trains knows it.
            for query in (query for query in scoring.queries if scoring.metrics() and query.name not in learnt):
                for name in learnt:
                    scored[name][query.name] = query
    for name, queries in scored.items():
        warn_of_overlap(trained[name], list(queries.values()))
