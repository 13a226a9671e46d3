"""The processes of an embedded Ray, which nothing else looks after: one that is stopped is named, and then killed."""

import logging
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from subprocess import Popen

import psutil

from vitrail.cluster.ray.forkserver import ForkServer
from vitrail.errors import WorkersLost

logger = logging.getLogger(__name__)

NAMING_SECONDS = 45

failure: WorkersLost | None = None  # why this process's Ray is of no more use
_monitor: "_Monitor | None" = None


def naming_seconds(stall_seconds: float) -> float:
    """Return how many seconds a stall lasts before the log names its culprit."""
    return min(NAMING_SECONDS, stall_seconds / 2)


def check() -> None:
    """Raise `WorkersLost` if this process's embedded Ray has failed."""
    if failure:
        raise WorkersLost(*failure.args)


def note_no_node() -> None:
    """Fail an embedded Ray whose head has given up on its only node. Its raylet may be frozen or winding down."""
    if _monitor:
        _monitor.fail("Ray's raylet is gone")
    check()


@contextmanager
def monitored(
    daemons: Mapping[str, Popen[bytes]], stall_seconds: float, forks: ForkServer | None = None
) -> Iterator[None]:
    """Watch the daemons within the block, and set `failure` if one dies.

    At the end, kill all that the daemons have started, even if they are gone.
    """
    global failure, _monitor
    monitor = _monitor = _Monitor(daemons, stall_seconds, forks)
    monitor.start()
    try:
        yield
    finally:
        monitor.ended.set()
        monitor.join()
        failure = _monitor = None


class _Monitor(threading.Thread):
    def __init__(self, daemons: Mapping[str, Popen[bytes]], stall_seconds: float, forks: ForkServer | None) -> None:
        super().__init__(name="ray-health", daemon=True)
        self.ended = threading.Event()
        self._daemons, self._limit, self._period = daemons, stall_seconds, min(2, stall_seconds / 10)
        self._roots = [psutil.Process(daemon.pid) for daemon in daemons.values()]
        self._known, self._forks = set(self._roots), forks
        self._stopped: dict[psutil.Process, float] = {}  # for how many seconds

    def run(self) -> None:
        while not self.ended.is_set():
            self._kill_stopped()
            if dead := [name for name, daemon in self._daemons.items() if daemon.poll() is not None]:
                self.fail(f"Ray's {dead[0]} died")
            self.ended.wait(self._period)
        self._kill_all()  # at once, or calls to the rest would wait for what is gone

    def fail(self, cause: str) -> None:
        global failure
        failure = failure or WorkersLost(cause)
        self.ended.set()

    def _kill_all(self) -> None:
        for root in self._roots:
            with suppress(psutil.NoSuchProcess):
                root.suspend()  # so that it starts no worker after the listing
        for process in self._processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()

    def _server(self) -> list[psutil.Process]:
        """Return the fork server's process, if any. It outlives its forks, since it serves the next Ray too."""
        return [self._forks.process] if self._forks and self._forks.process else []

    def _processes(self) -> set[psutil.Process]:
        for root in self._roots + self._server():
            with suppress(psutil.NoSuchProcess):
                self._known.update(root.children(recursive=True))
        self._known = {process for process in self._known if process.is_running()}
        return self._known

    def _kill_stopped(self) -> None:
        """Warn of processes that are stopped, and kill those that have been for too long.

        Time is counted in polls, so that Ctrl-Z, which stops this thread too, counts for nothing.
        """
        before, self._stopped = self._stopped, {}
        for process in self._processes().union(self._server()):
            with suppress(psutil.Error):
                if process.status() == psutil.STATUS_STOPPED:
                    seconds = self._stopped[process] = before.get(process, 0) + self._period
                    if seconds >= self._limit:
                        logger.warning("%s is still stopped. Killing it, to replace it.", describe(process))
                        process.kill()
                        time.sleep(0.05)  # so that a daemon's death is seen in this look
                    elif seconds - self._period < naming_seconds(self._limit) <= seconds:
                        logger.warning("%s has been stopped for %.0f s.", describe(process), seconds)


def is_reader(title: str) -> bool:
    """Return whether a Ray process's title is that of a reader, at work or idle."""
    return title.startswith(("ray::Read", "ray::IDLE"))


def describe(process: psutil.Process) -> str:
    """Return words for a process in the log. Its role comes from its title, where Ray writes what it is doing."""
    title = next(iter(process.cmdline()), "").rpartition("/")[2]
    if "RayTrainWorker" in title:
        role = "A worker"
    elif is_reader(title):
        role = "A reader"
    else:
        role = "A process of Ray's"
    return f"{role} ({title.strip()}, process {process.pid})"
