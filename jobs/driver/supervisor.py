"""Workers that outlast faults: a group is replaced when it is lost, when its node is drained or when it can grow."""

import logging
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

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
        wanted, threads = self._job.resources, int(os.environ.get("VITRAIL_THREADS", 0)) or None
        config = WorkerConfig(groups, threads, wanted.readers, wanted.buffer_mb, wanted.decode_nodes)
        unplaced_since = None
        while task := remaining():
            try:
                group = self._group_for(self.grant(request))
                group.perform(task, config, _Reporter(title, request, on_progress, group, self._executor, self._stop))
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
            return _nodes_without(self._group, self._executor)

        return resources.grant(request, survey, recovering=self._recovering)

    def _group_for(self, grant: Grant) -> Group:
        if self._group and (self._group.grant.workers, self._group.grant.resources) != (grant.workers, grant.resources):
            self.close()
        if not self._group:
            logger.info("Starting %s.", counted(grant.workers, "GPU worker" if grant.gpu else "CPU worker"))
            self._group = self._executor.group(grant)
        return self._group


def _nodes_without(group: Group | None, executor: Executor) -> list[Node]:
    """What a group holds is free for the one that replaces it."""
    bundle, workers = (group.grant.resources, Counter(group.nodes.values())) if group else ({}, Counter())
    return [node.without(bundle, workers[node.id]) for node in executor.nodes()]


@dataclass
class _Reporter:
    """The driver's side of a running task: it shows what the workers report, and decides when they are to pause."""

    title: str
    request: Request
    on_progress: Callable[[Progress], None]
    group: Group
    executor: Executor
    stop: Stop
    pausing: bool = False
    surveyed: float = field(default_factory=time.monotonic)
    no_room_at: float = field(default_factory=time.monotonic)

    def report(self, progress: Progress) -> None:
        self.on_progress(progress)

    def say(self, level: int, message: str) -> None:
        logger.log(level, "%s: %s", self.title, message)

    def pause_wanted(self) -> bool:
        is_up = len(self.group.nodes) == self.group.grant.workers
        if self.stop.is_urgent() or not is_up:
            self.stop.check()  # there is no time to save, or nothing to
        self.pausing |= self.stop.is_set()
        if not self.pausing and is_up and time.monotonic() - self.surveyed >= self.executor.survey_seconds:
            self.pausing = self._should_regroup()
        return self.pausing

    def _should_regroup(self) -> bool:
        self.surveyed = now = time.monotonic()
        nodes = {node.id: node for node in _nodes_without(self.group, self.executor)}
        if lost := [rank for rank, node in self.group.nodes.items() if node not in nodes]:
            raise WorkersLost(f"worker {min(lost)} or its node died")
        if any(nodes[node].draining for node in self.group.nodes.values()):
            logger.warning("%s: a node has been given notice. Saving, to carry on without it.", self.title)
            return True
        if (room := resources.capacity(self.request, list(nodes.values()))) <= self.group.grant.workers:
            self.no_room_at = now
        if grows := now - self.no_room_at > self.executor.settle_seconds:
            logger.info("%s: there is room for %d workers. Saving, to grow.", self.title, room)
        return grows
