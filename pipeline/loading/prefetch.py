"""Batches on the host to a network's inputs on its device."""

import time
from collections.abc import Generator, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import torch
from torch import Tensor

from vitrail.pipeline.batch import IMAGE, LABELS, Batch, BatchSpec
from vitrail.pipeline.loading.transfer import send, send_joined
from vitrail.pipeline.transforms.augment import augment


@dataclass(frozen=True)
class Inputs:
    """One worker's slice of a step, on the device. It has n samples."""

    batch: Batch
    tensors: dict[str, Tensor]  # each view, augmented and normalised; `targets`; and any other field
    weights: Tensor  # float32 [n]: 1, or 0 for a sample that did not decode
    waited: float  # seconds that the consumer was blocked waiting for this batch

    @property
    def step(self) -> int:
        """The step's number, from 1."""
        return self.batch.step

    @property
    def images(self) -> Tensor:
        """The plain view: float32 [n, 3, H, W]."""
        return self.tensors[IMAGE]

    @property
    def targets(self) -> Tensor:
        """float32 [n, classes]: the labels as multi-hot rows, mixed by mixup and cutmix."""
        return self.tensors["targets"]


def to_device(
    batches: Iterable[Batch], spec: BatchSpec, classes: int, device: torch.device | str
) -> Generator[Inputs, None, None]:
    """Yield each batch on `device`, with its views augmented. Closing the result closes `batches`.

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
                batch, tensors = fetched
                if copies is not None:
                    # Before the next copy is queued, so that the step waits for this one alone.
                    torch.cuda.current_stream(device).wait_stream(copies)
                    for tensor in tensors.values():
                        tensor.record_stream(torch.cuda.current_stream(device))
                coming = fetcher.submit(_fetch, source, device)
                yield Inputs(batch, augmented(batch, tensors, spec, classes), send(batch.weights, device), waited)
    finally:
        if close := getattr(source, "close", None):
            close()


def augmented(batch: Batch, arrays: dict[str, Tensor], spec: BatchSpec, classes: int) -> dict[str, Tensor]:
    """Return the `tensors` of `Inputs`, from the batch's arrays on a device."""
    tensors = dict(arrays)
    for name, view in spec.views.items():  # only a lone view may mix its targets, so all give the same
        tensors[name], tensors["targets"] = augment(batch, arrays[name], view.transforms, classes, name)
    return tensors


def _work_on(stream: torch.cuda.Stream | None) -> None:
    """Make this thread use the stream. A new one starts on device 0's default, whatever its parent uses."""
    if stream is not None:
        torch.cuda.set_device(stream.device)
        torch.cuda.set_stream(stream)


def _fetch(source: Iterator[Batch], device: torch.device) -> tuple[Batch, dict[str, Tensor]] | None:
    """Take the next batch, and start copying its arrays. The labels stay on the host, which makes targets of them."""
    if (batch := next(source, None)) is None:
        return None
    return batch, {name: send_joined(pieces, device) for name, pieces in batch.arrays.items() if name != LABELS}
