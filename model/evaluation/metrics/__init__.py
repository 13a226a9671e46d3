"""The metrics of an evaluation. Each is a file here and a line in the table. Importing them needs no torch."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from vitrail.model.evaluation.metrics import average_precision, balanced, calibration_error, f1, mean
from vitrail.model.evaluation.metrics.metric import Metric, Outputs, Problem, Score

if TYPE_CHECKING:
    from vitrail.model.training.distributed import Distributed

__all__ = ["METRICS", "Outputs", "Problem", "Score", "Tally"]

METRICS = {
    "top1": Metric("top-1", mean.Top1),
    "balanced_top1": Metric("balanced top-1", balanced.BalancedTop1),
    "top5": Metric("top-5", mean.Top5),
    "macro_f1": Metric("macro F1", f1.MacroF1),
    "map": Metric("mAP", average_precision.MeanAveragePrecision, applies=average_precision.applies),
    "ece": Metric(
        "ECE", calibration_error.CalibrationError, sign=-1, is_share=False, applies=calibration_error.applies
    ),
    "loss": Metric("loss", mean.Loss, sign=-1, is_share=False),
}


class Tally:
    """One worker's part of every metric that applies to a problem."""

    def __init__(self, problem: Problem) -> None:
        self._count = mean.Count(problem)
        self._parts = {name: metric.start(problem) for name, metric in METRICS.items() if metric.applies(problem)}

    def update(self, outputs: Outputs) -> None:
        """Add one batch to every metric."""
        for part in (self._count, *self._parts.values()):
            part.update(outputs)

    def result(self, world: Distributed, again: Iterable[Outputs]) -> dict[str, Score]:
        """Return the scores by name, which are the same on every worker, or nothing if no image has a label.

        `again` yields the same outputs once more, for a metric that needs a second pass.
        """
        count = self._count.result(world, again)
        if not count.value:
            return {}
        return {name: part.result(world, again) for name, part in self._parts.items()} | {"count": count}
