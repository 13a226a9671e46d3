"""The metrics of an evaluation. Targets are multi-hot, [n, classes], and a guess is right if it is among them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

from vitrail.model.objectives.classify import Classify

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.model.training.distributed import Distributed


@dataclass(frozen=True)
class Mean:
    """A metric that is the mean of one value for each image."""

    values: Callable[[Tensor, Tensor, Classify], Tensor]
    sign: int = 1  # -1 if lower is better


def _hits(guesses: int) -> Mean:
    return Mean(lambda logits, targets, _: targets.gather(1, logits.topk(min(guesses, logits.shape[1]))[1]).any(1))


METRICS = {
    "top1": _hits(1),
    "top5": _hits(5),
    "loss": Mean(lambda logits, targets, objective: objective.losses(logits, targets), sign=-1),
}


class Tally:
    """One worker's sums for every metric. Images with no label or no weight are left out."""

    def __init__(self, objective: Classify) -> None:
        self._objective = objective
        self._sums: dict[str, Tensor] = {}

    def update(self, logits: Tensor, targets: Tensor, weights: Tensor) -> None:
        counted = (weights > 0) & (targets.sum(1) > 0)
        columns = {name: metric.values(logits, targets, self._objective) for name, metric in METRICS.items()}
        for name, column in (columns | {"count": counted}).items():
            self._sums[name] = self._sums.get(name, 0) + column.double().where(counted, 0).sum()

    def result(self, world: Distributed) -> dict[str, float]:
        """Over all workers. It is empty if no image counted."""
        *sums, count = world.all_reduce([total.item() for total in self._sums.values()])
        return dict(zip(METRICS, (total / count for total in sums), strict=True), count=int(count)) if count else {}
