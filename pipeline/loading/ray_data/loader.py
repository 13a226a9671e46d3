"""Running a stream's chunks as a series of Ray Datasets, at the consumer's pace.

Ray Data's own budgets share out the cluster's CPUs and object store between Datasets. A stream wants neither: it asks
for no CPU, as training workers may hold them all, and its memory is its own setting. So it brings its own back-pressure
policy. That takes Ray's internal interfaces, which is one reason why pyproject.toml holds Ray to one minor release.
"""

import math
import threading
import time
import uuid
from collections import deque
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any

import ray
import ray.data
from ray.data._internal.execution import streaming_executor
from ray.data._internal.execution.backpressure_policy import (
    ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY,
    BackpressurePolicy,
)
from ray.data._internal.execution.metadata_fetcher import InlineMetadataFetcher

from vitrail.cluster.patching import replaced
from vitrail.pipeline.loading.chunks import Chunk, Pace
from vitrail.pipeline.loading.local import Decoded
from vitrail.pipeline.loading.ray_data.datasource import ChunkSource, from_block
from vitrail.pipeline.sampling.sampler import Sampler, StreamOptions

SEGMENT_CHUNKS = 512  # Ray stores every task of a Dataset before it runs the first

_SEGMENT_KEY = "vitrail.segment"
_segments: dict[str, "_Segment"] = {}  # a DataContext is pickled for the tasks, so it carries only a name
_starting = threading.Lock()


def run_chunks(
    sampler: Sampler, chunks: Iterator[Chunk], options: StreamOptions, pace: Pace, deliver: Callable[[Decoded], None]
) -> None:
    """Decode the chunks in Ray tasks and deliver them in order, until they run out or `pace` stops."""
    segments: deque[_Segment] = deque()

    def extend() -> None:
        if not pace.stopped and (some := list(islice(chunks, SEGMENT_CHUNKS))):
            segments.append(_Segment(sampler, some, options, pace, segments[-1] if segments else None))

    try:
        extend()
        while segments:
            segment = segments[0]
            for i, chunk in enumerate(segment.chunks):
                if i == max(0, len(segment.chunks) - 2 * options.readers):
                    extend()  # in time for its first tasks to follow this one's last
                # Whatever the policy says, Ray starts a task when its output queue is empty. This leaves one there.
                pace.wait_for(chunk)
                if pace.stopped:
                    return
                deliver(from_block(ray.get(next(segment.bundles).block_refs[0]), chunk))
            segments.popleft().close()
    finally:
        for segment in segments:
            segment.close()


class _Segment:
    """One Ray Dataset: a stretch of a stream's chunks."""

    def __init__(
        self, sampler: Sampler, chunks: list[Chunk], options: StreamOptions, pace: Pace, previous: "_Segment | None"
    ) -> None:
        self.chunks, self.submitted, self.running = chunks, 0, 0
        self._readers, self._pace, self._previous = options.readers, pace, previous
        self._name = uuid.uuid4().hex
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        dataset = ray.data.read_datasource(
            ChunkSource(sampler, chunks),
            num_cpus=0,
            override_num_blocks=len(chunks),
            label_selector=dict(options.decode_nodes or here),
        )
        context = dataset.context
        context.execution_options.preserve_order = True
        context.target_max_block_size = None  # a chunk is a block, whatever its size
        context.execution_no_progress_timeout_s = -1  # a trainer may pause for as long as it likes
        context.enable_progress_bars = context.print_on_execution_start = False
        context.memory_usage_poll_interval_s = None
        context.issue_detectors_config.detectors = []
        context.set_config(ENABLED_BACKPRESSURE_POLICIES_CONFIG_KEY, [_FollowPace])
        context.set_config(_SEGMENT_KEY, self._name)
        self._executor = _Executor(context, dataset.get_dataset_id())
        _segments[self._name] = self
        # The public iterators block until the first block, and cannot be stopped from another thread.
        self.bundles = dataset._build_bundle_iterator(self._executor)

    def may_submit(self, submitted: int, done: int) -> bool:
        """Called in the executor's loop, which spins if it has no task to wait for. So then this does the waiting."""
        if self._pace.stopped:
            raise InterruptedError("the stream was closed")  # ends the executor, and so wakes whoever waits on it
        self.submitted, self.running = submitted, submitted - done
        if submitted == len(self.chunks):
            return False
        before, chunk = self._previous, self.chunks[submitted]
        if before and (before.submitted < len(before.chunks) or before.running + self.running >= self._readers):
            time.sleep(0 if self.running else 0.02)
            return False
        if not self.running:
            self._pace.wait_for(chunk, 0.5)
        return self.running < self._readers and self._pace.allows(chunk)

    def close(self) -> None:
        self._executor.shutdown(force=False)
        self.submitted, self.running, self._previous = len(self.chunks), 0, None
        del _segments[self._name]


class _FollowPace(BackpressurePolicy):
    """Start a task only when a reader is free and its chunk has room in the stream's buffer."""

    def can_add_input(self, op: Any) -> bool:
        segment = _segments.get(self._data_context.get_config(_SEGMENT_KEY))
        if segment is None or not op.input_dependencies:
            return True
        return segment.may_submit(op.metrics.num_tasks_submitted, op.metrics.num_task_outputs_generated)


class _Executor(streaming_executor.StreamingExecutor):
    """Ray Data's executor without its statistics and autoscaling actors.

    Each is a process that takes seconds to start, and a stream must never ask a cluster for more nodes.
    """

    def execute(self, *args: Any, **kwargs: Any) -> Any:
        self._metadata_fetcher = InlineMetadataFetcher()  # the threaded one frees a reader a whole loop later
        self._last_debug_log_time = math.inf  # type: ignore[assignment]  # or it logs its state every five seconds
        absent = {"_StatsManager": _NoActor(), "create_cluster_autoscaler": lambda *_, **__: _NoActor()}
        with _starting, replaced(streaming_executor, **absent):
            return super().execute(*args, **kwargs)

    def _update_stats_metrics(self, state: str, force_update: bool = False) -> None:
        pass


class _NoActor:
    """In the place of either: it sets no limit, and does nothing that it is told."""

    def get_total_resources(self) -> ray.data.ExecutionResources:
        return ray.data.ExecutionResources(cpu=2**20, gpu=0, memory=2**60, object_store_memory=2**60)

    def __getattr__(self, name: str) -> Callable[..., None]:
        return lambda *_, **__: None
