"""The metrics of a network's own head. Each sample counts exactly once, on any number of workers."""

import logging
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, INCIDENTAL, Filled, Names
from vitrail.jobs.output import breakdown, privacy, scores
from vitrail.jobs.stages.regression import RegressionEvaluation
from vitrail.jobs.stages.stage import From, JobParts, Stage
from vitrail.jobs.task import MOST_UNDECODABLE, Scoring, Task
from vitrail.model.evaluation.metrics import METRICS, Outputs, Problem, Score, Tally
from vitrail.model.families.external import source_digests
from vitrail.model.objectives.classification.loss import ClassificationLoss, Loss, own_code
from vitrail.model.weights.card import Card
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.image_names import names_digest

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.jobs.worker.scoring import Scorer
    from vitrail.model.evaluation.mistakes import Mistakes
    from vitrail.pipeline.loading.prefetch import Inputs


@dataclass(frozen=True, kw_only=True)
class Evaluate(Stage):
    """The `evaluate` stage, which scores a trained classifier on labelled datasets."""

    title = "Evaluated"

    source: From = field()
    pool: Annotated[None, DERIVED] = None
    eval: Annotated[Names, Filled, INCIDENTAL] = field()
    loss: Loss | None = None
    predictions: Annotated[bool, INCIDENTAL] = False

    def task(self, job: JobParts) -> Task:
        if not (job.has_head or job.regresses):
            raise UserError(f"{self.source} has no classifier to evaluate. Use a finetune, fewshot or zeroshot stage.")
        card = self._card(job)
        if job.regresses and self.loss:
            raise UserError(f"`loss` is for a classifier, and {self.source} predicts numbers. Leave it out.")
        evaluation = evaluation_of(card, self.eval, job, None, self.predictions)
        loss_fn = ClassificationLoss.named(self.loss or card.loss, card.loss)
        loss_fn.check(card.architecture.classes)
        return self._task(job, card, loss_fn=loss_fn, scorings=(evaluation,))

    def factories(self) -> list[str]:
        return own_code(self.loss)


def evaluation_of(card: Card, names: tuple[str, ...], job: JobParts, every: int | None, predictions: bool) -> Scoring:
    """Return the scoring of a card's head on the datasets of these names, with their labels or targets in its order."""
    outputs, datasets = (card.architecture.classes, card.class_names), map(job.dataset, names)
    if card.regresses:
        queries = tuple(dataset.with_targets_as(*outputs) for dataset in datasets)
        return RegressionEvaluation(queries, every, predictions=predictions)
    return Evaluation(tuple(dataset.numbered_as(*outputs) for dataset in datasets), every, predictions=predictions)


@dataclass(frozen=True)
class Evaluation(Scoring):
    """Scores the head's logits with every metric that applies, and stores the breakdown and the predictions."""

    predictions: bool = False

    def cache_key(self, task: Task) -> list[Any]:
        return [task.loss_fn.name, self.predictions, *source_digests(task.loss_fn.own).values()]

    def named_by(self, task: Task, query: Dataset) -> list[Any]:
        return [names_digest(query.index), query.class_names, task.loss_fn.loss]

    def still_holds(self, task: Task, query: Dataset, content: Mapping[str, Any]) -> bool:
        """Check a score that was stored with no record of its names, or of the images that it lost."""
        if "named" in content:
            return True
        lost = query.samples - content["metrics"][f"{query.name}/count"]
        if task.max_bad_samples is None and not query.multi_label and lost > MOST_UNDECODABLE * query.samples:
            return False
        return self._quotes_current_names(task, query)

    def _quotes_current_names(self, task: Task, query: Dataset) -> bool:
        """Return whether the stored predictions, or else the stored mistakes, name images as the dataset does."""
        from vitrail.jobs.worker import predictions

        if location := self.predictions_of(task, query):
            quoted = predictions.read_names(location)
            current = (row for ids in query.chunks() for row in query.index.names(ids).to_pylist())
            return len(quoted) == query.samples and all(
                key == row["key"] and file in (None, row["file"])
                for (key, file), row in zip(quoted, current, strict=True)
            )
        location = scores.location_of(task, self, query, breakdown.FOLDER)
        if not storage.exists(location):
            return True
        unknown = {mistake.name for mistake in breakdown.read(location).mistakes}
        for names in map(query.index.names, query.chunks()):
            unknown.difference_update(names["key"].to_pylist(), names["file"].to_pylist())
        return not unknown

    def predictions_of(self, task: Task, query: Dataset) -> str | None:
        return storage.join(task.folder, "predictions", f"{query.name}.parquet") if self.predictions else None

    def metrics(self) -> dict[str, int]:
        return {name: metric.sign for name, metric in METRICS.items()}

    def gives(self, task: Task, query: Dataset, metric: str) -> bool:
        return METRICS[metric].applies(self._problem(task, query))

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        return (self._evaluate(dataset, scorer) for dataset in self.queries)

    def loss_fn(self, task: Task, dataset: Dataset) -> ClassificationLoss:
        """Return the loss, which also says how logits become probabilities."""
        return task.loss_fn

    def logits_of(self, dataset: Dataset, scorer: "Scorer") -> Iterator[tuple["Inputs", "Tensor"]]:
        """Yield this worker's batches of a dataset, each with its logits [n, classes]."""
        for inputs, _, logits in scorer.outputs(dataset):
            yield inputs, logits

    def _problem(self, task: Task, dataset: Dataset, workers: int = 1) -> Problem:
        share = math.ceil(dataset.samples / workers)
        loss_fn, fitted = self.loss_fn(task, dataset).for_scoring(), task.card.calibration
        thresholds = task.card.thresholds if fitted and fitted.fitted_on != dataset.digest else ()
        return Problem(loss_fn, dataset.classes, dataset.multi_label, share, thresholds)

    def _evaluate(self, dataset: Dataset, scorer: "Scorer") -> dict[str, float]:
        from vitrail.model.evaluation.mistakes import Mistakes

        task, world, rows = scorer.task, scorer.context.world, []
        problem = self._problem(task, dataset, world.size)
        tally, mistakes = Tally(problem), Mistakes(problem)
        for inputs, logits in self.logits_of(dataset, scorer):
            outputs = _outputs(inputs, logits)
            tally.update(outputs)
            if scorer.final:
                mistakes.update(outputs, inputs.batch.ids, inputs.batch.labels)
            if self.predictions and scorer.final:
                probabilities = logits.sigmoid() if problem.loss_fn.loss == "sigmoid" else logits.softmax(1)
                rows.append(scorer.real_rows(inputs, outputs.guesses, probabilities.gather(1, outputs.guesses)))
        # This is lazy: the dataset is read again only if a metric asks for it.
        second_pass = (_outputs(inputs, logits) for inputs, logits in self.logits_of(dataset, scorer))
        results = tally.result(world, second_pass)
        if not results:
            raise UserError(f"The dataset {dataset.name} has no sample with a label and an image that decodes.")
        if scorer.final:
            self._break_down(dataset, scorer, results, mistakes)
        table = scorer.collect(rows) if rows else []  # only rank 0 gets it
        location = self.predictions_of(task, dataset)
        if table and location:
            from vitrail.jobs.worker import predictions

            scores.forget(task, dataset, "top1")  # or those of other settings would vouch for this file
            columns = predictions.columns(dataset.class_names, *table[1:])
            predictions.write(location, predictions.named(dataset, table[0], columns))
        return {name: score.value for name, score in results.items()}

    def _break_down(
        self, dataset: Dataset, scorer: "Scorer", results: Mapping[str, Score], mistakes: "Mistakes"
    ) -> None:
        """Store the scores by class, the confusions and the worst mistakes. Every worker must call this."""
        from vitrail.jobs.worker.breakdown import assemble, never_predicted

        confusions, worst = mistakes.result(scorer.context.world)
        if scorer.context.world.is_main:
            details = assemble(dataset, results, confusions, worst)
            location = scores.location_of(scorer.task, self, dataset, breakdown.FOLDER)
            breakdown.write(location, details, privacy.readers_of([dataset], location))
            if warning := never_predicted(dataset, details):
                scorer.context.reporter.say(logging.WARNING, warning)


def _outputs(inputs: "Inputs", logits: "Tensor") -> Outputs:
    return Outputs(logits, inputs.targets, inputs.weights, most_labels=inputs.batch.labels.shape[1])
