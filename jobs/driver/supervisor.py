"""Workers that outlast faults: a group is replaced when it is lost, when its node is drained or when it can grow."""

import logging
import os
import time
from collections.abc import Callable, Iterator
from types import SimpleNamespace

from vitrail.cluster import resources
from vitrail.cluster.errors import NotPlaced, RunError, WorkersLost, counted
from vitrail.cluster.nodes import Node
from vitrail.cluster.resources import Grant, Request
from vitrail.jobs.driver.executor import Executor, Group
from vitrail.jobs.driver.stopping import Stop
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.task import Diverged, Paused, Progress, Task, WorkerConfig

logger = logging.getLogger(__name__)


class Supervisor:
    def __init__(self, job: Job, executor: Executor, stop: Stop, restarts: Iterator[int]) -> None:
        """`restarts` counts from 1, and all of a command's supervisors share it."""
        self._job, self._executor, self._stop, self._restarts = job, executor, stop, restarts
        self._group: Group | None = None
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

        def say(level: int, message: str) -> None:
            logger.log(level, "%s: %s", title, message)

        wanted, threads = self._job.resources, int(os.environ.get("VITRAIL_THREADS", 0)) or None
        config = WorkerConfig(groups, threads, wanted.readers, wanted.buffer_mb, wanted.decode_nodes)
        unplaced_since = None
        while task := remaining():
            try:
                group = self._group_for(self.grant(request))
                pauses = self._pauses(group, title, request)
                group.perform(task, config, SimpleNamespace(report=on_progress, say=say, pause_wanted=pauses.__next__))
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

    def grant(self, request: Request) -> Grant:
        def survey() -> list[Node]:
            self._stop.check()
            return self._nodes()

        return resources.grant(request, survey, recovering=self._recovering)

    def _nodes(self) -> list[Node]:
        """What the group holds counts as free, as it is for the group that replaces it."""
        bundle, homes = (self._group.grant.resources, [*self._group.nodes.values()]) if self._group else ({}, [])
        return [node.without(bundle, homes.count(node.id)) for node in self._executor.nodes()]

    def _group_for(self, grant: Grant) -> Group:
        if self._group and (self._group.grant.workers, self._group.grant.resources) != (grant.workers, grant.resources):
            self.close()
        if not self._group:
            logger.info("Starting %s.", counted(grant.workers, "GPU worker" if grant.gpu else "CPU worker"))
            self._group = self._executor.group(grant)
        return self._group

    def _pauses(self, group: Group, title: str, request: Request) -> Iterator[bool]:
        """Whether the workers are to save and end their task, each time that they ask."""
        surveyed = no_room_at = time.monotonic()
        pausing = False
        while True:
            is_up, now = len(group.nodes) == group.grant.workers, time.monotonic()
            if self._stop.is_urgent() or not is_up:
                self._stop.check()  # there is no time to save, or nothing to
            pausing |= self._stop.is_set()
            if not pausing and is_up and now - surveyed >= self._executor.survey_seconds:
                surveyed, nodes = now, {node.id: node for node in self._nodes()}
                if lost := [rank for rank, home in group.nodes.items() if home not in nodes]:
                    raise WorkersLost(f"worker {min(lost)} or its node died")
                if (room := resources.capacity(request, [*nodes.values()])) <= group.grant.workers:
                    no_room_at = now
                if pausing := any(nodes[home].draining for home in group.nodes.values()):
                    logger.warning("%s: a node has been given notice. Saving, to carry on without it.", title)
                elif pausing := now - no_room_at > self._executor.settle_seconds:
                    logger.info("%s: there is room for %d workers. Saving, to grow.", title, room)
            yield pausing
