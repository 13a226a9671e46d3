"""Evaluation and few-shot scores. Each sample counts exactly once, on any number of workers."""

import dataclasses
import math
import statistics
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.jobs.output import scores
from vitrail.jobs.output.journal import Journal
from vitrail.jobs.task import Evaluation, Paused, Probe, Progress, Task
from vitrail.jobs.worker.bad_samples import BadSamples
from vitrail.jobs.worker.context import WorkerContext
from vitrail.model.evaluation import fewshot
from vitrail.model.evaluation.metrics import tally
from vitrail.model.training.parallel import Replica
from vitrail.model.training.step import infer
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.sampling.sampler import EvalSampler
from vitrail.pipeline.sampling.support import support_sets
from vitrail.pipeline.transforms.settings import Augmentation


def due(task: Task, step: int, eval_every: int | None) -> Task | None:
    """The task with only the scores that are wanted at this step of training, if any are."""
    evaluations = task.evaluations if eval_every and step % eval_every == 0 else ()
    probes = tuple(probe for probe in task.probes if probe.every and step % probe.every == 0)
    return dataclasses.replace(task, evaluations=evaluations, probes=probes) if evaluations or probes else None


def during_training(task: Task, step: int, replica: Replica, context: WorkerContext, journal: Journal) -> None:
    for _, metrics in _Scorer(task, replica, context, final=False).run():
        journal.log(step, metrics)


def at_the_end(task: Task, replica: Replica, context: WorkerContext, journal: Journal) -> None:
    """Score the finished network. Each result is stored as it comes, so a pause or a crash loses only one."""
    for location, metrics in _Scorer(task, replica, context, final=True).run():
        journal.log(task.steps, metrics)
        journal.flush()
        scores.write(location, metrics)


@dataclasses.dataclass(frozen=True)
class _Scorer:
    task: Task
    replica: Replica
    context: WorkerContext
    final: bool

    def run(self) -> Iterator[tuple[str, dict[str, float]]]:
        """On rank 0, where each result belongs and its metrics; elsewhere, nothing."""
        for evaluation in self.task.evaluations:
            metrics = self._evaluate(evaluation)
            if self.context.world.is_main:
                yield scores.of_evaluation(self.task, evaluation), metrics
        for probe in self.task.probes:
            for query, metrics in self._probe(probe):
                yield scores.of_probe(self.task, probe, query), metrics

    def _evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        world, dataset, objective = self.context.world, evaluation.dataset, self.task.objective
        objective = dataclasses.replace(objective, label_smoothing=0)
        sums = torch.zeros(4, dtype=torch.float64, device=world.device)
        rows = []
        for inputs, _, logits in self._outputs(dataset):
            sums += tally(logits, inputs.targets, inputs.weights, objective)
            if evaluation.predictions and self.final:
                chances = logits.sigmoid() if objective.loss == "sigmoid" else logits.softmax(1)
                best = chances.topk(min(5, logits.shape[1]))
                rows.append(_kept(inputs, best.indices, best.values))
        top1, top5, loss, count = world.all_reduce(sums.tolist())
        if not count:
            raise UserError(f"The dataset {dataset.name} has no sample with a label and an image that decodes.")
        if rows and (table := self._collect(rows)):
            from vitrail.jobs.worker.predictions import write_predictions

            location = storage.join(self.task.folder, "predictions", f"{dataset.name}.parquet")
            write_predictions(location, dataset, self.task.card.class_names, *table)
        metrics = {"top1": top1 / count, "top5": top5 / count, "loss": loss / count, "count": int(count)}
        return {f"{dataset.name}/{name}": value for name, value in metrics.items()}

    def _probe(self, probe: Probe) -> Iterator[tuple[Dataset, dict[str, float]]]:
        device = self.context.world.device
        # [repeats, classes, shots]
        drawn = support_sets(probe.support, max(probe.shots), probe.repeats, self.task.seed)
        support = self._features(probe.support, np.unique(drawn[drawn >= 0]))
        queries = [(query, self._features(query)) for query in probe.queries]
        if not self.context.world.is_main:
            return
        ids, _, features = support
        accuracies: dict[tuple[str, int], list[float]] = {}
        for shots in probe.shots:
            for draw in drawn[:, :, :shots]:
                usable = np.isin(draw, ids)  # not padding, and not a bad sample
                x = torch.from_numpy(features[np.searchsorted(ids, draw[usable])]).to(device)
                ridge = fewshot.fit(x, torch.from_numpy(usable.nonzero()[0]).to(device), len(draw))
                for query, (_, labels, query_features) in queries:
                    guesses = ridge.predict(torch.from_numpy(query_features).to(device)).cpu().numpy()
                    right = (labels == guesses[:, None]).any(1)[(labels >= 0).any(1)]
                    accuracies.setdefault((query.name, shots), []).append(float(right.mean()))
        for query in probe.queries:
            metrics = {}
            for shots in probe.shots:
                metrics[f"{query.name}/{shots}shot"] = statistics.fmean(accuracies[query.name, shots])
                metrics[f"{query.name}/{shots}shot_std"] = statistics.pstdev(accuracies[query.name, shots])
            yield query, metrics

    def _features(self, dataset: Dataset, ids: NDArray[np.int64] | None = None) -> list[NDArray[Any]]:
        return self._collect([_kept(inputs, features) for inputs, features, _ in self._outputs(dataset, ids)])

    def _collect(self, rows: list[list[NDArray[Any]]]) -> list[NDArray[Any]]:
        """On rank 0, every worker's rows as columns, sorted by sample; elsewhere, nothing."""
        everyones = [row for part in self.context.world.gather(rows) for row in part]
        columns = [np.concatenate(column) for column in zip(*everyones, strict=True)]
        order = np.argsort(columns[0]) if columns else None
        return [column[order] for column in columns]

    def _outputs(
        self, dataset: Dataset, ids: NDArray[np.int64] | None = None
    ) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """This worker's share of a dataset, with its features and logits."""
        task, context, card = self.task, self.context, self.task.card
        samples = dataset.samples if ids is None else len(ids)
        each = min(task.execution.scoring_batch_size, math.ceil(samples / context.world.size))
        sampler = EvalSampler(
            dataset, (each + each % 2) * context.world.size, card.architecture.resolution, Crop(*card.cropping), ids
        )
        bad, passes = BadSamples(context, task.max_bad_samples), context.passes(task, sampler.batch_size)
        normalise = Augmentation(mean=card.mean, std=card.std)
        with closing(context.inputs(sampler, range(1, sampler.steps + 1), normalise, dataset.classes)) as stream:
            for inputs in stream:
                yield inputs, *infer(self.replica, inputs.images, passes)
                # In mid-training the loop answers a pause, because only it can save a checkpoint.
                new_bad, pause = context.world.all_reduce(
                    [bad.name(inputs.batch), self.final and context.reporter.pause_wanted()]
                )
                bad.add(int(new_bad), read=samples)
                if pause:
                    raise Paused
                if context.world.is_main:
                    context.reporter.report(Progress(f"scoring {dataset.name}", inputs.batch.step, sampler.steps))


def _kept(inputs: Inputs, *outputs: Tensor) -> list[NDArray[Any]]:
    """The ids, labels and outputs of the samples that are neither padding nor bad."""
    columns: list[NDArray[Any]] = [inputs.batch.ids, inputs.batch.labels, *(output.cpu().numpy() for output in outputs)]
    return [column[inputs.batch.weights > 0] for column in columns]
