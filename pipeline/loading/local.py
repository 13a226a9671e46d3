"""Batches read and decoded in this process. The stream runs the same functions in Ray tasks."""

from collections.abc import Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.batch import SIZES, Batch, View, draw_purpose
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.decode import CROP_DRAWS, BadImage, Cut, decode_crops
from vitrail.pipeline.fields import FIELDS
from vitrail.pipeline.fields.captions import CaptionRows
from vitrail.pipeline.loading.chunks import Chunk, chunking
from vitrail.pipeline.loading.ranges import fetch
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.sampling.sampler import Sampler, StreamOptions, TrainSampler


@dataclass(frozen=True)
class Decoded:
    """A chunk's samples. The arrays are a `Batch`'s, with the steps as a first axis."""

    chunk: Chunk
    ids: NDArray[np.int64]
    weights: NDArray[np.float32]
    arrays: Mapping[str, NDArray[Any]]
    bad: Sequence[tuple[int, str]]  # step and message, in the order of the slots


def read(sampler: Sampler, steps: range, slots: range) -> Generator[Batch, None, None]:
    """Yield a batch for each of `steps`, which count from 1."""
    plan = chunking(sampler, slots, StreamOptions(buffer_mb=256, readers=1)).chunks(steps)
    return batches((read_chunk(sampler, chunk) for chunk in plan), slots)


def read_chunk(sampler: Sampler, chunk: Chunk) -> Decoded:
    """Read and decode a chunk's samples. A bad one is all zeros, and has no weight."""
    slots, repeats = chunk.slots, np.ones(len(chunk.slots), np.int64)
    if isinstance(sampler, TrainSampler):
        slots = sampler.repeats.widened(slots)
        repeats = sampler.repeats.crops(slots)
    repeats = np.tile(repeats, len(chunk.steps))  # from here on, each array has a row for each slot of each step
    owners, ids = (picked.ravel() for picked in sampler.picks(chunk.steps, slots))
    views = {name: _ViewRows(sampler, name, view, chunk.steps, slots) for name, view in sampler.spec.views.items()}
    weights = (ids >= 0).astype(np.float32)
    captions = CaptionRows(_caption_draws(sampler, chunk.steps, slots)) if sampler.spec.tokenizer else None
    sizes = np.zeros((len(ids), 2), np.int32) if sampler.spec.measures else None
    bad: dict[int, str] = {}
    for number, dataset in enumerate(sampler.datasets):
        first_rows = np.flatnonzero((owners == number) & (repeats > 0))
        if not first_rows.size:
            continue
        starts, stops = first_rows.tolist(), (first_rows + 2 * repeats[first_rows]).tolist()
        faults: dict[int, str] = {}  # by the sample's place in `first_rows`
        for i, image, caption in _samples(dataset, ids[first_rows], with_captions=captions is not None):
            rows = range(starts[i], stops[i], 2)  # those that hold this sample
            if image is not None and (fault := _decode(image, rows, views.values(), dataset.bit_depth, sizes)):
                faults[i] = fault
            if captions and dataset.captions and caption is not None:
                fault = captions.add(rows, dataset.captions.field, caption)
                if fault and isinstance(sampler, TrainSampler):  # scoring can use the image all the same
                    faults.setdefault(i, fault)
        names = dataset.index.names(ids[first_rows[list(faults)]]).to_pylist() if faults else []
        for (i, fault), name in zip(faults.items(), names, strict=True):
            image_name = name["file"] or f"{name['shard']}: sample {name['key']}"
            bad |= dict.fromkeys(range(starts[i], stops[i], 2), f"{image_name}: {fault}")
    weights[list(bad)] = 0
    arrays: dict[str, NDArray[Any]] = {name: view.pixels for name, view in views.items()}
    for pixels in arrays.values():
        pixels[weights == 0] = 0
    arrays |= {name: FIELDS[name](sampler.datasets, owners, ids) for name in sampler.spec.fields}
    if sizes is not None:
        arrays[SIZES] = sizes
    if captions and sampler.spec.tokenizer:
        arrays |= captions.arrays(sampler.spec.tokenizer)
    wanted = slice(chunk.slots.start - slots.start, chunk.slots.stop - slots.start)

    def by_step(array: NDArray[Any]) -> NDArray[Any]:
        return array.reshape(len(chunk.steps), len(slots), *array.shape[1:])[:, wanted]

    messages = [
        (chunk.steps[row // len(slots)], bad[row]) for row in sorted(bad) if slots[row % len(slots)] in chunk.slots
    ]
    return Decoded(
        chunk, by_step(ids), by_step(weights), {name: by_step(each) for name, each in arrays.items()}, messages
    )


def _samples(
    dataset: Dataset, ids: NDArray[np.int64], with_captions: bool
) -> Iterator[tuple[int, memoryview | None, bytes | None]]:
    """Yield a sample's place in `ids` with either its image's bytes or its caption's, as they arrive."""
    captions = dataset.captions if with_captions else None
    beside_images = captions.index if captions and captions.in_shards else None
    for i, data in fetch(dataset.index, ids, cached=True, captions=beside_images):
        yield (i, data, None) if i < len(ids) else (i - len(ids), None, bytes(data))
    if captions and not captions.in_shards:
        yield from ((i, None, text) for i, text in enumerate(captions.from_table(ids)))


def _decode(
    image: memoryview, rows: range, views: Iterable["_ViewRows"], bit_depth: int | None, sizes: NDArray[np.int32] | None
) -> str | None:
    """Decode an image into these rows of every view, and of any `sizes`. Return what is wrong with it, if anything."""
    outs: list[NDArray[np.uint8]] = []
    cuts: list[Cut] = []
    for view in views:
        view.add_crops(rows, outs, cuts)
    try:
        size = decode_crops(image, outs, tuple(cuts), bit_depth)
    except BadImage as fault:
        return str(fault)
    if sizes is not None:
        sizes[rows.start : rows.stop : rows.step] = size
    return None


def _caption_draws(sampler: Sampler, steps: range, slots: range) -> NDArray[np.float64]:
    """Return the number that picks each row's caption. Scoring takes the first."""
    if not isinstance(sampler, TrainSampler):
        return np.zeros(len(steps) * len(slots))
    return np.concatenate([uniform(sampler.seed, "caption", step, slots, 1) for step in steps]).ravel()


class _ViewRows:
    """One view's pixels for the rows of a chunk, and the crops that are to fill them."""

    def __init__(self, sampler: Sampler, name: str, view: View, steps: range, slots: range) -> None:
        self.pixels = np.empty((len(steps) * len(slots), *view.shape), np.uint8)
        self._outs, self._count = self.pixels.reshape(-1, *view.size, 3), view.count
        self._cuts: list[Cut] = [(view.size, view.crop, None)] * len(self._outs)
        if isinstance(sampler, TrainSampler) and view.crop.is_random:
            purpose, count = draw_purpose("crop", name), view.count * CROP_DRAWS
            draws = np.concatenate([uniform(sampler.seed, purpose, step, slots, count) for step in steps])
            self._cuts = [(view.size, view.crop, each) for each in draws.reshape(-1, CROP_DRAWS).tolist()]

    def add_crops(self, rows: range, outs: list[NDArray[np.uint8]], cuts: list[Cut]) -> None:
        """Append the crops of these rows to the arguments of `decode_crops`."""
        for row in rows:
            for crop in range(row * self._count, (row + 1) * self._count):
                outs.append(self._outs[crop])
                cuts.append(self._cuts[crop])


def batches(decoded: Iterable[Decoded], slots: range) -> Generator[Batch, None, None]:
    """Join each window's chunks into batches. Their views and fields are not copied."""
    window: list[Decoded] = []
    for part in decoded:
        window.append(part)
        if part.chunk.slots.stop < slots.stop:
            continue
        for row, step in enumerate(part.chunk.steps):
            yield Batch(
                step,
                slots,
                ids=np.concatenate([each.ids[row] for each in window]),
                weights=np.concatenate([each.weights[row] for each in window]),
                arrays={name: tuple(each.arrays[name][row] for each in window) for name in part.arrays},
                bad=tuple(message for each in window for at, message in each.bad if at == step),
            )
        window = []
