"""Features in a worker's memory, and the batches that are made of them in place of images."""

from collections.abc import Generator, Sequence

import numpy as np
from numpy.typing import NDArray

from vitrail.jobs.worker.context import WorkerContext
from vitrail.pipeline.batch import IMAGE, LABELS, Batch
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.sampling.order import worker_slots
from vitrail.pipeline.sampling.sampler import Sampler, TrainSampler
from vitrail.pipeline.transforms.augment import multi_hot

_STEPS_AT_ONCE = 32  # whose samples are worked out in one call


class FeatureTable:
    """The features, [samples, width], of some samples of one index.

    Every worker has the whole table, since any sample may fall to any worker.
    """

    def __init__(self, ids: NDArray[np.int64], width: int) -> None:
        self.ids = np.unique(ids)
        self.features = np.zeros((len(self.ids), width), np.float32)
        self.has = np.zeros(len(self.ids), bool)
        self.bad: dict[int, str] = {}  # why a sample would not decode, by its id

    @staticmethod
    def bytes_for(samples: int, width: int) -> int:
        """Return a table's size in memory: for each sample, its fp32 features, its id and its flag."""
        return samples * (4 * width + 9)

    def add(self, ids: NDArray[np.int64], features: NDArray[np.float32]) -> None:
        """Store `features`, [n, width], for those of `ids` that belong to this table. The others are ignored."""
        rows = np.searchsorted(self.ids, ids).clip(max=len(self.ids) - 1)
        wanted = self.ids[rows] == ids if len(self.ids) else np.zeros(len(ids), bool)
        self.features[rows[wanted]] = features[wanted]
        self.has[rows[wanted]] = True


def drawn_ids(sampler: TrainSampler, steps: int, number: int) -> NDArray[np.int64]:
    """Return the ids that the first `steps` steps draw from the sampler's dataset of this `number`."""
    drawn = []
    for window in _windows(range(1, steps + 1)):
        dataset_numbers, ids = sampler.picks(window, range(sampler.batch_size))
        drawn.append(ids[dataset_numbers == number])
    return np.concatenate(drawn)


def inputs_from(
    tables: Sequence[FeatureTable], sampler: Sampler, steps: range, classes: int, context: WorkerContext
) -> Generator[Inputs, None, None]:
    """Yield batches as `WorkerContext.inputs` does, with features [n, width] in place of the images.

    `tables` has one table for each of the sampler's datasets.
    """
    world = context.world
    slots = worker_slots(sampler.batch_size, world.rank, world.size)
    most_labels = max(dataset.labels(np.zeros(1, np.int64)).shape[1] for dataset in sampler.datasets)
    for window in _windows(steps):
        picks = sampler.picks(window, slots) if slots else np.zeros((2, len(window), 0), np.int64)
        for step, dataset_numbers, ids in zip(window, *picks, strict=True):
            features = np.zeros((len(slots), tables[0].features.shape[1]), np.float32)
            labels, weights = np.full((len(slots), most_labels), -1, np.int32), np.zeros(len(slots), np.float32)
            for number, (dataset, table) in enumerate(zip(sampler.datasets, tables, strict=True)):
                places = np.flatnonzero(dataset_numbers == number)
                if places.size:
                    rows, dataset_labels = np.searchsorted(table.ids, ids[places]), dataset.labels(ids[places])
                    assert (table.ids[rows] == ids[places]).all(), "a table holds every sample that its steps draw"
                    features[places], weights[places] = table.features[rows], table.has[rows]
                    labels[places, : dataset_labels.shape[1]] = dataset_labels
            undecodable = np.flatnonzero((ids >= 0) & (weights == 0))
            bad = tuple(tables[dataset_numbers[i]].bad[ids[i]] for i in undecodable)
            context.on_batch()
            tensors = {IMAGE: send(features, world.device), "targets": multi_hot(labels, classes, world.device)}
            batch = Batch(step, slots, ids, weights, {LABELS: (labels,)}, bad)
            yield Inputs(batch, tensors, send(weights, world.device), waited=0)


def _windows(steps: range) -> Generator[range, None, None]:
    return (steps[start : start + _STEPS_AT_ONCE] for start in range(0, len(steps), _STEPS_AT_ONCE))
