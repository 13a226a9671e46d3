"""Accuracy of a vote among each image's nearest neighbours in another dataset: as a stage, or while training."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError
from vitrail.job_keys import INCIDENTAL, Filled, Name, Names, Positive, Within
from vitrail.jobs.stages.stage import From, JobParts, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.evaluation.sizes import bank_bytes
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.dataset import Dataset

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.jobs.worker.scoring import Scorer


@dataclass(frozen=True, kw_only=True)
class Neighbours:
    """The keys that the `knn` stage and the kNN probe share."""

    train: Name
    eval: Annotated[Names, Filled, INCIDENTAL]
    k: Annotated[int, Within(ge=1, le=1000)] = 20
    temperature: Positive = 0.07

    def scoring(self, job: JobParts, every: int | None = None, metric: str = "knn_top1") -> "Vote":
        """Return the scoring that these keys describe. `every` is the steps between scores while training."""
        bank = job.dataset(self.train)
        bank.expect_labels()
        if self.k > bank.samples:
            raise UserError(f"k is {self.k}, and {bank.name} has only {bank.samples} images. Lower k.")
        if self.k == bank.samples and bank.name in self.eval:
            raise UserError(f"k is {self.k}, and an image of {bank.name} has only {self.k - 1} others. Lower k.")
        queries = tuple(job.dataset(name).numbered_as(bank.classes, bank.class_names) for name in self.eval)
        return Vote(queries, every, bank, k=self.k, temperature=self.temperature, metric=metric)


@dataclass(frozen=True, kw_only=True)
class Knn(Neighbours, Stage):
    """The `knn` stage, which scores frozen features by a vote of each image's nearest labelled neighbours."""

    title = "Nearest neighbours"

    source: From = field()

    def uses(self) -> dict[str, list[str]]:
        return super().uses() | {"train": [self.train]}

    def task(self, job: JobParts) -> Task:
        card = self._card(job)
        return self._task(
            job, card, loss_fn=ClassificationLoss(card.loss), scorings=(self.scoring(job, metric="top1"),)
        )

    def identity(self, task: Task) -> dict[str, Any]:
        [bank] = [scoring.support.identity() for scoring in task.scorings if scoring.support]
        return super().identity(task) | {"train": bank, "k": self.k, "temperature": self.temperature}


@dataclass(frozen=True, kw_only=True)
class Vote(Scoring):
    """Keeps the support set's features in a bank, and classifies each query by a weighted vote of its k nearest."""

    k: int
    temperature: float
    metric: str  # while training, `top1` is the head's

    def cache_key(self, task: Task) -> list[Any]:
        return [self.support.identity() if self.support else None, self.metric, self.k, self.temperature]

    def metrics(self) -> dict[str, int]:
        return {self.metric: 1}

    def device_bytes(self, features: int, images: int, workers: int) -> int:
        assert self.support
        share = math.ceil(self.support.samples / (workers * images)) * images
        return bank_bytes(min(share, self.support.samples), features, _most_labels(self.support), images)

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        from vitrail.model.evaluation import knn

        assert self.support
        bank = knn.Bank(scorer.context.world, _most_labels(self.support))
        for batch, usable, features in _labelled(self.support, scorer, self.k):
            images = _image_numbers(self.support, batch)[usable]
            bank.add(features[np.flatnonzero(usable).tolist()], batch.ids[usable], batch.labels[usable], images)
        for query in self.queries:
            correct = count = 0
            for batch, usable, features in _labelled(query, scorer, 1):
                own_images = _image_numbers(query, batch) if query.leave_one_out else None
                guesses = knn.vote(bank.nearest(features, self.k, own_images), self.support.classes, self.temperature)
                correct += int((batch.labels == guesses[:, None]).any(1)[usable].sum())
                count += int(usable.sum())
            all_correct, all_count = scorer.context.world.all_reduce([correct, count])
            yield {self.metric: all_correct / all_count}


def not_finite(dataset: Dataset, count: float) -> UserError:
    """Return the error for a dataset in which `count` images have features that are not finite."""
    return UserError(f"The features of {count:,.0f} images of {dataset.name} are not finite. Check the weights.")


def _image_numbers(dataset: Dataset, batch: Batch) -> NDArray[np.int64]:
    """Return a number for each of a batch's images that only its copies share. Padding gets the first image's."""
    return dataset.index.fingerprints(batch.ids.clip(min=0)).view(np.int64)


def _most_labels(dataset: Dataset) -> int:
    return int(dataset.labels(np.zeros(1, np.int64)).shape[1])


def _labelled(dataset: Dataset, scorer: "Scorer", fewest: int) -> Iterator[tuple[Batch, NDArray[np.bool_], "Tensor"]]:
    """Yield this worker's batches, each with a mask of the samples that decode and have a label, and its features.

    At the end, raise an error if any features are not finite, or if fewer than `fewest` samples were usable.
    """
    count = broken = 0
    for inputs, features, _ in scorer.outputs(dataset):
        usable = (inputs.batch.weights > 0) & (inputs.batch.labels >= 0).any(1)
        count += int(usable.sum())
        broken += int((usable & ~features.isfinite().all(1).cpu().numpy()).sum())
        yield inputs.batch, usable, features
    all_count, all_broken = scorer.context.world.all_reduce([count, broken])
    if all_broken:
        raise not_finite(dataset, all_broken)
    if all_count < fewest:
        raise UserError(
            f"The dataset {dataset.name} has {all_count:,.0f} samples with a label and an image that decodes, and kNN "
            f"needs {fewest}. Use a dataset with more labels{', or lower k' if all_count else ''}."
        )
