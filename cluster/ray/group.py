"""One Ray Train run, whose workers stay up from task to task because starting them takes so long."""

import pickle
import threading
import time
from contextlib import suppress
from typing import Any

import ray
from ray.train import ControllerError

from vitrail.cluster.errors import NotPlaced, WorkersLost
from vitrail.cluster.ray.autoscaler import STALE_SECONDS
from vitrail.cluster.ray.mailbox import CONTROLLER, NEWS, PAUSE, ROOM, Mailbox
from vitrail.cluster.ray.trainer import fit
from vitrail.cluster.resources import Grant

CLOSING_SECONDS = 20


class WorkerGroup:
    def __init__(self, grant: Grant, main: str) -> None:
        """Each worker calls `main`, a `module:function`, with the mailbox and whether it has a GPU."""
        self.grant = grant
        self.nodes: dict[int, str] = {}
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox: Any = ray.remote(Mailbox)
        self._mailbox = mailbox.options(num_cpus=0, label_selector=here, max_concurrency=10_000).remote()
        self._error: BaseException | None = None
        self._thread = threading.Thread(target=self._fit, args=(main,), name="ray-train", daemon=True)
        self._thread.start()

    def perform(self, task: object, config: object, reporter: Any) -> None:
        """Hand the workers a task. Until it ends, pass on their calls of `reporter`, and its wish for a pause."""
        self._mailbox.post.remote(pickle.dumps((task, config)), *range(self.grant.workers))
        while True:
            running, outcomes = self._thread.is_alive(), []
            try:
                news = ray.get(self._mailbox.collect.remote(NEWS, 0.5 if running else 0))
            except ray.exceptions.RayActorError:
                raise WorkersLost("the process between the driver and its workers died") from None
            for kind, *content in map(pickle.loads, news):
                if kind == "arrived":
                    self.nodes[content[0]] = content[1]
                elif kind == "ended":
                    outcomes += content
                else:
                    getattr(reporter, kind)(*content)
            if outcomes:
                if outcomes[0]:
                    raise outcomes[0]
                return
            if not running:
                raise self._lost()
            if reporter.pause_wanted():
                self._mailbox.post.remote(None, PAUSE)

    def close(self, wait: bool) -> None:
        with suppress(ray.exceptions.RayError):
            ray.get(self._mailbox.post.remote(None, PAUSE, *range(self.grant.workers)))
            self._thread.join(CLOSING_SECONDS if wait else 0)
            while self._thread.is_alive():  # a thread that is still waiting on Ray when Ray shuts down crashes
                for controller in ray.get(self._mailbox.collect.remote(CONTROLLER, 0)):
                    ray.kill(controller)
                self._thread.join(0.2)
            for room in ray.get(self._mailbox.collect.remote(ROOM, 0))[:1]:  # a killed controller leaves it reserved
                ray.util.remove_placement_group(room)
        self._thread.join(CLOSING_SECONDS)
        time.sleep(STALE_SECONDS if wait else 0)  # or the next group would take this one's room to be in use

    def _lost(self) -> Exception:
        # By name, since the class of the error that means "no room" is private.
        if isinstance(self._error, ControllerError) and "Timeout" in type(self._error.controller_failure).__name__:
            return NotPlaced()
        failures = getattr(self._error, "worker_failures", None)
        return WorkersLost(f"worker {min(failures)} or its node died" if failures else str(self._error).strip()[:500])

    def _fit(self, main: str) -> None:
        try:
            fit(self.grant, main, self._mailbox)
        except BaseException as error:
            self._error = error
