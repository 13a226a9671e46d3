"""A job's use of its executor: a supervisor for each running trial, as many side by side as there is room for."""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from typing import TypeVar

from vitrail.cluster import resources
from vitrail.cluster.resources import Request
from vitrail.errors import RunError, WorkersLost
from vitrail.jobs.driver.executor import Executor
from vitrail.jobs.driver.restarts import Restarts
from vitrail.jobs.driver.stopping import Stop, Stopped
from vitrail.jobs.driver.supervisor import Supervisor
from vitrail.jobs.settings.jobfile import Job

Work = Callable[[Supervisor, int], None]  # given a supervisor, and how many are at work
T = TypeVar("T")

logger = logging.getLogger(__name__)


class Scheduler:
    """Runs trials on supervisors, one thread each, and keeps one group of workers up between stages."""

    def __init__(self, job: Job, executor: Executor, stop: Stop) -> None:
        self._executor, self._stop = executor, stop
        self._new_supervisor = functools.partial(Supervisor, job, executor, stop, Restarts(job.max_restarts))
        self._standing_supervisor = self._new_supervisor()  # whose workers stay up between stages

    def close(self) -> None:
        """End the workers that were kept, without waiting for them."""
        self._standing_supervisor.close(wait=False)

    def check(self, requests: Sequence[Request]) -> None:
        """Refuse what the cluster cannot meet. One with an autoscaler is asked only when the time comes."""
        nodes = self._retry_after_mending(self._executor.nodes)
        if not any(node.launched for node in nodes):
            for request in requests:
                resources.grant(request, lambda: nodes)

    def run(self, work: Sequence[tuple[Request, Work]], tick: Callable[[Callable[[], dict[str, float]]], None]) -> None:
        """Do all the work, side by side as far as there is room. Each second, `tick` may ask for the nodes' use."""
        requests = [request for request, _ in work]
        alike = all(request == requests[0] for request in requests)
        lanes = (
            min(len(work), self._retry_after_mending(lambda: self._standing_supervisor.grant(requests[0])).room)
            if alike
            else 1
        )
        supervisors = [self._standing_supervisor, *(self._new_supervisor() for _ in range(lanes - 1))]
        waiting, lock = iter(work), threading.Lock()

        def lane(supervisor: Supervisor) -> None:
            try:
                for _, perform in waiting:
                    perform(supervisor, lanes)
            except BaseException:
                self._stop.request()
                raise
            finally:
                with lock:  # the last supervisor at work is kept for the next stage; the others make room
                    supervisors.remove(supervisor)
                    self._standing_supervisor, last = supervisor, not supervisors
                if not last:
                    supervisor.close()

        with ThreadPoolExecutor(lanes, thread_name_prefix="supervisor") as threads:
            futures = [threads.submit(lane, supervisor) for supervisor in list(supervisors)]
            try:
                while wait(futures, timeout=1).not_done:
                    self._executor.mend()
                    tick(self._executor.usage)
            except BaseException:
                self._stop.request()
                raise
        errors = [error for error in (future.exception() for future in futures) if error]
        if errors:  # the cause comes before the `Stopped` that it led to in the other threads
            raise min(errors, key=lambda error: isinstance(error, Stopped))

    def _retry_after_mending(self, ask: Callable[[], T]) -> T:
        """Return `ask()`, mending Ray and asking once more if it fails. Between stages no supervisor would notice."""
        try:
            return ask()
        except WorkersLost as lost:
            logger.warning("%s. Trying once more.", lost)
            self._standing_supervisor.close()
            self._executor.mend()
        try:
            return ask()
        except WorkersLost as lost:
            raise RunError(f"{lost}. Run the same command to resume.") from None
