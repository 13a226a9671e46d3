"""The stream of a training stage, for a loop of the user's own. It needs no Ray: threads do the decoding."""

import dataclasses
import logging
import os
from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import torch

from vitrail.cluster import storage
from vitrail.cluster.cores import usable_cores
from vitrail.errors import UserError
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop, as_resolution
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.inspection import check_depth
from vitrail.pipeline.loading.chunks import chunking
from vitrail.pipeline.loading.local import Decoded, batches, read_chunk
from vitrail.pipeline.loading.prefetch import Inputs, to_device
from vitrail.pipeline.sampling.order import worker_slots
from vitrail.pipeline.sampling.sampler import StreamOptions, TrainSampler
from vitrail.pipeline.sources.files import resolve_patterns
from vitrail.pipeline.sources.shards import Source
from vitrail.pipeline.transforms.settings import TRAINING_AUGMENTATION, Augmentation

logger = logging.getLogger(__name__)

Location = str | os.PathLike[str]
_MOST_THREADS = 16  # past this they wait for the interpreter's lock
_BUFFER_MB = 256
_MOST_NAMED = 100  # bad samples


def loader(
    shards: Location | Sequence[Location],
    *,
    batch_size: int,
    resolution: int | tuple[int, int],
    steps: int,
    first_step: int = 1,
    seed: int = 0,
    augment: Mapping[str, Any] | Augmentation | None = None,
    rank: int = 0,
    world_size: int = 1,
    device: torch.device | str = "cpu",
    mean: Sequence[float] = (0.5, 0.5, 0.5),
    std: Sequence[float] = (0.5, 0.5, 0.5),
    label: str | None = None,
    bit_depth: int | None = None,
    threads: int | None = None,
) -> "Loader":
    """Return an iterator over this rank's part of steps `first_step` to `steps`, as a `pretrain` stage would get them.

    `batch_size` is that of all ranks together, and `augment` has the keys of a stage's. Each item has `.step`,
    `.images` [n, 3, H, W], `.targets` [n, classes] and `.weights` [n], which is 0 for an image that did not decode.
    """
    resolution = as_resolution(resolution)
    for side in resolution if isinstance(resolution, tuple) else [resolution]:
        _check_whole(1, resolution=side)
    counts = {"batch_size": batch_size, "steps": steps, "first_step": first_step}
    _check_whole(1, **counts, world_size=world_size, threads=1 if threads is None else threads)
    _check_whole(0, seed=seed, rank=rank)
    if rank >= world_size:
        raise UserError(f"rank is {rank}, and must be below world_size ({world_size}).")
    if first_step > steps + 1:
        raise UserError(f"first_step is {first_step}, which is past the last step ({steps}).")
    if len(mean) != 3 or len(std) != 3 or min(std) <= 0:
        raise UserError("mean and std each need three numbers, for red, green and blue, and std must be above 0.")
    try:
        torch.empty(0, device=device)
    except (RuntimeError, AssertionError, TypeError) as error:
        raise UserError(f"device {device!r} cannot be used: {error}") from None
    changes: dict[str, Any] = {"seed": seed, "mean": tuple(mean), "std": tuple(std)}
    transforms = dataclasses.replace(_augmentation(augment), **changes)
    crop = Crop(transforms.crop, None, transforms.interpolation or "bilinear", transforms.crop_area or Crop.area)

    patterns = [shards] if isinstance(shards, str | os.PathLike) else shards
    source = Source(resolve_patterns([os.fspath(each) for each in patterns]), label=label)
    index = open_index(source, write_under=str(storage.cache_folder() / "indexes"))
    check_depth(index, bit_depth)
    dataset, spec = Dataset("shards", index, bit_depth=bit_depth), one_view(resolution, crop, transforms)
    sampler = TrainSampler((dataset,), (1,), batch_size, seed, spec, transforms.repeats)
    ranks_here = int(os.environ.get("LOCAL_WORLD_SIZE") or 1)  # as torchrun sets it
    threads = threads or min(_MOST_THREADS, max(1, usable_cores() // ranks_here))
    return Loader(sampler, range(first_step, steps + 1), worker_slots(batch_size, rank, world_size), device, threads)


class Loader(Iterator[Inputs]):
    """The iterator that `loader` returns. It also has the dataset's `samples`, `classes` and `class_names`."""

    def __init__(self, sampler: TrainSampler, steps: range, slots: range, device: torch.device | str, threads: int):
        [dataset] = sampler.datasets
        self.samples, self.classes, self.class_names = dataset.samples, dataset.classes, dataset.class_names
        self._steps, self._bad = steps, set[str]()
        decoded = _decode_ahead(sampler, steps, slots, threads)
        self._stream = to_device(batches(decoded, slots), sampler.spec, dataset.classes, device)

    def __len__(self) -> int:
        return len(self._steps)

    def __next__(self) -> Inputs:
        inputs = next(self._stream)
        for sample in inputs.batch.bad:
            if sample not in self._bad and len(self._bad) < _MOST_NAMED:
                self._bad.add(sample)
                logger.warning("Bad sample, given no weight: %s", storage.redact(sample))
        return inputs

    def close(self) -> None:
        """Stop its threads, in a loop that ends early. Dropping the last reference to it does so too."""
        self._stream.close()


def _decode_ahead(sampler: TrainSampler, steps: range, slots: range, threads: int) -> Generator[Decoded, None, None]:
    """Yield the chunks in order, while the threads decode those that follow."""
    pool, coming = ThreadPoolExecutor(threads, "vitrail-decode"), deque[Future[Decoded]]()
    try:
        for chunk in chunking(sampler, slots, StreamOptions(_BUFFER_MB, threads)).chunks(steps):
            coming.append(pool.submit(read_chunk, sampler, chunk))
            if len(coming) > 2 * threads:
                yield coming.popleft().result()
        while coming:
            yield coming.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def _augmentation(given: Mapping[str, Any] | Augmentation | None) -> Augmentation:
    if given is None or isinstance(given, Augmentation):
        return given or TRAINING_AUGMENTATION
    from vitrail import job_schema

    keys = {"flip": TRAINING_AUGMENTATION.flip, **given} if isinstance(given, Mapping) else given
    return job_schema.validate(Augmentation, keys, "augment")


def _check_whole(least: int, **values: object) -> None:
    for name, value in values.items():
        if not isinstance(value, int) or isinstance(value, bool) or value < least:
            raise UserError(f"{name} must be a whole number of at least {least}, not {value!r}.")
