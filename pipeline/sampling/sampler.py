"""What a stage is fed: everything that decides a step's batch, and nothing about who reads it."""

import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.errors import UserError
from vitrail.pipeline.batch import BatchSpec
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.sampling import order
from vitrail.pipeline.sampling.repeats import Repeats

# The object store that a worker needs, in buffers: two streams may be open at once, and Ray frees their chunks late.
STORE_SHARES = 3


@dataclass(frozen=True)
class StreamOptions:
    """How a worker's stream runs. None of this changes a batch."""

    buffer_mb: int = 512  # decoded images waiting for one worker
    readers: int = 2  # decoding tasks in flight
    decode_nodes: Mapping[str, str] | None = None  # a Ray label selector; None is the worker's own node
    in_process_seconds: float = 5  # a stream with less decoding than this is not worth starting Ray Data for
    node_share: float = 1  # of each batch, which the workers of this node read together


@dataclass(frozen=True)
class TrainSampler:
    """Shuffled epochs without end, of one dataset or of a mix in which `weights` are the shares of the samples."""

    datasets: tuple[Dataset, ...]
    weights: tuple[float, ...]
    batch_size: int
    seed: int
    spec: BatchSpec
    crops_per_image: int = 1

    def __post_init__(self) -> None:
        if self.repeats.block > self.batch_size:
            raise UserError(
                f"augment.repeats is {self.crops_per_image}, which needs a batch_size of at least "
                f"{self.repeats.block}, not {self.batch_size}: a batch holds every crop of two images or more."
            )
        for dataset, weight in zip(self.datasets, self.weights, strict=True):
            if not 0 < weight < math.inf:
                raise UserError(f"The weight of {dataset.name} in the mix is {weight}: it must be above 0.")

    @property
    def samples(self) -> int:
        """The number of samples in one epoch. For a mix, it is as many as its datasets hold together."""
        return sum(dataset.samples for dataset in self.datasets)

    @property
    def repeats(self) -> Repeats:
        """The layout of each image's crops in a batch."""
        return Repeats(self.crops_per_image, self.batch_size)

    @property
    def shares(self) -> tuple[float, ...]:
        """The weights, scaled to sum to 1."""
        return tuple(weight / sum(self.weights) for weight in self.weights)

    @functools.cached_property
    def read_runs(self) -> tuple[int, ...]:
        """For each dataset, the number of neighbouring samples that one read takes."""
        runs = tuple(
            dataset.read_run
            or order.default_read_run(
                dataset.samples, dataset.index.mean_bytes, self.repeats.images, dataset.index.class_sorted
            )
            for dataset in self.datasets
        )
        # In a mix each run must divide the longest, so they are rounded down to powers of two.
        return runs if len(runs) == 1 else tuple(1 << (run.bit_length() - 1) for run in runs)

    def identity(self) -> dict[str, Any]:
        """Return the values that, with the seed and the batch's layout, decide which sample each slot gets."""
        return {
            "datasets": [dataset.identity() for dataset in self.datasets],
            "weights": [round(share, 12) for share in self.shares],
            "read_run": list(self.read_runs),
            "order": order.VERSION,
        }

    def picks(self, steps: range, slots: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return which of `datasets` fills each slot, and with which id, both [steps, slots]."""
        wanted, places = np.unique(self.repeats.image_of(slots), return_inverse=True)
        owners, ids = self._images(steps, wanted)
        return owners[:, places], ids[:, places]

    def _images(self, steps: range, slots: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return `picks` for the batches as they are before any image is repeated."""
        sizes, runs = [dataset.samples for dataset in self.datasets], self.read_runs
        if len(sizes) == 1:
            positions = order.positions(
                steps, slots, batch_size=self.repeats.images, samples=sizes[0], run=runs[0], seed=self.seed
            )
            return np.zeros_like(positions), self.datasets[0].ids(positions)
        weights = self.identity()["weights"]  # so that 1:3 and 0.25:0.75 are one mix
        owners, positions = order.mixed_positions(
            steps, slots, batch_size=self.repeats.images, samples=sizes, runs=runs, weights=weights, seed=self.seed
        )
        ids = positions.copy()
        for number, dataset in enumerate(self.datasets):
            ids[owners == number] = dataset.ids(positions[owners == number])
        return owners, ids

    def describe(self, step: int) -> list[tuple[str, str, list[int]]]:
        """Return the shard, key and labels of each slot of a step."""
        (owners,), (ids,) = self.picks(range(step, step + 1), range(self.batch_size))
        lines = {}
        for number in np.unique(owners):
            dataset, slots = self.datasets[number], np.flatnonzero(owners == number)
            index, dataset_ids = dataset.index, ids[slots]
            for slot, shard, name, labels in zip(
                slots,
                index.locate(dataset_ids).shard,
                index.keys(dataset_ids),
                dataset.labels(dataset_ids),
                strict=True,
            ):
                lines[slot] = index.shard_url(int(shard)), name, labels[labels >= 0].tolist()
        return [lines[slot] for slot in sorted(lines)]


@dataclass(frozen=True)
class EvalSampler:
    """Each sample once, in stored order; or those of `ids`, in that order. The last step is padded."""

    dataset: Dataset
    batch_size: int
    spec: BatchSpec
    ids: NDArray[np.int64] | None = None

    @property
    def datasets(self) -> tuple[Dataset, ...]:
        """The one dataset as a tuple, as `TrainSampler` has it."""
        return (self.dataset,)

    @property
    def samples(self) -> int:
        """The number of samples that are read, without padding."""
        return self.dataset.samples if self.ids is None else len(self.ids)

    @property
    def steps(self) -> int:
        """The number of steps that it takes to read them all."""
        return -(-self.samples // self.batch_size)

    def picks(self, steps: range, slots: range) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Return each slot's dataset and id as `TrainSampler.picks` does, with -1 for padding in both."""
        positions = (np.asarray(steps, np.int64)[:, None] - 1) * self.batch_size + np.asarray(slots, np.int64)
        real = positions < self.samples
        ids = np.full_like(positions, -1)
        ids[real] = self.dataset.ids(positions[real]) if self.ids is None else self.ids[positions[real]]
        return np.where(ids >= 0, 0, -1), ids


Sampler = TrainSampler | EvalSampler
