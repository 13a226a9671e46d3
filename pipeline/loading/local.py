"""Batches read and decoded in this process. The stream runs the same functions in Ray tasks."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.batch import Batch
from vitrail.pipeline.decoding.decode import CROP_DRAWS, BadImage, decode
from vitrail.pipeline.loading.chunks import Chunk, chunking
from vitrail.pipeline.loading.ranges import fetch
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.sampling.sampler import Sampler, StreamOptions, TrainSampler


@dataclass(frozen=True)
class Decoded:
    """A chunk's samples. The arrays are a `Batch`'s, with the steps as a first axis."""

    chunk: Chunk
    images: NDArray[np.uint8]
    labels: NDArray[np.int32]
    weights: NDArray[np.float32]
    ids: NDArray[np.int64]
    bad: Sequence[tuple[int, str]]  # step and message, in the order of the slots


def read(sampler: Sampler, steps: range, slots: range) -> Generator[Batch, None, None]:
    """A batch for each of `steps`, which count from 1."""
    plan = chunking(sampler, slots, StreamOptions(buffer_mb=256, readers=1)).chunks(steps)
    return batches((read_chunk(sampler, chunk) for chunk in plan), slots)


def read_chunk(sampler: Sampler, chunk: Chunk) -> Decoded:
    owners, ids = (picked.ravel() for picked in sampler.picks(chunk.steps, chunk.slots))
    images = np.empty((len(ids), sampler.resolution, sampler.resolution, 3), dtype=np.uint8)
    width = max(dataset.labels(np.zeros(1, np.int64)).shape[1] for dataset in sampler.datasets)
    labels = np.full((len(ids), width), -1, dtype=np.int32)
    weights = (ids >= 0).astype(np.float32)
    draws = None
    if isinstance(sampler, TrainSampler) and sampler.crop.mode == "inception":
        slots = np.asarray(chunk.slots)
        draws = np.concatenate([uniform(sampler.seed, "crop", step, slots, CROP_DRAWS) for step in chunk.steps])
    bad = {}
    for number, dataset in enumerate(sampler.datasets):
        rows = np.flatnonzero(owners == number)
        if not rows.size:
            continue
        own = dataset.labels(ids[rows])
        labels[rows, : own.shape[1]] = own
        places = rows.tolist()
        for i, data in fetch(dataset.index, ids[rows]):
            row = places[i]
            try:
                decode(data, images[row], sampler.crop, None if draws is None else draws[row])
            except BadImage as fault:
                shard, key = dataset.index.origin(int(ids[row]))
                bad[row] = f"{shard}: sample {key}: {fault}"
                weights[row] = 0
    images[weights == 0] = 0

    def by_step(array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(len(chunk.steps), len(chunk.slots), *array.shape[1:])

    faults = [(chunk.steps[row // len(chunk.slots)], bad[row]) for row in sorted(bad)]
    return Decoded(chunk, by_step(images), by_step(labels), by_step(weights), by_step(ids), faults)


def batches(decoded: Iterable[Decoded], slots: range) -> Generator[Batch, None, None]:
    """Join each window's chunks into batches. Their images are not copied."""
    window: list[Decoded] = []
    for part in decoded:
        window.append(part)
        if part.chunk.slots.stop < slots.stop:
            continue
        for row, step in enumerate(part.chunk.steps):
            yield Batch(
                step,
                slots,
                pieces=tuple(each.images[row] for each in window),
                labels=np.concatenate([each.labels[row] for each in window]),
                weights=np.concatenate([each.weights[row] for each in window]),
                ids=np.concatenate([each.ids[row] for each in window]),
                bad=tuple(message for each in window for at, message in each.bad if at == step),
            )
        window = []
