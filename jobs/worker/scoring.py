"""Runs a task's scorings, and gives them the network's outputs: for each sample once, on any number of workers."""

import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vitrail.errors import UserError
from vitrail.jobs.output import scores, wording
from vitrail.jobs.output.journal import Journal, renamed_for_charts
from vitrail.jobs.task import Paused, Progress, Task
from vitrail.jobs.worker.bad_samples import BadSamples, Losses, describe_excess
from vitrail.jobs.worker.context import WorkerContext, scoring_spec
from vitrail.jobs.worker.exchange import Exchange, Row
from vitrail.jobs.worker.features import FeatureCache, Outputs
from vitrail.model.evaluation.embedding import Embedder
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.sampling.sampler import EvalSampler


def due(task: Task, step: int) -> Task | None:
    """Return the task with only the scorings that are due at this step of training, or None if none is."""
    is_last = step == task.steps
    if is_last and not (task.training and task.training.keep_best):  # the final scores are this step's
        return None
    scorings = tuple(scoring for scoring in task.scorings if scoring.every and (is_last or step % scoring.every == 0))
    return dataclasses.replace(task, scorings=scorings) if scorings else None


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Runs a task's scorings, which ask it for the network's outputs on their datasets."""

    task: Task
    cache: FeatureCache  # runs the network, or has its features already
    context: WorkerContext
    final: bool  # whether training is over
    # By dataset, the undecodable images that the default would refuse, and that `max_bad_samples` let through.
    _tolerated: dict[str, int] = dataclasses.field(default_factory=dict)

    def run(self, step: int, journal: Journal) -> dict[str, float]:
        """Run every scoring and log its metrics. Return them all, which only rank 0 is sure to have.

        Each final result is stored as it comes, so a pause or a crash loses only one.
        """
        all_metrics: dict[str, float] = {}
        for scoring in self.task.scorings:
            for result, query in zip(scoring.run(self), scoring.queries, strict=False):
                measured = {f"{query.name}/{name}": value for name, value in result.items()}
                metrics = measured | dict(scoring.seen.get(query.name, {}))
                all_metrics |= metrics
                if self.context.world.is_main:
                    journal.log(step, renamed_for_charts(metrics) if step else metrics)
                    self._announce(step, query, metrics)
                    if self.final:
                        journal.flush()
                        used = filter(None, (query, scoring.support))
                        tolerated = max(self._tolerated.get(dataset.name, 0) for dataset in used)
                        scores.write(self.task, scoring, query, measured, tolerated)
        return all_metrics

    def _announce(self, step: int, query: Dataset, metrics: dict[str, float]) -> None:
        if metrics:
            when = "" if self.final else f"at step {step}, "
            self.context.reporter.say(logging.INFO, when + wording.sentence(metrics))
            self.context.reporter.report(Progress(f"scoring {query.name}", 1, 1, scores=metrics))

    def embedder(self) -> Embedder:
        """Return the means to run the text side of a task that has one."""
        assert self.task.card.text
        size = self.task.execution.scoring_batch_size
        return Embedder(self.cache.replica, self.task.card.text.tokenizer, size, self.context.on_batch)

    def features(self, dataset: Dataset, ids: NDArray[np.int64] | None = None) -> list[NDArray[Any]]:
        """Return the ids [n], labels [n, most] and features [n, width] of the images that decode, on rank 0 only."""
        return self.collect([self.real_rows(inputs, features) for inputs, features, _ in self.outputs(dataset, ids)])

    def collect(self, rows: list[list[NDArray[Any]]]) -> list[NDArray[Any]]:
        """Gather every worker's rows, and return them as columns sorted by sample. Other ranks than 0 get none."""
        all_rows = [row for worker_rows in self.context.world.gather(rows) for row in worker_rows]
        columns = [np.concatenate(column) for column in zip(*all_rows, strict=True)]
        if not columns:
            return []
        order = np.argsort(columns[0])
        return [column[order] for column in columns]

    def outputs(
        self, dataset: Dataset, ids: NDArray[np.int64] | None = None
    ) -> Iterator[tuple[Inputs, Tensor, Tensor]]:
        """Yield this worker's share of a dataset, or of its `ids`, with the features and logits."""
        task, card = self.task, self.task.card
        batch_size = self.context.scoring_batch_size(task, dataset.samples if ids is None else len(ids))
        sampler = EvalSampler(dataset, batch_size, scoring_spec(card), ids)
        losses = Losses(dataset)
        with closing(self.outputs_of(sampler, task.max_bad_samples)) as stream:
            for inputs, features, logits in stream:
                losses.add(inputs.batch)
                yield inputs, features, logits
        if ids is None:
            self.check_losses(dataset, *losses.totals(self.context.world))

    def check_losses(self, dataset: Dataset, count: int, classes: Sequence[int] = ()) -> None:
        """Refuse a dataset that loses too many images, or whole `classes`, unless `max_bad_samples` allows for it."""
        problem = describe_excess(dataset, count, classes)
        if not problem:
            return
        if count > (self.task.max_bad_samples or 0):
            raise UserError(
                f"{problem} List the bad images with `vitrail inspect --verify`, and replace them. To score without "
                f"them, give the stage `max_bad_samples: {count}` or more."
            )
        self._tolerated[dataset.name] = count

    def outputs_of(self, sampler: EvalSampler, max_bad_samples: int | None) -> Outputs:
        """Yield this worker's batches with their features and logits. It counts bad samples and heeds a pause."""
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
    def real_rows(inputs: Inputs, *outputs: Tensor) -> list[NDArray[Any]]:
        """Return the ids, labels and outputs of the samples that are neither padding nor bad."""
        columns: list[NDArray[Any]] = [
            inputs.batch.ids,
            inputs.batch.labels,
            *(output.cpu().numpy() for output in outputs),
        ]
        return [column[inputs.batch.weights > 0] for column in columns]
