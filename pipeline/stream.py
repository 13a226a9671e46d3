"""A worker's batches, decoded ahead of it by Ray Data. They are the batches that `read` gives."""

import queue
import threading
from collections.abc import Generator, Iterator
from contextlib import closing
from itertools import chain

from vitrail.pipeline.batch import Batch
from vitrail.pipeline.feed import Feed, StreamOptions
from vitrail.pipeline.read import Decoded, batches, read, read_tile
from vitrail.pipeline.tiles import Pace, Tile, Tiling, tiling

WARM_SHARE = 0.2  # what a stream costs to start after the first, which pays for imports and processes

_warm = threading.Event()


def stream(feed: Feed, steps: range, slots: range, options: StreamOptions) -> Generator[Batch, None, None]:
    """A batch for each of `steps`, which count from 1. Closing the generator stops its tasks and frees its buffer."""
    budget = 0 if options.decode_nodes else options.in_process_seconds * (WARM_SHARE if _warm.is_set() else 1)
    if not (steps and slots) or _seconds(feed, len(steps) * len(slots)) < budget:
        yield from read(feed, steps, slots)
        return
    cut = tiling(feed, slots, options)
    here = steps[:1] if _seconds(feed, len(slots)) < budget else steps[:0]  # read while Ray Data starts
    with closing(_Pump(feed, steps[len(here) :], cut, options)) as pump:
        yield from batches(chain((read_tile(feed, tile) for tile in cut.tiles(here)), pump), slots)


def _seconds(feed: Feed, samples: int) -> float:
    """Roughly how long one core takes to decode so many samples: a fixed cost, and one for each byte in and out."""
    stored = max(dataset.index.mean_bytes for dataset in feed.datasets)
    return samples * (50e-6 + 6e-9 * stored + 1e-9 * 3 * feed.resolution**2)


class _Pump:
    """A thread that runs the Ray Datasets and brings their tiles to this node, so the consumer only takes them."""

    def __init__(self, feed: Feed, steps: range, cut: Tiling, options: StreamOptions) -> None:
        self._pace = Pace(steps.start, cut.ahead)
        self._ready: queue.SimpleQueue[Decoded | BaseException | None] = queue.SimpleQueue()
        arguments = feed, cut.tiles(steps), options
        self._thread = threading.Thread(target=self._run, args=arguments, name="vitrail-stream", daemon=True)
        self._thread.start()

    def _run(self, feed: Feed, tiles: Iterator[Tile], options: StreamOptions) -> None:
        try:
            from vitrail.pipeline.segments import run_tiles  # importing Ray Data takes a second or two

            _warm.set()
            run_tiles(feed, tiles, options, self._pace, self._ready.put)
            self._ready.put(None)
        except BaseException as error:
            self._ready.put(error)

    def __iter__(self) -> Iterator[Decoded]:
        while (part := self._ready.get()) is not None:
            if isinstance(part, BaseException):
                raise part
            self._pace.reach(part.tile.steps.start)
            yield part

    def close(self) -> None:
        self._pace.stop()
        self._thread.join()
