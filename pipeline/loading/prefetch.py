"""Batches on the host to a network's inputs on its device."""

import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from vitrail.pipeline.batch import Batch
from vitrail.pipeline.loading.transfer import send, send_joined
from vitrail.pipeline.transforms.augment import augment
from vitrail.pipeline.transforms.settings import Augmentation


@dataclass(frozen=True)
class Inputs:
    """One worker's slice of a step, on the device."""

    batch: Batch
    images: Tensor  # float32 [n, 3, H, W], augmented and normalised
    targets: Tensor  # float32 [n, classes]: multi-hot, mixed by mixup
    weights: Tensor  # float32 [n]
    waited: float  # seconds that the consumer was blocked waiting for this batch


def to_device(
    batches: Iterable[Batch], augmentation: Augmentation, classes: int, device: torch.device | str
) -> Generator[Inputs, None, None]:
    """Augment each batch on `device`. Closing the result closes `batches`.

    A thread fetches the next batch during the step, and on CUDA copies it on a stream of its own.
    """
    device = torch.device(device)
    copies = torch.cuda.Stream(device) if device.type == "cuda" else None
    source = iter(batches)
    try:
        with ThreadPoolExecutor(1, "vitrail-fetch", _work_on, (copies,)) as fetcher:
            coming = fetcher.submit(_fetch, source, device)
            while True:
                started = time.perf_counter()
                fetched = coming.result()
                waited = time.perf_counter() - started
                if fetched is None:
                    return
                batch, pixels = fetched
                if copies is not None:
                    # Before the next copy is queued, so that the step waits for this one alone.
                    torch.cuda.current_stream(device).wait_stream(copies)
                    pixels.record_stream(torch.cuda.current_stream(device))
                coming = fetcher.submit(_fetch, source, device)
                yield Inputs(batch, *augment(batch, pixels, augmentation, classes), send(batch.weights, device), waited)
    finally:
        if close := getattr(source, "close", None):
            close()


def _work_on(stream: torch.cuda.Stream | None) -> None:
    """A new thread starts on device 0's default stream, whatever its parent uses."""
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)


def _fetch(source: Iterator[Batch], device: torch.device) -> tuple[Batch, Tensor] | None:
    batch = next(source, None)
    return None if batch is None else (batch, send_joined(batch.pieces, device))
