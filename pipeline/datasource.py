"""Tiles as Ray Data read tasks.

Ray Data's own budgets share out the cluster's CPUs and object store between Datasets. A stream wants neither: it asks
for no CPU, as training workers may hold them all, and its memory is its own setting. So it brings its own back-pressure
policy, through interfaces that Ray may change between minor releases.
"""

import functools
import pickle
import threading
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import ray
from ray.data import Datasource, ReadTask, TaskPoolStrategy
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.data.block import BlockMetadata

from vitrail.cluster.errors import RunError, UserError
from vitrail.pipeline.feed import Feed, StreamOptions
from vitrail.pipeline.read import Decoded, read_tile
from vitrail.pipeline.tiles import Pace, Tile

SEGMENT_TILES = 512  # Ray stores every task of a Dataset before it runs the first
HANDOVER_TILES = 16  # the next segment is set up this far from the end of the one before
WARM_SECONDS = 600

_SEGMENT_KEY = "vitrail.segment"
_ARRAYS = {"images": np.uint8, "labels": np.int32, "weights": np.float32, "ids": np.int64}


def run_tiles(
    feed: Feed, tiles: Iterator[Tile], options: StreamOptions, pace: Pace, deliver: Callable[[Decoded], None]
) -> None:
    """Decode the tiles in Ray tasks and deliver them in order, until they run out or `pace` stops."""
    stored = ray.put(pickle.dumps(feed))
    segments: deque[_Segment] = deque()

    def extend() -> None:
        if not pace.stopped and (some := list(islice(tiles, SEGMENT_TILES))):
            segments.append(_Segment(some, pace, options.readers, segments[-1] if segments else None))
            segments[-1].start(stored, options)

    try:
        extend()
        while segments:
            segment = segments[0]
            for i, tile in enumerate(segment.tiles):
                if i == max(0, len(segment.tiles) - HANDOVER_TILES):
                    extend()
                if not pace.wait_for(tile):
                    return
                deliver(_from_block(ray.get(next(segment.bundles).block_refs[0]), tile, feed.resolution))
            segments.popleft().close()
    finally:
        for segment in segments:
            segment.close()


@dataclass
class _Segment:
    """One Ray Dataset: a stretch of a stream's tiles."""

    tiles: list[Tile]
    pace: Pace
    readers: int
    previous: "_Segment | None"
    submitted: int = 0
    running: int = 0
    name: str = field(default_factory=lambda: uuid.uuid4().hex)
    executor: Any = None
    bundles: Iterator[Any] = field(init=False)

    def start(self, feed: "ray.ObjectRef[bytes]", options: StreamOptions) -> None:
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        dataset = ray.data.read_datasource(
            TileSource(feed, self.tiles),
            num_cpus=0,
            compute=TaskPoolStrategy(self.readers),
            override_num_blocks=len(self.tiles),
            label_selector=dict(options.decode_nodes or here),
        )
        context = dataset.context
        context.execution_options.preserve_order = True
        context.target_max_block_size = None  # a tile is a block, whatever its size
        context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
        context.enable_progress_bars = context.print_on_execution_start = False
        context.memory_usage_poll_interval_s = None
        context.issue_detectors_config.detectors = []
        context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_FollowPace])
        context.set_config(_SEGMENT_KEY, self.name)
        _segments[self.name] = self
        # The public iterators block until the first block, and cannot be stopped from another thread.
        self.executor = dataset._create_executor()
        self.bundles = dataset._build_bundle_iterator(self.executor)

    def may_submit(self) -> bool:
        before = self.previous
        if before and (before.submitted < len(before.tiles) or before.running + self.running >= self.readers):
            return False
        return self.submitted < len(self.tiles) and self.pace.allows(self.tiles[self.submitted])

    def close(self) -> None:
        if self.executor:
            self.executor.shutdown(force=False)
        self.submitted, self.running, self.previous = len(self.tiles), 0, None
        _segments.pop(self.name, None)


_segments: dict[str, _Segment] = {}  # a DataContext is pickled for each task, so it carries only a name


class _FollowPace(BackpressurePolicy):
    """Start a task only when its tile has room in the stream's buffer."""

    def can_add_input(self, op: Any) -> bool:
        segment = _segments.get(self._data_context.get_config(_SEGMENT_KEY))
        if segment is None or not op.input_dependencies:
            return True
        if segment.pace.stopped:
            raise _Stopped  # ends the executor, and so wakes whoever waits on it
        segment.submitted, segment.running = op.metrics.num_tasks_submitted, op.num_active_tasks()
        return segment.may_submit()


class _Stopped(Exception):
    """The consumer closed the stream."""


class TileSource(Datasource):
    """One read task and one block for each tile. Reads are deterministic, so Ray may run them again."""

    def __init__(self, feed: "ray.ObjectRef[bytes]", tiles: list[Tile]) -> None:
        super().__init__()
        self._feed, self._tiles = feed, tiles

    def estimate_inmemory_data_size(self) -> None:
        return None

    def get_read_tasks(self, parallelism: int, *_: Any, **__: Any) -> list[ReadTask]:
        metadata = BlockMetadata(num_rows=1, size_bytes=None, input_files=None, exec_stats=None)
        return [ReadTask(functools.partial(_read_block, self._feed, tile), metadata) for tile in self._tiles]


def _read_block(feed: "ray.ObjectRef[bytes]", tile: Tile) -> Iterator[pa.Table]:
    """A table of one row, whose cells are the bytes of the tile's arrays."""
    _stay_warm()
    try:
        part = read_tile(_open_feed(ray.get(feed)), tile)
    except (UserError, RunError) as error:  # as data, so that it comes in its turn and Ray does not wrap it
        yield pa.table({"error": [str(error)], "users": [isinstance(error, UserError)]})
        return
    columns = {name: _cell(getattr(part, name)) for name in _ARRAYS}
    bad = {"bad_steps": [[step for step, _ in part.bad]], "bad": [[message for _, message in part.bad]]}
    yield pa.table(columns | bad)


def _cell(array: Any) -> pa.Array:
    ends = np.array([0, array.nbytes], dtype=np.int64)
    return pa.Array.from_buffers(pa.large_binary(), 1, [None, pa.py_buffer(ends), pa.py_buffer(array.reshape(-1))])


def _from_block(block: pa.Table, tile: Tile, resolution: int) -> Decoded:
    """The arrays are read-only views of the object store."""
    if "error" in block.column_names:
        raise (UserError if block["users"][0].as_py() else RunError)(block["error"][0].as_py())
    shape = len(tile.steps), len(tile.slots)
    images, labels, weights, ids = (np.frombuffer(block[name][0].as_buffer(), kind) for name, kind in _ARRAYS.items())
    return Decoded(
        tile,
        images.reshape(*shape, resolution, resolution, 3),
        labels.reshape(*shape, -1),
        weights.reshape(shape),
        ids.reshape(shape),
        list(zip(block["bad_steps"][0].as_py(), block["bad"][0].as_py(), strict=True)),
    )


@functools.lru_cache(maxsize=16)
def _open_feed(pickled: bytes) -> Feed:
    """A decoding process serves a feed many times, and opens its indexes once."""
    feed: Feed = pickle.loads(pickled)
    return feed


_warm: list[threading.Timer] = []


def _stay_warm() -> None:
    """Ray ends an idle process after a second when no CPU is free, and a new one takes seconds to import Ray Data.

    It spares a process that owns an object. So own one, in a timer that lets it go once the streams are long gone.
    """
    timer = threading.Timer(WARM_SECONDS, _warm.clear, ())
    timer.owned = ray.put(None)  # type: ignore[attr-defined]
    timer.daemon = True
    timer.start()
    while _warm:
        _warm.pop().cancel()
    _warm.append(timer)
