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
from vitrail.jobs.worker.post import Post
from vitrail.model import fewshot
from vitrail.model.metrics import tally
from vitrail.model.parallel import Replica
from vitrail.model.step import infer
from vitrail.pipeline.augmentation import Augmentation
from vitrail.pipeline.dataset import Dataset, support_sets
from vitrail.pipeline.device import Inputs
from vitrail.pipeline.feed import EvalFeed


def due(task: Task, step: int, eval_every: int | None) -> Task | None:
    """The task with only the scores that are wanted at this step of training, if any are."""
    evaluations = task.evaluations if eval_every and step % eval_every == 0 else ()
    probes = tuple(probe for probe in task.probes if probe.every and step % probe.every == 0)
    return dataclasses.replace(task, evaluations=evaluations, probes=probes) if evaluations or probes else None


def during_training(task: Task, step: int, replica: Replica, post: Post, journal: Journal) -> None:
    for _, metrics in _Scorer(task, replica, post, final=False).run():
        journal.log(step, metrics)


def at_the_end(task: Task, replica: Replica, post: Post, journal: Journal) -> None:
    """Score the finished network. Each result is stored as it comes, so a pause or a crash loses only one."""
    for location, metrics in _Scorer(task, replica, post, final=True).run():
        journal.log(task.steps, metrics)
        journal.flush()
        scores.write(location, metrics)


@dataclasses.dataclass(frozen=True)
class _Scorer:
    task: Task
    replica: Replica
    post: Post
    final: bool

    def run(self) -> Iterator[tuple[str, dict[str, float]]]:
        """On rank 0, where each result belongs and its metrics; elsewhere, nothing."""
        for evaluation in self.task.evaluations:
            metrics = self._evaluate(evaluation)
            if self.post.team.leads:
                yield scores.of_evaluation(self.task, evaluation), metrics
        for probe in self.task.probes:
            for query, metrics in self._probe(probe):
                yield scores.of_probe(self.task, probe, query), metrics

    def _evaluate(self, evaluation: Evaluation) -> dict[str, float]:
        team, dataset, objective = self.post.team, evaluation.dataset, self.task.objective
        objective = dataclasses.replace(objective, label_smoothing=0)
        sums = torch.zeros(4, dtype=torch.float64, device=team.device)
        rows = []
        for inputs, _, logits in self._outputs(dataset):
            sums += tally(logits, inputs.targets, inputs.weights, objective)
            if evaluation.predictions and self.final:
                chances = logits.sigmoid() if objective.loss == "sigmoid" else logits.softmax(1)
                best = chances.topk(min(5, logits.shape[1]))
                rows.append(_kept(inputs, best.indices, best.values))
        top1, top5, loss, count = team.total(sums.tolist())
        if not count:
            raise UserError(f"The dataset {dataset.name} has no sample with a label and an image that decodes.")
        if rows and (table := self._collect(rows)):
            from vitrail.jobs.worker.predictions import write_predictions

            location = storage.join(self.task.folder, "predictions", f"{dataset.name}.parquet")
            write_predictions(location, dataset, self.task.card.class_names, *table)
        metrics = {"top1": top1 / count, "top5": top5 / count, "loss": loss / count, "count": int(count)}
        return {f"{dataset.name}/{name}": value for name, value in metrics.items()}

    def _probe(self, probe: Probe) -> Iterator[tuple[Dataset, dict[str, float]]]:
        device = self.post.team.device
        # [repeats, classes, shots]
        drawn = support_sets(probe.support, max(probe.shots), probe.repeats, self.task.seed)
        support = self._features(probe.support, np.unique(drawn[drawn >= 0]))
        queries = [(query, self._features(query)) for query in probe.queries]
        if not self.post.team.leads:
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
        everyones = [row for part in self.post.team.gather(rows) for row in part]
        columns = [np.concatenate(column) for column in zip(*everyones, strict=True)]
        order = np.argsort(columns[0]) if columns else None
        return [column[order] for column in columns]

    def _outputs(
        self, dataset: Dataset, ids: NDArray[np.int64] | None = None
    ) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """This worker's share of a dataset, with its features and logits."""
        task, post, card = self.task, self.post, self.task.card
        samples = dataset.samples if ids is None else len(ids)
        each = min(task.execution.scoring_batch_size, math.ceil(samples / post.team.size))
        feed = EvalFeed(dataset, (each + each % 2) * post.team.size, card.architecture.resolution, card.resize, ids)
        bad, passes = BadSamples(post, task.max_bad_samples), post.passes(task, feed.batch_size)
        normalise = Augmentation(mean=card.mean, std=card.std)
        with closing(post.inputs(feed, range(1, feed.steps + 1), normalise, dataset.classes)) as stream:
            for inputs in stream:
                yield inputs, *infer(self.replica, inputs.images, passes)
                # In mid-training the loop answers a pause, because only it can save a checkpoint.
                new_bad, pause = post.team.total([bad.name(inputs.batch), self.final and post.line.pause_wanted()])
                bad.add(int(new_bad), read=samples)
                if pause:
                    raise Paused
                if post.team.leads:
                    post.line.report(Progress(f"scoring {dataset.name}", inputs.batch.step, feed.steps))


def _kept(inputs: Inputs, *outputs: Tensor) -> list[NDArray[Any]]:
    """The ids, labels and outputs of the samples that are neither padding nor bad."""
    columns: list[NDArray[Any]] = [inputs.batch.ids, inputs.batch.labels, *(output.cpu().numpy() for output in outputs)]
    return [column[inputs.batch.weights > 0] for column in columns]
