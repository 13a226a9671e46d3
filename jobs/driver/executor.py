"""Where a job's workers run. Ray Train is one executor; the tests have another, which stays in their process."""

import functools
import logging
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vitrail.cluster import storage
from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import autoscaler, embedded, health, usage
from vitrail.cluster.ray.connect import connect, is_connected
from vitrail.cluster.ray.forkserver import ForkServer
from vitrail.cluster.resources import Grant
from vitrail.errors import WorkersLost
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.task import Task, WorkerConfig

if TYPE_CHECKING:
    from vitrail.cluster.ray.group import WorkerGroup
    from vitrail.jobs.worker.context import Reporter

logger = logging.getLogger(__name__)

WORKER = "vitrail.jobs.worker.main"
_PRELOADED = WORKER, "vitrail.cluster.ray.trainer", "vitrail.pipeline.loading.ray_data.loader"


class RunningWorkers(Protocol):
    """A group of worker processes that performs one task after another."""

    grant: Grant
    nodes: dict[int, str]  # of the workers that have arrived, by rank

    def perform(self, task: Task, config: WorkerConfig, reporter: "Reporter") -> None:
        """Run a task to its end. After any error but `Diverged`, the group is only good for closing."""

    def close(self, wait: bool) -> None:
        """End the workers. With `wait` their resources are free on return; without it, soon afterwards."""


class Executor(Protocol):
    """A source of worker groups, and of facts about the nodes that they run on."""

    survey_seconds: float = 2  # between looks at the nodes
    settle_seconds: float = 10  # that new room must last before a job grows into it, as nodes come in bunches
    start_ray: Callable[[], None] | None = None  # for indexing; with None, that is done in this process

    def nodes(self, patient: bool = True) -> list[Node]:
        """Return the cluster's nodes.

        Raises `WorkersLost` if the cluster does not answer: within `stall_seconds` if `patient`, else in a moment.
        """

    def group(self, grant: Grant) -> RunningWorkers:
        """Start a group of workers with the granted resources."""

    def usage(self) -> dict[str, float]:
        """Return the load on the nodes, as metrics for the journal."""

    def failure(self) -> WorkersLost | None:
        """Return the failure that keeps groups from starting until `mend` has been called, or None."""
        return None

    def mend(self) -> None:
        """Recover from a `failure`, once every group is closed. Only the thread that started the job may call it."""


class RayExecutor(Executor):
    """Runs workers with Ray Train, on the cluster at `address` or else on an embedded Ray."""

    def __init__(self, job: Job, address: str | None, stack: ExitStack) -> None:
        """Ray is joined or started at first use, by a thread that must outlive the job, and left with `stack`."""
        self._job, self._address, self._stack = job, address, stack
        self.start_ray: Callable[[], None] = functools.cache(self._connect)
        self._mending: WorkersLost | None = None
        self._groups: list[WorkerGroup] = []
        self._forks: ForkServer | None = None
        self._starting = threading.Lock()

    @contextmanager
    def preparing_workers(self) -> Iterator[None]:
        """Begin an embedded Ray's imports now, while the job is checked and its data indexed."""
        if self._address is None and not is_connected() and os.environ.get("VITRAIL_FORK") != "0":
            self._forks = embedded.fork_server(_PRELOADED)
        with closing(self._forks) if self._forks else nullcontext():
            if self._forks:
                self._forks.start()
            yield

    def nodes(self, patient: bool = True) -> list[Node]:
        self.start_ray()
        if self._mending:
            raise WorkersLost(*self._mending.args)
        return autoscaler.nodes(self._patience if patient else 0.0)

    def group(self, grant: Grant) -> RunningWorkers:
        from vitrail.cluster.ray.group import WorkerGroup

        with self._starting:
            if self._forks:
                self._forks.start()  # again, if it has been killed
            group = WorkerGroup(grant, f"{WORKER}:main", self._patience)
            self._groups = [*(earlier for earlier in self._groups if not earlier.is_closed), group]
        return group

    def usage(self) -> dict[str, float]:
        return usage.node_usage()

    def failure(self) -> WorkersLost | None:
        return health.failure or self._mending

    def mend(self) -> None:
        if health.failure and all(group.is_closed for group in self._groups):
            self._mending = health.failure
            self._stack.close()
            self._connect()
            self._mending = None

    @property
    def _patience(self) -> float:
        return self._job.stall_seconds + 10  # by then an embedded head that is frozen has been killed

    def _connect(self) -> None:
        if not is_connected():
            logger.info("Starting Ray." if self._address is None else "Joining the Ray cluster.")
        log = storage.join(self._job.output, "logs", f"ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
        local = Path(log)
        if storage.is_remote(log):
            local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "ray.log")
            self._stack.callback(_upload, local, log)
        stages = (variant.settings for stage in self._job.stages.values() for variant in stage.variants)
        worker_ranges = (stage.workers or self._job.workers for stage in stages)
        most_workers = max(workers.min if workers else 1 for workers in worker_ranges)
        cpus = int(most_workers * self._job.resources.cpus_per_worker + 0.999)
        self._stack.enter_context(
            connect(
                self._address, log_file=local, min_cpus=cpus, stall_seconds=self._job.stall_seconds, forks=self._forks
            )
        )


def _upload(local: Path, location: str) -> None:
    with suppress(OSError), storage.patience(10):  # the job's own result matters more
        storage.write(location, local.read_bytes())
