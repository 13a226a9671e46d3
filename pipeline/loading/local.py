"""Batches read and decoded in this process. The stream runs the same functions in Ray tasks."""

from collections.abc import Generator, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.batch import Batch
from vitrail.pipeline.decoding.decode import CROP_DRAWS, BadImage, decode_crops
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
    slots, crops = chunk.slots, np.ones(len(chunk.slots), np.int64)
    if isinstance(sampler, TrainSampler):
        slots = sampler.repeats.widened(slots)
        crops = sampler.repeats.crops(slots)
    crops = np.tile(crops, len(chunk.steps))
    owners, ids = (picked.ravel() for picked in sampler.picks(chunk.steps, slots))
    images = np.empty((len(ids), sampler.resolution, sampler.resolution, 3), dtype=np.uint8)
    width = max(dataset.labels(np.zeros(1, np.int64)).shape[1] for dataset in sampler.datasets)
    labels = np.full((len(ids), width), -1, dtype=np.int32)
    weights = (ids >= 0).astype(np.float32)
    draws = None
    if isinstance(sampler, TrainSampler) and sampler.crop.mode == "inception":
        draws = np.concatenate([uniform(sampler.seed, "crop", step, slots, CROP_DRAWS) for step in chunk.steps])
    bad: dict[int, str] = {}
    for number, dataset in enumerate(sampler.datasets):
        rows = np.flatnonzero(owners == number)
        if not rows.size:
            continue
        own = dataset.labels(ids[rows])
        labels[rows, : own.shape[1]] = own
        rows = rows[crops[rows] > 0]
        places, ends = rows.tolist(), (rows + 2 * crops[rows]).tolist()
        for i, data in fetch(dataset.index, ids[rows], cached=True):
            alike = slice(places[i], ends[i], 2)
            try:
                decode_crops(
                    data, images[alike], sampler.crop, None if draws is None else draws[alike], dataset.bit_depth
                )
            except BadImage as fault:
                shard, key = dataset.index.origin(int(ids[places[i]]))
                bad |= dict.fromkeys(range(len(ids))[alike], f"{shard}: sample {key}: {fault}")
                weights[alike] = 0
    images[weights == 0] = 0
    wanted = slice(chunk.slots.start - slots.start, chunk.slots.stop - slots.start)

    def by_step(array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(len(chunk.steps), len(slots), *array.shape[1:])[:, wanted]

    faults = [
        (chunk.steps[row // len(slots)], bad[row]) for row in sorted(bad) if slots[row % len(slots)] in chunk.slots
    ]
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
