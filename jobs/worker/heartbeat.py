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
_HELPERS = (
    "fsspecIO",
    "vitrail-fetch",
    "vitrail-stream",
    "checkpoint",
)  # threads that the training thread may wait for


def doing(frame: FrameType | None) -> Doing:
    for each, _ in traceback.walk_stack(frame) if frame else ():
        module = each.f_globals.get("__name__", "")
        for prefix, waits_for in _WAITS.items():
            if module.startswith(prefix):
                return waits_for
    return "own"


class Heartbeat:
    """Made by the training thread. It beats while `is_on` is set."""

    def __init__(self, rank: int, workers: int, host: str, post: Callable[[Beat], None], gpu: bool = False) -> None:
        self.is_on = threading.Event()
        self._rank, self._host, self._post, self._seconds = rank, host, post, beat_seconds(workers)
        self._trainer, self._batches = threading.current_thread(), 0
        self._probe = _GpuProbe() if gpu else None
        self._used: dict[object, float] = {}  # CPU seconds, by thread or process
        threading.Thread(target=self._beat, name="vitrail-heartbeat", daemon=True).start()

    def count_batch(self) -> None:
        self._batches += 1
        if self._probe:
            self._probe.run()

    def _beat(self) -> None:
        while self.is_on.wait():
            batches, started, seen, places = self._batches, time.monotonic(), list[Doing](), set()
            while not seen or time.monotonic() - started < self._seconds:
                time.sleep(SAMPLE_SECONDS)
                frame = sys._current_frames().get(self._trainer.ident or 0)
                seen.append(doing(frame))
                places.add(frame and (frame.f_code, frame.f_lasti))
                del frame  # it would keep the step's tensors alive
            busy, stopped = False, list[int]()
            if self._batches == batches:
                # A thread that waits for its GPU spins, so there it counts as busy only if it moves on.
                used, stopped = self._usage(seen[-1], is_moving=not self._probe or len(places) > 1)
                gain = max((seconds - self._used.get(key, seconds) for key, seconds in used.items()), default=0)
                busy = not stopped and gain > BUSY_SHARE * (time.monotonic() - started)
                self._used = used
            else:
                self._used = {}
            own = 1 - seen.count("peers") / len(seen)
            probe = self._probe.seconds if self._probe else None
            if self.is_on.is_set():
                self._post(
                    Beat(self._rank, self._batches, self._host, os.getpid(), seen[-1], busy, stopped, own, probe)
                )

    def _usage(self, waits_for: Doing, is_moving: bool) -> tuple[dict[object, float], list[int]]:
        """The CPU time of all that may be working for the training thread, and the readers here that are stopped."""
        me, stopped = psutil.Process(), []
        threads = {each.native_id for each in threading.enumerate() if each.name.startswith(_HELPERS)}
        threads |= {self._trainer.native_id} if is_moving else set()
        used: dict[object, float] = {
            each.id: each.user_time + each.system_time
            for each in me.threads()
            if each.id in threads or not psutil.LINUX
        }
        others = me.children(recursive=True)  # compilers
        for sibling in parent.children() if waits_for == "data" and (parent := me.parent()) else ():
            with suppress(psutil.Error):
                title = "".join(sibling.cmdline()[:1])
                is_new = time.time() - sibling.create_time() < STARTING_SECONDS
                if is_reader(title) or (is_new and "ray::" not in title):
                    others.append(sibling)
                    stopped += [sibling.pid] * (sibling.status() == psutil.STATUS_STOPPED)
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
