"""Few-shot accuracy on some datasets, from support sets drawn from another: as a stage, or while training."""

import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np

from vitrail.cluster.fields import INCIDENTAL, Count, Filled, Listed, Name, Names, Within
from vitrail.jobs.stages.knn import not_finite
from vitrail.jobs.stages.stage import From, Given, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.evaluation.sizes import ridge_bytes
from vitrail.model.objectives.classify import Classify
from vitrail.pipeline.sampling.support import support_sets

if TYPE_CHECKING:
    from vitrail.jobs.worker.scoring import Scorer


@dataclass(frozen=True, kw_only=True)
class Shots:
    train: Name
    eval: Annotated[Names, Filled, INCIDENTAL]
    shots: Annotated[tuple[Count, ...], Filled, Listed, INCIDENTAL] = (1, 5, 10, 25)
    repeats: Annotated[int, Within(ge=1, le=1000)] = 3

    def scoring(self, given: Given, every: int | None = None) -> "Probe":
        support = given.dataset(self.train)
        support.expect_labels()
        queries = tuple(given.dataset(name).numbered_as(support.classes, support.class_names) for name in self.eval)
        return Probe(queries, every, support, tuple(sorted(set(self.shots))), self.repeats)


@dataclass(frozen=True, kw_only=True)
class Fewshot(Shots, Stage):
    title = "Few-shot"

    source: From = field()

    def uses(self) -> dict[str, list[str]]:
        return super().uses() | {"train": [self.train]}

    def task(self, given: Given) -> Task:
        card = self._card(given)
        return self._task(given, card, objective=Classify(card.loss), scorings=(self.scoring(given),))

    def identity(self, task: Task) -> dict[str, Any]:
        [support] = [each.support.identity() for each in task.scorings if each.support]
        return super().identity(task) | {"seed": task.seed, "train": support, "repeats": self.repeats}


@dataclass(frozen=True)
class Probe(Scoring):
    shots: tuple[int, ...] = Shots.shots
    repeats: int = Shots.repeats

    def decided_by(self, task: Task) -> list[Any]:
        return [self.support and self.support.identity(), self.shots, self.repeats]

    def metrics(self) -> dict[str, int]:
        return {f"{shots}shot": 1 for shots in self.shots}

    def device_bytes(self, features: int, images: int, workers: int) -> int:
        assert self.support
        classes = self.support.classes
        return ridge_bytes(min(self.support.samples, max(self.shots) * classes), features, classes)

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        from vitrail.model.evaluation import fewshot

        assert self.support
        drawn = support_sets(self.support, max(self.shots), self.repeats, scorer.task.seed)  # [repeats, classes, shots]
        support = scorer.features(self.support, np.unique(drawn[drawn >= 0]))
        queries = [scorer.features(query) for query in self.queries]
        for dataset, columns in zip((self.support, *self.queries), (support, *queries), strict=True):
            own = int((~np.isfinite(columns[-1]).all(1)).sum()) if columns else 0  # only rank 0 has them
            if broken := scorer.context.world.all_reduce([own])[0]:
                raise not_finite(dataset, broken)
        if not scorer.context.world.is_main:
            return
        (ids, _, features), device = support, scorer.context.world.device
        metrics: list[dict[str, float]] = [{} for _ in queries]
        for shots in self.shots:
            accuracies = []  # [repeats, queries]
            for draw in drawn[:, :, :shots]:
                usable = np.isin(draw, ids)  # not padding, and not a bad sample
                ridge = fewshot.fit(
                    features[np.searchsorted(ids, draw[usable])], usable.nonzero()[0], len(draw), device
                )
                accuracies.append([ridge.accuracy(x, labels) for _, labels, x in queries])
            for found, draws in zip(metrics, zip(*accuracies, strict=True), strict=True):
                found |= {f"{shots}shot": statistics.fmean(draws), f"{shots}shot_std": statistics.pstdev(draws)}
        yield from metrics
