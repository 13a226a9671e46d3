"""Where a job's workers run. Ray Train is one executor; the tests have another, which stays in their process."""

import functools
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

WORKER = "vitrail.jobs.worker.main"
_PRELOADED = WORKER, "vitrail.cluster.ray.trainer", "vitrail.pipeline.loading.ray_data.loader"


class RunningWorkers(Protocol):
    grant: Grant
    nodes: dict[int, str]  # of the workers that have arrived, by rank

    def perform(self, task: Task, config: WorkerConfig, reporter: "Reporter") -> None:
        """Returns when the task is done. After any error but `Diverged`, the group is only good for closing."""

    def close(self, wait: bool) -> None:
        """With `wait`, the group's resources are free on return; without, soon afterwards."""


class Executor(Protocol):
    survey_seconds: float = 2  # between looks at the nodes
    settle_seconds: float = 10  # that new room must last before a job grows into it, as nodes come in bunches
    start_ray: Callable[[], None] | None = None  # for indexing; with None, that is done in this process

    def nodes(self, patient: bool = True) -> list[Node]:
        """Raises `WorkersLost` if the cluster does not answer: in `stall_seconds`, or else in a moment."""

    def group(self, grant: Grant) -> RunningWorkers: ...

    def usage(self) -> dict[str, float]: ...

    def failure(self) -> WorkersLost | None:
        """Why no group can be started until `mend` has been called."""
        return None

    def mend(self) -> None:
        """For the thread that started the job. It can do nothing until every group is closed."""


class RayExecutor(Executor):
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
        return autoscaler.nodes(self._patience * patient)

    def group(self, grant: Grant) -> RunningWorkers:
        from vitrail.cluster.ray.group import WorkerGroup

        with self._starting:
            if self._forks:
                self._forks.start()  # again, if it has been killed
            group = WorkerGroup(grant, f"{WORKER}:main", self._patience)
            self._groups = [*(each for each in self._groups if not each.is_closed), group]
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
        log = storage.join(self._job.output, "logs", f"ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
        local = Path(log)
        if storage.is_remote(log):
            local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "ray.log")
            self._stack.callback(_upload, local, log)
        stages = (variant.settings for stage in self._job.stages.values() for variant in stage.variants)
        most = max(wanted.min if (wanted := stage.workers or self._job.workers) else 1 for stage in stages)
        cpus = int(most * self._job.resources.cpus_per_worker + 0.999)
        self._stack.enter_context(
            connect(
                self._address, log_file=local, min_cpus=cpus, stall_seconds=self._job.stall_seconds, forks=self._forks
            )
        )


def _upload(local: Path, location: str) -> None:
    with suppress(OSError), storage.patience(10):  # the job's own result matters more
        storage.write(location, local.read_bytes())
