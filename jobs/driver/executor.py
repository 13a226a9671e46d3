"""Where a job's workers run. Ray Train is one executor; the tests have another, which stays in their process."""

import functools
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from vitrail.cluster import storage
from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import autoscaler, usage
from vitrail.cluster.ray.connect import connect
from vitrail.cluster.resources import Grant
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.task import Task, WorkerConfig

if TYPE_CHECKING:
    from vitrail.jobs.worker.context import Reporter


class Group(Protocol):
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

    def nodes(self) -> list[Node]: ...

    def group(self, grant: Grant) -> Group: ...

    def usage(self) -> dict[str, float]: ...


class RayExecutor(Executor):
    def __init__(self, job: Job, address: str | None, stack: ExitStack) -> None:
        """Ray is joined or started at first use, by a thread that must outlive the job, and left with `stack`."""
        self._job, self._address, self._stack = job, address, stack
        self.start_ray: Callable[[], None] = functools.cache(self._start)

    def nodes(self) -> list[Node]:
        self.start_ray()
        return autoscaler.nodes()

    def group(self, grant: Grant) -> Group:
        from vitrail.cluster.ray.group import WorkerGroup

        return WorkerGroup(grant, "vitrail.jobs.worker.main:main")

    def usage(self) -> dict[str, float]:
        return usage.node_usage()

    def _start(self) -> None:
        log = storage.join(self._job.output, "logs", f"ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
        local = Path(log)
        if storage.is_remote(log):
            local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "ray.log")
            self._stack.callback(_upload, local, log)
        stages = (variant.settings for stage in self._job.stages.values() for variant in stage.variants)
        most = max(wanted.min if (wanted := stage.workers or self._job.workers) else 1 for stage in stages)
        cpus = int(most * self._job.resources.cpus_per_worker + 0.999)
        self._stack.enter_context(connect(self._address, log_file=local, min_cpus=cpus))


def _upload(local: Path, location: str) -> None:
    with suppress(OSError):  # the job's own result matters more
        storage.write(location, local.read_bytes())
