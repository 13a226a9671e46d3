"""Accuracy and loss of a network's own head. Each sample counts exactly once, on any number of workers."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.cluster.fields import INCIDENTAL, Filled, Names
from vitrail.jobs.output import scores
from vitrail.jobs.stages.stage import From, Given, Stage
from vitrail.jobs.task import Scoring, Task
from vitrail.model.evaluation.metrics import METRICS, Tally
from vitrail.model.objectives.classify import Classify, Loss
from vitrail.model.weights.card import Card
from vitrail.pipeline.dataset import Dataset

if TYPE_CHECKING:
    from vitrail.jobs.worker.scoring import Scorer


@dataclass(frozen=True, kw_only=True)
class Evaluate(Stage):
    title = "Evaluated"

    source: From = field()
    eval: Annotated[Names, Filled, INCIDENTAL] = field()
    loss: Loss | None = None
    predictions: Annotated[bool, INCIDENTAL] = False

    def task(self, given: Given) -> Task:
        if given.source and not given.source.has_head:
            location = given.source.location
            raise UserError(f"{location} has no classifier to evaluate. Use a finetune or a fewshot stage.")
        card = self._card(given)
        evaluation = Evaluation(numbered_for(card, self.eval, given), predictions=self.predictions)
        return self._task(given, card, objective=Classify(self.loss or card.loss), scorings=(evaluation,))


def numbered_for(card: Card, names: tuple[str, ...], given: Given) -> tuple[Dataset, ...]:
    return tuple(given.dataset(name).numbered_as(card.architecture.classes, card.class_names) for name in names)


@dataclass(frozen=True)
class Evaluation(Scoring):
    predictions: bool = False

    def decided_by(self, task: Task) -> list[Any]:
        return [task.objective.loss, self.predictions]

    def metrics(self) -> dict[str, int]:
        return {name: metric.sign for name, metric in METRICS.items()}

    def run(self, scorer: "Scorer") -> Iterator[dict[str, float]]:
        return (self._evaluate(dataset, scorer) for dataset in self.queries)

    def _evaluate(self, dataset: Dataset, scorer: "Scorer") -> dict[str, float]:
        task, rows = scorer.task, []
        tally = Tally(dataclasses.replace(task.objective, label_smoothing=0))
        for inputs, _, logits in scorer.outputs(dataset):
            tally.update(logits, inputs.targets, inputs.weights)
            if self.predictions and scorer.final:
                chances = logits.sigmoid() if task.objective.loss == "sigmoid" else logits.softmax(1)
                best = chances.topk(min(5, logits.shape[1]))
                rows.append(scorer.kept(inputs, best.indices, best.values))
        if not (metrics := tally.result(scorer.context.world)):
            raise UserError(f"The dataset {dataset.name} has no sample with a label and an image that decodes.")
        if rows and (table := scorer.collect(rows)):
            from vitrail.jobs.worker.predictions import write_predictions

            scores.forget(task, dataset, "top1")  # or those of other settings would vouch for this file
            location = storage.join(task.folder, "predictions", f"{dataset.name}.parquet")
            write_predictions(location, dataset, task.card.class_names, *table)
        return metrics
