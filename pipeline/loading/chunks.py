"""How a worker's steps and slots are cut into pieces of work, by their size in bytes."""

import threading
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

from vitrail.pipeline.loading.ranges import is_remote
from vitrail.pipeline.sampling.sampler import Sampler, StreamOptions, TrainSampler

CHUNK_BYTES = 64 * 2**20
CHUNK_SAMPLES = 8192  # tiny images cost time out of proportion to their bytes


@dataclass(frozen=True)
class Chunk:
    """Some slots of some steps. The chunks that share their steps make a window, which gives whole batches."""

    steps: range
    slots: range


@dataclass(frozen=True)
class Chunking:
    """How one worker's steps and slots are cut into chunks."""

    slots: range
    samples: int  # the most in a chunk
    window: int  # the most steps in a window
    ahead: int  # the most steps that are decoded or being decoded, from the start of the window in use
    group: int  # steps that share their runs
    block: int = 1  # slots that share their images

    def chunks(self, steps: range) -> Iterator[Chunk]:
        """Yield chunks that cover `steps`, window by window. They start small, so the first batch comes soon."""
        step, length, width = steps.start, max(1, self.window // 16), len(self.slots)
        while step < steps.stop:
            end = min(steps.stop, _window_end(step, length, self.group))
            count = max(1, -(-width // max(1, self.samples // (end - step))))
            cuts = {(self.slots.start + width * i // count) // self.block * self.block for i in range(1, count)}
            for left, right in pairwise(
                [self.slots.start, *sorted(cuts.intersection(self.slots[1:])), self.slots.stop]
            ):
                yield Chunk(range(step, end), range(left, right))
            step, length = end, min(self.window, 2 * length)


def chunking(sampler: Sampler, slots: range, options: StreamOptions) -> Chunking:
    """Return the sizes of a worker's chunks and windows that fit its buffer and keep its readers busy."""
    buffer, image, width = options.buffer_mb * 2**20, sampler.spec.pixel_bytes, max(1, len(slots))
    stored = max(1, *(dataset.index.mean_bytes for dataset in sampler.datasets))
    # Room for each reader to have a chunk done and another begun, for the one in use, and for one that Ray adds.
    count = 2 * options.readers + 2
    samples = max(1, min(CHUNK_SAMPLES, min(CHUNK_BYTES, buffer // count) // image, int(2 * CHUNK_BYTES // stored)))
    fits = max(2, (buffer // image - samples) // width)
    group, block = (max(sampler.read_runs), sampler.repeats.block) if isinstance(sampler, TrainSampler) else (1, 1)
    window = max(1, samples // width)
    if any(is_remote(dataset.index) for dataset in sampler.datasets):
        window = max(window, group)  # a run lies along the steps, so only such a window reads it in one request
    window = min(window, fits // 2)
    return Chunking(slots, samples, window, min(fits, max(2 * window, -(-count * samples // width))), group, block)


def requests_per_step(sampler: TrainSampler, slots: range, options: StreamOptions) -> float:
    """Return the range reads for a global batch, if every worker has as many slots. A window ends a run's read."""
    cut = chunking(sampler, slots, options)
    step, ends = 1, set()  # the last steps of one group's windows
    while step <= cut.group:
        step = _window_end(step, min(cut.window, cut.group), cut.group)
        ends.add(step - 1)
    pieces = (len(ends.union(range(run, cut.group, run))) for run in sampler.read_runs)
    return (
        sampler.repeats.images
        * sum(share * count for share, count in zip(sampler.shares, pieces, strict=True))
        / cut.group
    )


def _window_end(step: int, length: int, group: int) -> int:
    """Return where a window of at most `length` steps ends: at a group's end, or an even share of the way there."""
    left = group - (step - 1) % group
    if left <= length:
        return step + left + (length - left) // group * group
    return step + -(-left // -(-left // length))


class Pace:
    """How far the readers may run ahead of the consumer. Shared by a stream's threads."""

    def __init__(self, step: int, ahead: int) -> None:
        self._step, self._ahead = step, ahead
        self._changed = threading.Condition()
        self.stopped = False

    def reach(self, step: int) -> None:
        """Note that the consumer is done with every step before this one."""
        with self._changed:
            self._step = step
            self._changed.notify_all()

    def allows(self, chunk: Chunk) -> bool:
        """Return whether the chunk is near enough to the consumer's step to be read now."""
        return chunk.steps.stop <= self._step + self._ahead

    def wait_for(self, chunk: Chunk, seconds: float | None = None) -> None:
        """Block until the chunk is allowed or the stream stops."""
        with self._changed:
            self._changed.wait_for(lambda: self.stopped or self.allows(chunk), seconds)

    def stop(self) -> None:
        """Release every thread that waits, since the stream is closing."""
        with self._changed:
            self.stopped = True
            self._changed.notify_all()
