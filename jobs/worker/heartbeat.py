"""A thread that tells the driver what this worker is doing, even while the training thread is stuck."""

import os
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

import psutil
import torch

from vitrail.cluster.ray.health import is_reader
from vitrail.jobs.task import Beat, Doing, beat_seconds

SAMPLE_SECONDS = 0.1
BUSY_SHARE = 0.05  # of a core; retrying a request or polling takes less
STARTING_SECONDS = 120  # for so long a process of Ray's may be a reader that is importing

# The innermost of these modules on the training thread's stack says what it waits for.
_WAITS: dict[str, Doing] = {
    "vitrail.cluster.storage": "storage",
    "vitrail.model.training.checkpoint": "storage",
    "vitrail.jobs.output.journal": "storage",
    "vitrail.pipeline.loading": "data",
    "vitrail.pipeline.transforms": "own",
    "vitrail.jobs.worker.exchange": "peers",
    "vitrail.jobs.worker.rendezvous": "peers",
    "torch.distributed.distributed_c10d": "peers",
    "torch.distributed.fsdp": "peers",
    "torch.autograd": "peers",  # the backward pass ends by waiting for the others' gradients
}
# The names of the threads that the training thread may wait for.
_HELPERS = ("fsspecIO", "vitrail-fetch", "vitrail-stream", "checkpoint")


def doing(frame: FrameType | None) -> Doing:
    """Return what the thread at this frame is waiting for, or "own" if it is doing its own work."""
    if frame is None:
        return "own"
    for caller, _ in traceback.walk_stack(frame):
        module = caller.f_globals.get("__name__", "")
        for prefix, waits_for in _WAITS.items():
            if module.startswith(prefix):
                return waits_for
    return "own"


class Heartbeat:
    """Samples the stack of the thread that made it, and posts a `Beat` every few seconds while `is_on` is set."""

    def __init__(self, rank: int, workers: int, host: str, post: Callable[[Beat], None], gpu: bool = False) -> None:
        self.is_on = threading.Event()
        self._rank, self._host, self._post, self._seconds = rank, host, post, beat_seconds(workers)
        self._trainer, self._batches = threading.current_thread(), 0
        self._probe = _GpuProbe() if gpu else None
        self._used: dict[object, float] = {}  # CPU seconds, by thread or process
        threading.Thread(target=self._beat, name="vitrail-heartbeat", daemon=True).start()

    def count_batch(self) -> None:
        """Record that the training thread has got another batch, which shows the driver that it is moving."""
        self._batches += 1
        if self._probe:
            self._probe.run()

    def _beat(self) -> None:
        while self.is_on.wait():
            batches, started = self._batches, time.monotonic()
            activities: list[Doing] = []
            places = set()  # the instructions at which the training thread was seen
            while not activities or time.monotonic() - started < self._seconds:
                time.sleep(SAMPLE_SECONDS)
                frame = sys._current_frames().get(self._trainer.ident or 0)
                activities.append(doing(frame))
                places.add((frame.f_code, frame.f_lasti) if frame else None)
                del frame  # it would keep the step's tensors alive
            busy, stopped = False, list[int]()
            if self._batches == batches:
                # A thread that waits for its GPU spins, so there it counts as busy only if it moves on.
                used, stopped = self._usage(activities[-1], is_moving=not self._probe or len(places) > 1)
                gain = max((seconds - self._used.get(key, seconds) for key, seconds in used.items()), default=0)
                busy = not stopped and gain > BUSY_SHARE * (time.monotonic() - started)
                self._used = used
            else:
                self._used = {}
            own_share = 1 - activities.count("peers") / len(activities)
            probe_seconds = self._probe.seconds if self._probe else None
            if self.is_on.is_set():
                self._post(
                    Beat(
                        self._rank,
                        self._batches,
                        self._host,
                        os.getpid(),
                        activities[-1],
                        busy,
                        stopped,
                        own_share,
                        probe_seconds,
                    )
                )

    def _usage(self, waits_for: Doing, is_moving: bool) -> tuple[dict[object, float], list[int]]:
        """Return the CPU seconds of all that may work for the training thread, and the pids of stopped readers."""
        this_process, stopped = psutil.Process(), []
        threads = {thread.native_id for thread in threading.enumerate() if thread.name.startswith(_HELPERS)}
        if is_moving:
            threads.add(self._trainer.native_id)
        used: dict[object, float] = {
            thread.id: thread.user_time + thread.system_time
            for thread in this_process.threads()
            if thread.id in threads or not psutil.LINUX
        }
        others = this_process.children(recursive=True)  # compilers
        parent = this_process.parent() if waits_for == "data" else None
        siblings = parent.children() if parent else []
        for sibling in siblings:
            with suppress(psutil.Error):
                title = "".join(sibling.cmdline()[:1])
                is_new = time.time() - sibling.create_time() < STARTING_SECONDS
                if is_reader(title) or (is_new and "ray::" not in title):
                    others.append(sibling)
                    if sibling.status() == psutil.STATUS_STOPPED:
                        stopped.append(sibling.pid)
        for process in others:
            with suppress(psutil.Error):
                used[process] = sum(process.cpu_times()[:4])
        return used, stopped


class _GpuProbe:
    """Times one matrix product now and then. A step's own time is no guide: every GPU waits for the slowest."""

    EVERY_SECONDS, SIDE = 5, 4096

    def __init__(self) -> None:
        self.seconds: float | None = None
        self._events: list[torch.cuda.Event] = []
        self._ran_at = time.monotonic()

    def run(self) -> None:
        if time.monotonic() - self._ran_at < self.EVERY_SECONDS or (self._events and not self._events[1].query()):
            return
        if self._events:
            self.seconds = self._events[0].elapsed_time(self._events[1]) / 1000
        self._ran_at, self._events = time.monotonic(), [torch.cuda.Event(enable_timing=True) for _ in range(2)]
        matrix = torch.ones(self.SIDE, self.SIDE, dtype=torch.float16, device="cuda")
        for event in self._events:  # the first product keeps the GPU busy while the second is queued
            torch.mm(matrix, matrix)
            event.record()
