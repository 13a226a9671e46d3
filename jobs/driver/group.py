"""One Ray Train run, whose workers stay up from task to task because starting them takes so long."""

import pickle
import threading
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import ray
from ray.train.v2.api.exceptions import ControllerError

from vitrail.cluster.resources import Grant
from vitrail.jobs.driver.mailbox import Mailbox
from vitrail.jobs.driver.trainer import fit
from vitrail.jobs.task import Task, WorkerConfig, WorkersLost

CLOSING_SECONDS = 20


class NotPlaced(Exception):
    """The cluster had no free room for the workers in time."""


class WorkerGroup:
    def __init__(self, grant: Grant, config: WorkerConfig) -> None:
        self.grant = grant
        self.nodes: dict[int, str] = {}  # of the workers that have arrived, by rank
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox: Any = ray.remote(Mailbox)
        self._mailbox = mailbox.options(num_cpus=0, label_selector=here, max_concurrency=10_000).remote()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fit, args=(config,), name="ray-train", daemon=True)
        self._thread.start()

    @property
    def is_up(self) -> bool:
        return len(self.nodes) == self.grant.workers

    def perform(self, task: Task) -> Iterator[list[tuple[str, Any]]]:
        """Hand the workers a task, and yield their news, at least twice a second, until it ends or raises."""
        self._mailbox.assign.remote(pickle.dumps(task))
        while True:
            running = self._thread.is_alive()
            try:
                news = ray.get(self._mailbox.news.remote(0.5 if running else 0))
            except ray.exceptions.RayActorError:
                raise WorkersLost("the process between the driver and its workers died") from None
            self.nodes |= {content["rank"]: content["node"] for kind, content in news if kind == "arrived"}
            yield news
            for kind, content in news:
                if kind in ("ended", "failed"):
                    if error := pickle.loads(content):
                        raise error
                    return
            if not running:
                raise self._lost()

    def pause(self) -> None:
        """Ask for a checkpoint and an end to the task. After that the group is only good for closing."""
        self._mailbox.pause.remote()

    def close(self, wait: bool = True) -> None:
        """End the run. With `wait`, its resources are free on return; without, soon afterwards."""
        with suppress(ray.exceptions.RayError):
            ray.get(self._mailbox.close.remote())
            self._thread.join(CLOSING_SECONDS if wait else 0)
            while self._thread.is_alive():  # a thread that is still waiting on Ray when Ray shuts down crashes
                if controller := ray.get(self._mailbox.controller.remote()):
                    ray.kill(controller)
                self._thread.join(0.2)
        self._thread.join(CLOSING_SECONDS)

    def _lost(self) -> Exception:
        cause = getattr(self._error, "controller_failure", None)
        if isinstance(self._error, ControllerError) and "Timeout" in type(cause).__name__:
            return NotPlaced()
        failures = getattr(self._error, "worker_failures", None)
        return WorkersLost(f"worker {min(failures)} or its node died" if failures else str(self._error).strip()[:500])

    def _fit(self, config: WorkerConfig) -> None:
        try:
            fit(self.grant, config, self._mailbox)
        except BaseException as error:
            self._error = error
