"""A worker's batches, decoded ahead of it by Ray Data. They are the batches that `read` gives."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain, islice

from vitrail.pipeline.batch import Batch
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.loading.chunks import Chunk, Chunking, Pace, chunking
from vitrail.pipeline.loading.local import Decoded, batches, read, read_chunk
from vitrail.pipeline.loading.whole_shards import due_step, fetching, worth_fetching
from vitrail.pipeline.sampling.sampler import Sampler, StreamOptions, TrainSampler

WARM_SHARE = 0.2  # what a stream costs to start after the first, which pays for imports and processes

_warm = threading.Event()


def stream(sampler: Sampler, steps: range, slots: range, options: StreamOptions) -> Generator[Batch, None, None]:
    """Yield a batch for each of `steps`, which count from 1. Closing it stops its tasks and frees its buffer."""
    budget = 0 if options.decode_nodes else options.in_process_seconds * (WARM_SHARE if _warm.is_set() else 1)
    if not (steps and slots) or decode_seconds(sampler, len(steps) * len(slots)) < budget:
        yield from read(sampler, steps, slots)
        return
    cut = chunking(sampler, slots, options)
    here = steps[:1] if decode_seconds(sampler, len(slots)) < budget else steps[:0]  # read while Ray Data starts
    with closing(_Pump(sampler, steps[len(here) :], cut, options)) as pump:
        ready = batches(chain((read_chunk(sampler, chunk) for chunk in cut.chunks(here)), pump), slots)
        yield from islice(ready, 1)  # before anything else competes with it
        # Scoring reads the same samples on a node each time, so it gains nothing from whole shards.
        if isinstance(sampler, TrainSampler) and not options.decode_nodes:
            yield from _while_fetching(ready, sampler, worth_fetching(sampler, len(steps), options.node_share), cut)
        else:
            yield from ready


def _while_fetching(
    ready: Iterator[Batch], sampler: TrainSampler, whole: list[Dataset], cut: Chunking
) -> Iterator[Batch]:
    """Yield the batches, while the datasets in `whole` are fetched at their pace."""
    if not whole:
        yield from ready
        return
    due = due_step(sampler, whole, cut.ahead)
    with fetching(whole) as allow:
        for batch in ready:
            allow(batch.step / due)
            yield batch


def decode_seconds(sampler: Sampler, samples: int) -> float:
    """Estimate one core's seconds to decode so many samples: a fixed cost, and one for each byte in and out."""
    stored = max(dataset.index.mean_bytes for dataset in sampler.datasets)
    fixed = 250e-6 if sampler.spec.tokenizer else 50e-6
    return samples * (fixed + 6e-9 * stored + 1e-9 * sampler.spec.pixel_bytes)


class _Pump:
    """A thread that runs the Ray Datasets and brings their chunks to this node, so the consumer only takes them."""

    def __init__(self, sampler: Sampler, steps: range, cut: Chunking, options: StreamOptions) -> None:
        self._pace = Pace(steps.start, cut.ahead)
        self._ready: queue.SimpleQueue[Decoded | BaseException | None] = queue.SimpleQueue()
        arguments = sampler, cut.chunks(steps), options
        self._thread = threading.Thread(target=self._run, args=arguments, name="vitrail-stream", daemon=True)
        self._thread.start()

    def _run(self, sampler: Sampler, chunks: Iterator[Chunk], options: StreamOptions) -> None:
        try:
            from vitrail.pipeline.loading.ray_data.loader import run_chunks  # importing Ray Data takes a second or two

            _warm.set()
            run_chunks(sampler, chunks, options, self._pace, self._ready.put)
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def __iter__(self) -> Iterator[Decoded]:
        while (part := self._ready.get()) is not None:
            if isinstance(part, BaseException):
                raise part
            self._pace.reach(part.chunk.steps.start)
            yield part

    def close(self) -> None:
        self._pace.stop()
        self._thread.join()
