"""The scoring of a head that predicts numbers."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vitrail.cluster import storage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.evaluation.regression import REGRESSION_METRICS
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.image_names import names_digest

if TYPE_CHECKING:
    from vitrail.jobs.worker.scoring import Scorer


@dataclass(frozen=True)
class RegressionEvaluation(Scoring):
    """Compares the head's outputs with the targets, and stores a plot of the two and the predictions."""

    predictions: bool = False

    def cache_key(self, task: Task) -> list[Any]:
        return ["regression", self.predictions]

    def named_by(self, task: Task, query: Dataset) -> list[Any]:
        return [names_digest(query.index), query.expect_targets().names]

    def metrics(self) -> dict[str, int]:
        return {name: metric.sign for name, metric in REGRESSION_METRICS.items()}

    def predictions_of(self, task: Task, query: Dataset) -> str | None:
        return storage.join(task.folder, "predictions", f"{query.name}.parquet") if self.predictions else None

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        from vitrail.jobs.worker.regression import evaluate

        return (evaluate(query, scorer, self.predictions_of(scorer.task, query)) for query in self.queries)
