"""Workers that outlast faults: a group is replaced when it is lost or stalls, its node is drained or it can grow."""

import functools
import logging
import os
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import SimpleNamespace
from typing import Any

from vitrail.cluster import resources, storage
from vitrail.cluster.nodes import Node
from vitrail.cluster.ray.autoscaler import NoAnswer
from vitrail.cluster.resources import Grant, Request
from vitrail.errors import NotPlaced, Outage, RunError, WorkersLost, counted
from vitrail.jobs.driver.executor import Executor, RunningWorkers
from vitrail.jobs.driver.restarts import Restarts, headway
from vitrail.jobs.driver.stalls import Stalled, StallWatch
from vitrail.jobs.driver.stopping import Stop
from vitrail.jobs.driver.stragglers import Stragglers
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.task import Beat, Diverged, Paused, Progress, Reconfigure, Task, WorkerConfig

PROBE_SECONDS = 3

logger = logging.getLogger(__name__)


def silent_storage(task: Task) -> str | None:
    """Return the first of a task's locations that does not answer, without its secrets, or None."""
    locations = dict.fromkeys([*(dataset.index.shard_url(0) for dataset in task.datasets), task.folder])
    return next(
        (storage.redact(location) for location in locations if not storage.answers(location, PROBE_SECONDS)), None
    )


class Supervisor:
    """Owns one group of workers at a time, and replaces it as often as a trial needs."""

    def __init__(self, job: Job, executor: Executor, stop: Stop, restarts: Restarts) -> None:
        self._job, self._executor, self._stop, self._restarts = job, executor, stop, restarts
        self._group: RunningWorkers | None = None
        self._recovering = False

    def perform(
        self,
        title: str,
        request: Request,
        remaining: Callable[[], Task | None],
        on_progress: Callable[[Progress], None],
        on_restart: Callable[[], None],
        groups: int = 1,
    ) -> None:
        """Run a trial to its end, through faults. `remaining` returns what is left of it at each new attempt."""

        def say(level: int, message: str) -> None:
            logger.log(level, "%s: %s", title, message)

        wanted, threads = self._job.resources, int(os.environ.get("VITRAIL_THREADS", 0)) or None
        config = WorkerConfig(groups, threads, wanted.readers, wanted.buffer_mb, wanted.decode_nodes)
        unplaced_since, task, step_seconds = None, None, 0.0
        changes: dict[str, Any] = {}  # to the `auto` settings, from what earlier workers could not do
        while True:
            try:
                if task := remaining():
                    task = task.with_execution(**changes) if changes else task
                    group = self._group_for(self.grant(request))
                    group.perform(task, config, self._reporter(group, task, request, say, on_progress, step_seconds))
                self._restarts.renew()
                return
            except Paused:
                self.close(wait=not self._stop.is_set())
                self._recovering = True
            except Reconfigure as request_to_change:  # each lowers a size or turns something off, so they end
                reason, new_changes = request_to_change.args
                say(logging.INFO, reason)
                changes |= new_changes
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
            except (WorkersLost, Outage) as lost:
                self._recovering, unplaced_since = True, None
                if isinstance(lost, Stalled) and lost.is_slow_step:  # if it was only slow, it gets through in the end
                    step_seconds = max(2 * step_seconds, self._job.stall_seconds)
                self._restart(title, lost, task, remaining)
                on_restart()
            except Diverged:
                raise
            except BaseException:
                self.close(wait=False)
                raise

    def _restart(self, title: str, lost: Exception, task: Task | None, remaining: Callable[[], Task | None]) -> None:
        """Close the lost group, count the restart, and return once new workers can start."""
        self.close(wait=not self._stop.is_set())
        self._stop.check()
        shared = self._executor.failure()
        cause, limit, reached = str(shared or lost).rstrip("."), self._restarts.limit, None
        if task and limit:
            self._wait_for_storage(title, task, cause)
            with suppress(Outage), storage.patience(PROBE_SECONDS):
                work_left = remaining()
                reached = headway(work_left) if work_left else None
        restart = self._restarts.spend(title, reached, shared)
        if restart > limit:
            raise RunError(f"{title}: {cause}, and max_restarts ({limit}) is used up. Run the same command to resume.")
        logger.warning("%s: %s. Restart %d of %d.", title, cause, restart, limit)
        while self._executor.failure():
            self._stop.check()
            time.sleep(0.1)

    def _wait_for_storage(self, title: str, task: Task, cause: str) -> None:
        minutes = self._job.resources.wait_minutes
        deadline = time.monotonic() + 60 * minutes
        if location := silent_storage(task):
            logger.warning("%s: %s. Waiting up to %g min for the storage at %s.", title, cause, minutes, location)
        while location and time.monotonic() < deadline:
            self._stop.check()
            time.sleep(1)
            location = silent_storage(task)

    def _reporter(
        self,
        group: RunningWorkers,
        task: Task,
        request: Request,
        say: Callable[[int, str], None],
        on_progress: Callable[[Progress], None],
        step_seconds: float,
    ) -> Any:
        warn, workers = functools.partial(say, logging.WARNING), group.grant.workers
        probe = functools.partial(silent_storage, task)
        stalls = StallWatch(self._job.stall_seconds, workers, group.nodes, warn, probe, step_seconds)
        stragglers, pauses = Stragglers(workers, warn), self._pauses(group, request, say)

        def hear(beat: Beat) -> None:
            stalls.hear(beat)
            stragglers.hear(beat)

        def pause_wanted() -> bool:
            stalls.check()
            return next(pauses)

        return SimpleNamespace(report=on_progress, say=say, beat=hear, pause_wanted=pause_wanted)

    def close(self, wait: bool = True) -> None:
        """End the current group of workers, if there is one."""
        group, self._group = self._group, None
        if group:
            group.close(wait)

    def grant(self, request: Request) -> Grant:
        """Return the workers and resources that the cluster can give for `request`, waiting for room if need be."""

        def survey() -> list[Node]:
            self._stop.check()
            return self._nodes()

        return resources.grant(request, survey, recovering=self._recovering)

    def _nodes(self, patient: bool = True) -> list[Node]:
        """Return the nodes with this group's resources counted as free, as they are for the group that replaces it."""
        bundle, homes = (self._group.grant.resources, [*self._group.nodes.values()]) if self._group else ({}, [])
        return [node.without(bundle, homes.count(node.id)) for node in self._executor.nodes(patient)]

    def _group_for(self, grant: Grant) -> RunningWorkers:
        if self._group and (self._group.grant.workers, self._group.grant.resources) != (grant.workers, grant.resources):
            self.close()
        if not self._group:
            logger.info("Starting %s.", counted(grant.workers, "GPU worker" if grant.gpu else "CPU worker"))
            self._group = self._executor.group(grant)
        return self._group

    def _pauses(self, group: RunningWorkers, request: Request, say: Callable[[int, str], None]) -> Iterator[bool]:
        """Yield, each time that the workers ask, whether they are to save and end their task."""
        surveyed = no_room_at = time.monotonic()
        pausing = False
        while True:
            is_up, now = len(group.nodes) == group.grant.workers, time.monotonic()
            if self._stop.is_urgent() or not is_up:
                self._stop.check()  # there is no time to save, or nothing to
            if self._stop.is_set():
                pausing = True
            if not pausing and is_up and now - surveyed >= self._executor.survey_seconds:
                try:
                    surveyed, nodes = now, {node.id: node for node in self._nodes(patient=False)}
                except NoAnswer:  # training needs no head, and if that changes it is a stall
                    yield False
                    continue
                if lost := [rank for rank, home in group.nodes.items() if home not in nodes]:
                    raise WorkersLost(f"worker {min(lost)} or its node died")
                room = resources.capacity(request, [*nodes.values()])
                if room <= group.grant.workers:
                    no_room_at = now
                if any(nodes[home].draining for home in group.nodes.values()):
                    pausing = True
                    say(logging.WARNING, "a node has been given notice. Saving, to carry on without it.")
                elif now - no_room_at > self._executor.settle_seconds:
                    pausing = True
                    say(logging.INFO, f"there is room for {room} workers. Saving, to grow.")
            yield pausing
