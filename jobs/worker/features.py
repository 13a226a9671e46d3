"""A frozen network's features, computed once for all the epochs, trials and stages of a job that need them.

Whatever may differ between workers (a listing, a read, a rounding) is agreed on first, so all take the same path.
"""

import functools
import logging
import math
import os
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import Outage, UserError, counted
from vitrail.jobs.task import Paused, Progress, Task, Training
from vitrail.jobs.worker import feature_store
from vitrail.jobs.worker.context import WorkerContext, scoring_spec
from vitrail.jobs.worker.exchange import Exchange, Row
from vitrail.jobs.worker.feature_table import FeatureTable, drawn_ids, inputs_from
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.training.frozen import examine, head_logits
from vitrail.model.training.parallel import Replica
from vitrail.model.training.step import infer
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.loading.prefetch import Inputs, to_device
from vitrail.pipeline.sampling.sampler import EvalSampler
from vitrail.pipeline.transforms.picture import MOST_IMAGES

DEFAULT_GB = 2  # in each worker's memory
STORED_TIMES = 10  # as much in the job's output
PART_SAMPLES = 4096  # what a crash may lose

Outputs = Generator[tuple[Inputs, Tensor, Tensor], None, None]


class FeatureCache:
    """Supplies training and scoring with a frozen network's features, from memory where it can.

    Where features cannot be cached, it gives images to training and runs the network for scoring.
    """

    def __init__(self, task: Task, replica: Replica, context: WorkerContext) -> None:
        self._task, self.replica, self._context, self._world = task, replica, context, context.world
        self._folder, self._is_storing = task.features_folder or "", True
        self._for_training: list[FeatureTable] = []
        self._for_scoring: dict[object, FeatureTable | None] = {}
        self._limit = 0  # in bytes; 0 turns caching off
        if self._folder and task.only_needs_features:
            self._limit = self._world.broadcast(_limit())
        self._free_bytes = self._limit
        if self._limit and (obstacle := self._obstacle()):
            self._say(logging.INFO, f"Features are computed each time that they are needed: {obstacle}.")
            self._limit = 0

    def prepare(self, training: Training) -> bool:
        """Load or compute the features of all that training draws. Return whether `inputs` will give features."""
        if not self._limit or training.objective.needs_targets:
            return False
        if training.sampler.spec.is_random:
            remedy = "`augment: {crop: none, flip: false}` would compute them once"
            self._say(logging.INFO, f"Features are computed at every step, since `augment` is random. {remedy}.")
            return False
        sampler, steps = training.sampler, training.optimization.steps
        draws = [math.ceil(steps * sampler.repeats.images * share) for share in sampler.shares]
        most_samples = sum(min(count, dataset.samples) for count, dataset in zip(draws, sampler.datasets, strict=True))
        if not self._reserve("training", most_samples):
            return False
        for number, dataset in enumerate(sampler.datasets):
            ids = _every_id(dataset) if draws[number] >= dataset.samples else drawn_ids(sampler, steps, number)
            self._for_training.append(self._table(dataset, sampler.spec.first_view.crop, ids, may_pause=True))
        return True

    def inputs(self, training: Training, steps: range) -> Generator[Inputs, None, None]:
        """Return this worker's batches for `steps`: features if `prepare` has cached them, and images otherwise."""
        classes = self._task.label_classes
        if self._for_training:
            return inputs_from(self._for_training, training.sampler, steps, classes, self._context)
        return self._context.inputs(training.sampler, steps, classes)

    def with_images(self, training: Training, inputs: Inputs) -> Inputs:
        """Return a batch from `inputs` with images to draw. A batch of features has its first few images read."""
        if not self._for_training:
            return inputs
        step, slots = inputs.batch.step, inputs.batch.slots[:MOST_IMAGES]
        batches = read(training.sampler, range(step, step + 1), slots)
        [shown] = to_device(batches, training.sampler.spec, self._task.label_classes, "cpu")
        return shown

    def outputs(self, sampler: EvalSampler, may_pause: bool) -> Outputs:
        """Yield this worker's batches, each with its features [n, width] and logits [n, classes].

        With cached features the logits are [n, 0], unless a head is being trained.
        """
        table = self._scoring_table(sampler, may_pause) if self._limit else None
        if table is None:
            yield from self._computed(sampler, sampler.dataset.classes)
            return
        steps = range(1, sampler.steps + 1)
        for inputs in inputs_from([table], sampler, steps, sampler.dataset.classes, self._context):
            features = inputs.images
            logits = head_logits(self.replica, features) if self._task.training else features[:, :0]
            yield inputs, features, logits

    def _obstacle(self) -> str | None:
        """Return why features cannot be cached, or None. Every worker gets the same answer."""
        training = self._task.training
        if training and type(training.objective) is not Classification:
            return f"`objective: {training.objective.name}` needs the images"
        if training and self.replica.backbone.noise_draws:
            return "the network has dropout or stochastic depth"
        self._specimen, own_obstacle = examine(self.replica, trains_head=training is not None)
        obstacles = [obstacle for obstacle in self._world.gather(own_obstacle) if obstacle]
        return self._world.broadcast(obstacles[0] if obstacles else None)

    def _computed(self, sampler: EvalSampler, classes: int) -> Outputs:
        passes = self._context.scoring_passes(self._task, sampler.batch_size)
        with closing(self._context.inputs(sampler, range(1, sampler.steps + 1), classes)) as stream:
            for inputs in stream:
                yield inputs, *infer(self.replica, inputs.images, passes)

    def _scoring_table(self, sampler: EvalSampler, may_pause: bool) -> FeatureTable | None:
        dataset, ids = sampler.dataset, sampler.ids
        request = dataset.name, dataset.left_out, None if ids is None else ids.tobytes()
        if request not in self._for_scoring:
            self._for_scoring[request] = None
            if self._reserve(dataset.name, sampler.samples):
                wanted = _every_id(dataset) if ids is None else ids
                self._for_scoring[request] = self._table(dataset, sampler.spec.first_view.crop, wanted, may_pause)
        return self._for_scoring[request]

    def _reserve(self, name: str, samples: int) -> bool:
        """Reserve memory for the features of so many samples, and return whether there was enough."""
        size = FeatureTable.bytes_for(samples, len(self._specimen.features))
        if size <= self._free_bytes:
            self._free_bytes -= size
            return True
        self._say(
            logging.WARNING,
            f"The features of {name} are computed each time that they are needed: they would take {size / 1e9:.3g} GB "
            f"of each worker's memory, and VITRAIL_FEATURES_GB ({self._limit / 1e9:g}) "
            f"leaves {self._free_bytes / 1e9:.3g}.",
        )
        return False

    def _table(self, dataset: Dataset, crop: Crop, ids: NDArray[np.int64], may_pause: bool) -> FeatureTable:
        """Return the features of `ids`: those that are stored are loaded, and the rest are computed."""
        world, table = self._world, FeatureTable(ids, len(self._specimen.features))
        key = world.broadcast(
            feature_store.key_of(self._task, dataset, crop, world.device.type) if world.is_main else ""
        )
        self._load(table, key)
        reused = int(table.has.sum())
        if reused:
            self._say(logging.INFO, f"Reusing the features of {counted(reused, 'image')} of {dataset.name}.")
        missing = table.ids[~table.has]  # bad samples too, which are never stored
        if len(missing):
            batch_size = self._context.scoring_batch_size(self._task, len(missing))
            sampler = EvalSampler(dataset, batch_size, scoring_spec(self._task.card, crop), missing)
            self._fill(sampler, functools.partial(self._share, table, key), may_pause)
        return table

    def _load(self, table: FeatureTable, key: str) -> None:
        """Add the stored parts to the table, and remove those that any worker finds unusable."""
        world = self._world
        for location in world.broadcast(feature_store.parts(self._folder, key) if world.is_main else []):
            self._context.on_batch()
            part = feature_store.read(location, key)
            is_foreign = part is not None and not self._specimen.matches(torch.tensor(part.specimen))
            damaged, foreign = world.all_reduce([part is None, is_foreign])
            if part and not (damaged or foreign):
                table.add(part.ids, part.features)
                continue
            fault = "is damaged or gone" if damaged else "was made by a network that gives other features"
            self._say(logging.WARNING, f"{storage.redact(location)} {fault}. Its features are computed again.")
            if world.is_main:
                with suppress(OSError):
                    storage.remove(location)

    def _fill(self, sampler: EvalSampler, share: Callable[[list[Any]], None], may_pause: bool) -> None:
        """Compute the sampler's features, and hand them to `share` a part at a time, and before a pause."""

        def take(_: Row, votes: Row) -> None:
            if votes[0]:
                raise Paused

        context, activity = self._context, f"computing features of {sampler.dataset.name}"
        rows: list[Any] = []  # for each batch: its ids, its features, and its bad samples by id
        exchange = Exchange(self._world, context.exchange_seconds, take)
        try:
            with closing(self._computed(sampler, classes=0)) as stream:
                for inputs, features, _ in stream:
                    batch, good = inputs.batch, inputs.batch.weights > 0
                    bad = dict(zip(batch.ids[(batch.ids >= 0) & ~good].tolist(), batch.bad, strict=True))
                    rows.append((batch.ids[good], features.cpu().numpy()[good], bad))
                    if len(rows) * sampler.batch_size >= PART_SAMPLES or batch.step == sampler.steps:
                        share(rows)
                        rows = []
                    exchange.add([], [may_pause and context.reporter.pause_wanted()])
                    if self._world.is_main:
                        context.reporter.report(Progress(activity, batch.step, sampler.steps))
            exchange.settle()
        except Paused:  # at the same step on every worker
            if rows:
                share(rows)
            raise

    def _share(self, table: FeatureTable, key: str, rows: list[Any]) -> None:
        """Put every worker's new rows in every worker's table, and in a part."""
        all_rows = [row for worker_rows in self._world.gather(rows) for row in worker_rows]
        ids, features, bad = zip(*self._world.broadcast(all_rows), strict=True)
        part = feature_store.FeatureChunk(
            np.concatenate(ids), np.concatenate(features), self._specimen.features.numpy()
        )
        table.add(part.ids, part.features)
        for reasons_by_id in bad:
            table.bad |= reasons_by_id
        if not (self._world.is_main and self._is_storing and len(part.ids)):
            return
        if obstacle := self._store(key, part):
            self._is_storing = False
            where = storage.redact(self._folder)
            self._say(logging.WARNING, f"{where} takes no more features: {obstacle}. Later trials compute their own.")

    def _store(self, key: str, part: feature_store.FeatureChunk) -> str | None:
        """Write a part to the job's output. Return the reason if that was not possible, and otherwise None."""
        most = STORED_TIMES * self._limit
        try:
            if feature_store.stored_bytes(self._folder) + part.features.nbytes + part.ids.nbytes > most:
                return f"it may hold {most / 1e9:g} GB. Delete it, or raise VITRAIL_FEATURES_GB"
            feature_store.write(self._folder, key, part)
        except Outage:
            raise
        except OSError as error:
            return storage.redact(str(error))
        return None

    def _say(self, level: int, message: str) -> None:
        if self._world.is_main:
            self._context.reporter.say(level, message)


def _every_id(dataset: Dataset) -> NDArray[np.int64]:
    return np.concatenate(list(dataset.chunks()))


def _limit() -> int:
    """Return the bytes of features that a worker may hold, from VITRAIL_FEATURES_GB."""
    setting, gigabytes = os.environ.get("VITRAIL_FEATURES_GB", ""), math.nan
    with suppress(ValueError):
        gigabytes = float(setting or DEFAULT_GB)
    if not 0 <= gigabytes < 1e9:
        raise UserError(f"VITRAIL_FEATURES_GB is {setting!r}. Give a number of gigabytes, or 0 to keep no features.")
    return int(gigabytes * 1e9)
