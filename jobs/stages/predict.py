"""Predictions and embeddings for every image of a dataset, as a folder of Parquet files."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Annotated, Any

from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, INCIDENTAL, Filled, Names, Share
from vitrail.jobs.output import scores
from vitrail.jobs.stages.stage import From, JobParts, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.weights.card import Card
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.image_names import names_digest
from vitrail.pipeline.index import relabelled

if TYPE_CHECKING:
    from vitrail.jobs.worker.scoring import Scorer

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Predict(Stage):
    """The `predict` stage, which writes each image's top classes, embedding and similarity to its caption."""

    title, makes_dataset = "Predicted", True

    source: From = field()
    data: Annotated[Names, Filled, INCIDENTAL]
    embeddings: bool = False
    probabilities: bool = False
    confidence: Annotated[Share, INCIDENTAL] = 0  # it decides only which images later stages get
    eval: Annotated[Names, DERIVED] = ()

    def uses(self) -> dict[str, list[str]]:
        return {"data": list(self.data)}

    def task(self, job: JobParts) -> Task:
        card = self._card(job)
        has_head = job.has_head and card.architecture.classes > 0  # `pool` may have dropped it
        datasets = tuple(map(job.dataset, self.data))
        if card.regresses:
            outputs = card.architecture.classes, card.class_names
            datasets = tuple(dataset.with_targets_as(*outputs) if dataset.targets else dataset for dataset in datasets)
        elif not (has_head or self.pool):
            card, datasets = with_text(card, datasets, job, is_optional=self.embeddings)
        has_similarities = card.text and all(dataset.captions for dataset in datasets)
        if not (has_head or card.regresses or has_similarities or self.embeddings):
            raise UserError(f"{self.source} has no classifier, so there is nothing to write. Set `embeddings: true`.")
        if self.probabilities and not has_head:
            raise UserError(f"{self.source} has no classifier, so there are no `probabilities`.")
        queries = tuple(_numbered_for(card, dataset) for dataset in datasets) if has_head else datasets
        prediction = Prediction(queries, guesses=has_head, embeddings=self.embeddings, probabilities=self.probabilities)
        return self._task(job, card, loss_fn=ClassificationLoss(card.loss), scorings=(prediction,))

    def expected_dataset(self, name: str, task: Task) -> Dataset:
        [prediction], card = task.scorings, task.card
        assert isinstance(prediction, Prediction)
        if len(self.data) > 1 or not prediction.guesses or card.loss != "softmax":
            raise UserError(f"to serve as a dataset, {name} must have one dataset in `data`, and a softmax classifier.")
        source = prediction.queries[0]
        index = relabelled.PresumedIndex(source.index, card.architecture.classes, card.class_names)
        return replace(source, name=name, index=index, origin=None, label_map=None, numbering=None)

    def made_dataset(self, name: str, task: Task) -> Dataset:
        from vitrail.jobs.worker.predictions import confident_guesses

        source, parts = task.scorings[0].queries[0], task.predictions[self.data[0]]
        folder = f"{parts}-labelled/{self.confidence}-{scores.naming_of(task, task.scorings[0], source)}"
        guesses = confident_guesses(parts, source, self.confidence)
        index = relabelled.write(folder, source.index, guesses, task.card.architecture.classes, task.card.class_names)
        if index is None:
            raise UserError(f"{name} is {self.confidence:.0%} sure of no image of {source.name}. Lower `confidence`.")
        logger.info(
            "%s: labels %s of the %s images of %s.", name, f"{index.samples:,}", f"{source.samples:,}", source.name
        )
        return Dataset(name, index, read_run=source.read_run, bit_depth=source.bit_depth)


def with_text(
    card: Card, datasets: tuple[Dataset, ...], job: JobParts, is_optional: bool
) -> tuple[Card, tuple[Dataset, ...]]:
    """Return the card with its text side and the datasets with their captions, if there are both."""
    try:
        side = job.text_side()
    except UserError:
        if not is_optional:
            raise
        side = None  # an image tower gives its embeddings without a tokenizer
    captioned = tuple(map(job.with_captions, datasets)) if side else datasets
    if not any(dataset.captions for dataset in captioned):
        return card, datasets
    return replace(card, text=side), captioned


def _numbered_for(card: Card, dataset: Dataset) -> Dataset:
    """Return the dataset in the network's numbering, or as it is if its labels are not the network's classes."""
    try:
        return dataset.numbered_as(card.architecture.classes, card.class_names) if dataset.labelled else dataset
    except UserError as error:
        logger.warning(
            "The predictions for %s will have its labels under `label_names`, and no `correct`. %s", dataset.name, error
        )
        return dataset


@dataclass(frozen=True)
class Prediction(Scoring):
    """Writes a dataset's predictions as Parquet parts. Its only results are counts of rows."""

    guesses: bool = True
    probabilities: bool = False
    embeddings: bool = False

    def cache_key(self, task: Task) -> list[Any]:
        return ["predict", task.card.text.to_dict()] if task.card.text else ["predict"]

    def identity_of(self, query: Dataset) -> dict[str, Any]:
        """Return the dataset's identity with its index's salt, which covers the image names that the rows quote."""
        return query.identity() | {"names": query.index.manifest["salt"]}

    def named_by(self, task: Task, query: Dataset) -> list[Any]:
        return [names_digest(query.index), task.card.class_names, query.numbering is not None]

    def metrics(self) -> dict[str, int]:
        return {}

    def predictions_of(self, task: Task, query: Dataset) -> str:
        return scores.location_of(task, self, query, "predictions").removesuffix(".json")

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        from vitrail.jobs.worker.predict import remove_outdated_parts, write_parts

        for query in self.queries:
            folder, naming = self.predictions_of(scorer.task, query), scores.naming_of(scorer.task, self, query)
            if scorer.context.world.is_main:
                remove_outdated_parts(folder, naming, scores.location_of(scorer.task, self, query))
            columns = {name: getattr(self, name) for name in ("guesses", "embeddings", "probabilities")}
            yield write_parts(folder, query, scorer, naming, **columns)
