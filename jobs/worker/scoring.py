"""Runs a task's scorings, and gives them the network's outputs: for each sample once, on any number of workers."""

import dataclasses
import logging
from collections.abc import Iterator
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vitrail.jobs.output import scores, wording
from vitrail.jobs.output.journal import Journal, beside_training
from vitrail.jobs.task import Paused, Progress, Task
from vitrail.jobs.worker.bad_samples import BadSamples
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.exchange import Exchange, Row
from vitrail.jobs.worker.features import FeatureCache
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.sampling.sampler import EvalSampler


def due(task: Task, step: int) -> Task | None:
    """The task with only the scores that are wanted at this step of training, if any are."""
    is_last = step == task.steps
    if is_last and not (task.training and task.training.keep_best):  # the final scores are this step's
        return None
    scorings = tuple(each for each in task.scorings if each.every and (is_last or step % each.every == 0))
    return dataclasses.replace(task, scorings=scorings) if scorings else None


@dataclasses.dataclass(frozen=True)
class Scorer:
    task: Task
    cache: FeatureCache  # runs the network, or has its features already
    context: WorkerContext
    final: bool  # whether training is over

    def run(self, step: int, journal: Journal) -> dict[str, float]:
        """On rank 0, the metrics. Each final result is stored as it comes, so a pause or a crash loses only one."""
        every: dict[str, float] = {}
        for scoring in self.task.scorings:
            for found, query in zip(scoring.run(self), scoring.queries, strict=False):
                metrics = {f"{query.name}/{name}": value for name, value in found.items()}
                every |= metrics
                if self.context.world.is_main:
                    journal.log(step, beside_training(metrics) if step else metrics)
                    self._announce(step, query, metrics)
                    if self.final:
                        journal.flush()
                        scores.write(scores.location_of(self.task, scoring, query), metrics)
        return every

    def _announce(self, step: int, query: Dataset, metrics: dict[str, float]) -> None:
        if metrics:
            when = "" if self.final else f"at step {step}, "
            self.context.reporter.say(logging.INFO, when + wording.sentence(metrics))
            self.context.reporter.report(Progress(f"scoring {query.name}", 1, 1, scores=metrics))

    def features(self, dataset: Dataset, ids: NDArray[np.int64] | None = None) -> list[NDArray[Any]]:
        return self.collect([self.kept(inputs, features) for inputs, features, _ in self.outputs(dataset, ids)])

    def collect(self, rows: list[list[NDArray[Any]]]) -> list[NDArray[Any]]:
        """On rank 0, every worker's rows as columns, sorted by sample; elsewhere, nothing."""
        everyones = [row for part in self.context.world.gather(rows) for row in part]
        columns = [np.concatenate(column) for column in zip(*everyones, strict=True)]
        order = np.argsort(columns[0]) if columns else None
        return [column[order] for column in columns]

    def outputs(
        self, dataset: Dataset, ids: NDArray[np.int64] | None = None
    ) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """This worker's share of a dataset, with its features and logits."""
        task, card = self.task, self.task.card
        batch_size = self.context.scoring_batch_size(task, dataset.samples if ids is None else len(ids))
        sampler = EvalSampler(dataset, batch_size, card.architecture.resolution, Crop(*card.cropping), ids)
        return self.outputs_of(sampler, task.max_bad_samples)

    def outputs_of(self, sampler: EvalSampler, max_bad_samples: int | None) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        context, dataset, samples = self.context, sampler.dataset, sampler.samples
        bad = BadSamples(context, max_bad_samples)

        def take(sums: Row, votes: Row) -> None:
            bad.add(int(sums[0]), read=samples)
            if votes[0]:
                raise Paused

        exchange = Exchange(context.world, context.exchange_seconds, take)
        with closing(self.cache.outputs(sampler, may_pause=self.final)) as stream:
            for inputs, features, logits in stream:
                yield inputs, features, logits
                # In mid-training the loop answers a pause, because only it can save a checkpoint.
                exchange.add([bad.name(inputs.batch)], [self.final and context.reporter.pause_wanted()])
                if context.world.is_main:
                    context.reporter.report(Progress(f"scoring {dataset.name}", inputs.batch.step, sampler.steps))
        exchange.settle()

    @staticmethod
    def kept(inputs: Inputs, *outputs: Tensor) -> list[NDArray[Any]]:
        """The ids, labels and outputs of the samples that are neither padding nor bad."""
        columns: list[NDArray[Any]] = [inputs.batch.ids, inputs.batch.labels, *(each.cpu().numpy() for each in outputs)]
        return [column[inputs.batch.weights > 0] for column in columns]
