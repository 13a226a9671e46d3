"""A job's use of the cluster: Ray, started only when there is work, and a supervisor for each running trial."""

import itertools
import tempfile
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Self

from vitrail.cluster import resources, storage
from vitrail.cluster.ray import autoscaler
from vitrail.cluster.ray.connect import connect
from vitrail.cluster.resources import Request
from vitrail.jobs.driver.stopping import Stop, Stopped
from vitrail.jobs.settings.jobfile import Job

if TYPE_CHECKING:
    from vitrail.jobs.driver.supervisor import Supervisor

Work = Callable[["Supervisor", int], None]  # given a supervisor, and how many are at work


class Scheduler:
    def __init__(self, job: Job, address: str | None, stop: Stop) -> None:
        self._job, self._address, self._stop = job, address, stop
        self._stack = ExitStack()
        self._started = False
        self._restarts = itertools.count(1)
        self._idle: Supervisor | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._stack:
            if self._idle:
                self._idle.close(wait=False)

    def start(self) -> None:
        """Join Ray, or start it, unless that is done. The thread that first calls this must outlive the job."""
        if self._started:
            return
        log = storage.join(self._job.output, "logs", f"ray-{time.strftime('%Y%m%d-%H%M%S')}.log")
        local = Path(log)
        if storage.is_remote(log):
            local = Path(self._stack.enter_context(tempfile.TemporaryDirectory()), "ray.log")
            self._stack.callback(_upload, local, log)
        stages = (variant.settings for stage in self._job.stages.values() for variant in stage.variants)
        most = max(wanted.min if (wanted := stage.workers or self._job.workers) else 1 for stage in stages)
        cpus = int(most * self._job.resources.cpus_per_worker + 0.999)
        self._stack.enter_context(connect(self._address, log_file=local, min_cpus=cpus))
        self._started = True

    def check(self, requests: Sequence[Request]) -> None:
        """Refuse what the cluster cannot meet. One with an autoscaler is asked only when the time comes."""
        if not autoscaler.is_running():
            for request in {repr(request): request for request in requests}.values():
                resources.grant(request)

    def run(self, work: Sequence[tuple[Request, Work]], tick: Callable[[], None]) -> None:
        """Do all the work, side by side as far as there is room. `tick` is called each second meanwhile."""
        from vitrail.jobs.driver.supervisor import Supervisor

        requests = [request for request, _ in work]
        alike = all(request == requests[0] for request in requests)
        lanes = min(len(work), resources.grant(requests[0], cancelled=self._stop.check).room) if alike else 1
        supervisors = [self._idle] if self._idle else []
        supervisors += [Supervisor(self._job, self._stop, self._restarts) for _ in range(lanes - len(supervisors))]
        waiting, lock = deque(each for _, each in work), threading.Lock()

        def lane(supervisor: Supervisor) -> None:
            try:
                while True:
                    with lock:
                        if not waiting:
                            return
                        each = waiting.popleft()
                    each(supervisor, lanes)
            finally:
                with lock:  # the last supervisor at work is kept for the next stage; the others make room
                    supervisors.remove(supervisor)
                    self._idle = None if supervisors else supervisor
                    kept = self._idle is supervisor
                if not kept:
                    supervisor.close()

        with ThreadPoolExecutor(lanes, thread_name_prefix="supervisor") as threads:
            futures = [threads.submit(lane, supervisor) for supervisor in list(supervisors)]
            try:
                while not all(future.done() for future in futures):
                    busy = [future for future in futures if not future.done()]
                    wait(busy, timeout=1, return_when=FIRST_EXCEPTION)
                    if any(future.done() and future.exception() for future in futures):
                        self._stop.request()
                    tick()
            except BaseException:
                self._stop.request()
                raise
        if errors := [error for future in futures if (error := future.exception())]:
            raise min(errors, key=lambda error: isinstance(error, Stopped))


def _upload(local: Path, location: str) -> None:
    with suppress(OSError):  # the job's own result matters more
        storage.write(location, local.read_bytes())
