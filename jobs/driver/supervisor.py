"""Workers that outlast faults: a group is replaced when it is lost, when its node is drained or when it can grow."""

import logging
import os
import time
from collections.abc import Callable, Iterator

from vitrail.cluster import resources
from vitrail.cluster.errors import RunError, counted
from vitrail.cluster.resources import Request
from vitrail.jobs.driver.group import NotPlaced, WorkerGroup
from vitrail.jobs.driver.stopping import Stop
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.task import Diverged, Paused, Progress, Task, WorkerConfig, WorkersLost

SURVEY_SECONDS = 2  # between looks at the cluster's nodes
SETTLE_SECONDS = 10  # that new room must last before a job grows into it, since nodes tend to come in bunches

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, job: Job, stop: Stop, restarts: Iterator[int]) -> None:
        """`restarts` counts from 1, and all of a command's supervisors share it."""
        self._job, self._stop, self._restarts = job, stop, restarts
        self._group: WorkerGroup | None = None
        self._recovering = False

    def perform(
        self,
        title: str,
        request: Request,
        remaining: Callable[[], Task | None],
        on_progress: Callable[[Progress], None],
        groups: int = 1,
    ) -> None:
        """See a trial through. `remaining` gives what is left of it, which changes as it goes."""
        unplaced_since = None
        while task := remaining():
            self._stop.check()
            try:
                self._follow(self._staffed(request, groups), task, title, request, on_progress)
                return
            except Paused:
                self.close(wait=not self._stop.is_set())
                self._recovering = True
            except NotPlaced:
                self.close()
                unplaced_since = unplaced_since or time.monotonic()
                if time.monotonic() - unplaced_since > 60 * request.wait_minutes:
                    raise RunError(
                        f"{title}: other work has held the cluster's resources for {request.wait_minutes:g} min. "
                        f"Lower {request.key}, or raise resources.wait_minutes."
                    ) from None
                logger.info("%s: waiting for resources that are in use.", title)
            except WorkersLost as lost:
                self.close()
                self._stop.check()
                restart, self._recovering, unplaced_since = next(self._restarts), True, None
                if restart > (limit := self._job.max_restarts):
                    raise RunError(
                        f"{title}: {lost}, and max_restarts ({limit}) is used up. Run the same command to resume."
                    ) from None
                logger.warning("%s: %s. Restart %d of %d.", title, lost, restart, limit)
            except Diverged:
                raise
            except BaseException:
                self.close(wait=False)
                raise

    def close(self, wait: bool = True) -> None:
        group, self._group = self._group, None
        if group:
            group.close(wait)

    def _staffed(self, request: Request, groups: int) -> WorkerGroup:
        grant = resources.grant(request, recovering=self._recovering, cancelled=self._stop.check)
        if self._group and (self._group.grant.workers, self._group.grant.resources) != (grant.workers, grant.resources):
            self.close()
        if not self._group:
            wanted = self._job.resources
            logger.info("Starting %s.", counted(grant.workers, "GPU worker" if grant.gpu else "CPU worker"))
            threads = int(os.environ.get("VITRAIL_THREADS", 0)) or None
            config = WorkerConfig(grant.gpu, groups, threads, wanted.readers, wanted.buffer_mb, wanted.decode_nodes)
            self._group = WorkerGroup(grant, config)
        return self._group

    def _follow(
        self, group: WorkerGroup, task: Task, title: str, request: Request, on_progress: Callable[[Progress], None]
    ) -> None:
        surveyed = no_room_at = time.monotonic()
        pausing = False
        for news in group.perform(task):
            for kind, content in news:
                if kind == "progress":
                    on_progress(Progress(**content))
                elif kind == "said":
                    logger.log(content[0], "%s: %s", title, content[1])
            if self._stop.is_set() and (self._stop.is_urgent() or not group.is_up):
                self._stop.check()  # there is nothing to save, or no time to
            if pausing:
                continue
            pausing, now = self._stop.is_set(), time.monotonic()
            if not pausing and group.is_up and now - surveyed > SURVEY_SECONDS:
                surveyed = now
                if (room := resources.capacity(request)) <= group.grant.workers:
                    no_room_at = now
                if pausing := bool(resources.draining_nodes() & set(group.nodes.values())):
                    logger.warning("%s: a node has been given notice. Saving, to carry on without it.", title)
                elif pausing := now - no_room_at > SETTLE_SECONDS:
                    logger.info("%s: there is room for %d workers. Saving, to grow.", title, room)
            if pausing:
                group.pause()
