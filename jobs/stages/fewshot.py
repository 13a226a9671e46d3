"""Few-shot accuracy on some datasets, from support sets drawn from another: as a stage, or while training."""

import logging
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError, counted
from vitrail.job_keys import INCIDENTAL, Count, Filled, Listed, Name, Names, Within
from vitrail.jobs.stages.knn import not_finite
from vitrail.jobs.stages.stage import From, JobParts, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.evaluation.sizes import ridge_bytes
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling.support import support_sets

if TYPE_CHECKING:
    from vitrail.jobs.worker.scoring import Scorer

logger = logging.getLogger(__name__)

Columns = list[NDArray[Any]]  # ids [n], labels [n, most] and features [n, width]; only rank 0 has them


@dataclass(frozen=True, kw_only=True)
class Shots:
    """The keys that the `fewshot` stage and the few-shot probe share."""

    train: Name
    eval: Annotated[Names, Filled, INCIDENTAL]
    shots: Annotated[tuple[Count, ...], Filled, Listed, INCIDENTAL] = (1, 5, 10, 25)
    repeats: Annotated[int, Within(ge=1, le=1000)] = 3

    def scoring(self, job: JobParts, every: int | None = None) -> "Probe":
        """Return the scoring that these keys describe. `every` is the steps between scores while training."""
        support = job.dataset(self.train)
        support.expect_labels()
        queries = tuple(job.dataset(name).numbered_as(support.classes, support.class_names) for name in self.eval)
        return Probe(queries, every, support, self._existing_shots(support, queries), self.repeats)

    def _existing_shots(self, support: Dataset, queries: tuple[Dataset, ...]) -> tuple[int, ...]:
        """Return the shots that every class has images for. Only the default may be cut short."""
        counts = support.class_counts()
        needed = np.flatnonzero(sum((query.class_counts() for query in queries), counts))
        rarest = int(needed[counts[needed].argmin()]) if len(needed) else 0
        is_scored = support.name in self.eval
        most_shots = int(counts[rarest])
        if is_scored:
            most_shots -= 1
        shots = tuple(sorted({count for count in self.shots if count <= most_shots}))
        if set(shots) == set(self.shots):
            return shots
        reason = f"{support.name} has {counted(counts[rarest], 'image')} of the class {_class_name(support, rarest)!r}"
        if is_scored:
            reason += ", and one must be left to score"
        if shots and self.shots == Shots.shots:
            logger.info("Few-shot scores stop at %s: %s.", counted(shots[-1], "shot"), reason)
            return shots
        remedy = f"Keep `shots` to {most_shots} or fewer" if most_shots > 0 else "Give it more images of that class"
        raise UserError(f"There is no {max(self.shots)}-shot score: {reason}. {remedy}.")


@dataclass(frozen=True, kw_only=True)
class Fewshot(Shots, Stage):
    """The `fewshot` stage, which scores frozen features with a linear classifier fitted to a few images a class."""

    title = "Few-shot"

    source: From = field()

    def uses(self) -> dict[str, list[str]]:
        return super().uses() | {"train": [self.train]}

    def task(self, job: JobParts) -> Task:
        card = self._card(job)
        return self._task(job, card, loss_fn=ClassificationLoss(card.loss), scorings=(self.scoring(job),))

    def identity(self, task: Task) -> dict[str, Any]:
        [support] = [scoring.support.identity() for scoring in task.scorings if scoring.support]
        return super().identity(task) | {"seed": task.seed, "train": support, "repeats": self.repeats}


@dataclass(frozen=True)
class Probe(Scoring):
    """Fits a ridge regression to each support set, and gives the mean and deviation of its accuracy over repeats."""

    shots: tuple[int, ...] = Shots.shots
    repeats: int = Shots.repeats

    def cache_key(self, task: Task) -> list[Any]:
        return [self.support.identity() if self.support else None, self.shots, self.repeats]

    def metrics(self) -> dict[str, int]:
        return {f"{shots}shot": 1 for shots in self.shots}

    def device_bytes(self, features: int, images: int, workers: int) -> int:
        assert self.support
        classes = self.support.classes
        return ridge_bytes(min(self.support.samples, max(self.shots) * classes), features, classes)

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        from vitrail.model.evaluation import fewshot

        assert self.support
        drawn, support = self._draw(self.support, scorer)
        queries = [_finite_features(query, scorer) for query in self.queries]
        if not scorer.context.world.is_main:
            return
        ids, _, features = support
        device = scorer.context.world.device
        metrics: list[dict[str, float]] = [{} for _ in queries]
        for shots in self.shots:
            accuracies = []  # [repeats, queries]
            for draw in drawn[:, :, :shots]:
                chosen = draw[draw >= 0]  # a class that no dataset has is all padding
                chosen_classes = np.nonzero(draw >= 0)[0]
                ridge = fewshot.fit(features[np.searchsorted(ids, chosen)], chosen_classes, len(draw), device)
                fitted = self.support.index.fingerprints(chosen)
                pairs = zip(self.queries, queries, strict=True)
                accuracies.append([ridge.accuracy(*_scored(query, columns, fitted)) for query, columns in pairs])
            accuracies_by_query = zip(*accuracies, strict=True)
            for query_metrics, query_accuracies in zip(metrics, accuracies_by_query, strict=True):
                query_metrics[f"{shots}shot"] = statistics.fmean(query_accuracies)
                query_metrics[f"{shots}shot_std"] = statistics.pstdev(query_accuracies)
        yield from metrics

    def _draw(self, support: Dataset, scorer: "Scorer") -> tuple[NDArray[np.int64], Columns]:
        """Return the support sets, [repeats, classes, shots] ids, and their features. All their images decode."""
        shots, bad = max(self.shots), list[int]()
        drawn = support_sets(support, shots, self.repeats, scorer.task.seed)
        present = drawn[0, :, 0] >= 0
        while True:
            ids = np.unique(drawn[drawn >= 0])
            columns = _finite_features(support, scorer, ids)
            missing: list[int] = np.setdiff1d(ids, columns[0]).tolist() if columns else []
            failed = scorer.context.world.broadcast(missing)
            if not failed:
                return drawn, columns
            bad += failed
            scorer.check_losses(support, len(bad))
            drawn = support_sets(support, shots, self.repeats, scorer.task.seed, without=bad)
            if short := np.flatnonzero(present & (drawn[0, :, -1] < 0)).tolist():
                raise UserError(
                    f"There is no {shots}-shot score: too few images of the class {_class_name(support, short[0])!r} "
                    f"in {support.name} decode. Replace those that `vitrail inspect --verify` lists, or lower `shots`."
                )


def _finite_features(dataset: Dataset, scorer: "Scorer", ids: NDArray[np.int64] | None = None) -> Columns:
    """Return the columns of the images that decode. Every worker refuses what cannot be scored, at once."""
    columns = scorer.features(dataset, ids)
    counts = [0, 0]
    if columns:
        _, labels, features = columns
        counts = [int((~np.isfinite(features).all(1)).sum()), int((labels >= 0).any(1).sum())]
    broken, labelled = scorer.context.world.all_reduce(counts)
    if broken:
        raise not_finite(dataset, broken)
    if ids is None and not labelled:
        raise UserError(f"The dataset {dataset.name} has no sample with a label and an image that decodes.")
    return columns


def _scored(query: Dataset, columns: Columns, fitted: NDArray[np.uint64]) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return the features and labels to score, where `fitted` has the fingerprints of a draw's images."""
    ids, labels, features = columns
    if not query.leave_one_out:
        return features, labels
    others = ~np.isin(query.index.fingerprints(ids), fitted)
    if not (labels[others] >= 0).any():
        raise UserError(f"Every image of {query.name} is in the support set, so none is left to score. Lower `shots`.")
    return features[others], labels[others]


def _class_name(dataset: Dataset, number: int) -> str:
    return dataset.class_names[number] if dataset.class_names else str(number)
