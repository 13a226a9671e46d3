"""One Ray Train run, whose workers stay up from task to task because starting them takes so long."""

import pickle
import tempfile
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import GetTimeoutError, RayError

from vitrail.cluster.ray import autoscaler, health, trainer
from vitrail.cluster.ray.mailbox import NEWS, PAUSE, Mailbox
from vitrail.cluster.resources import Grant
from vitrail.errors import WorkersLost

CLOSING_SECONDS = 20
POLL_SECONDS = 0.5


class WorkerGroup:
    """A group of Ray Train workers that performs one task after another.

    No call here waits without limit, since any process that it asks may be frozen.
    """

    def __init__(self, grant: Grant, main: str, patience: float = 60) -> None:
        """Start the workers. Each calls `main`, a `module:function`, with the mailbox and whether it has a GPU."""
        self.grant, self._patience = grant, patience
        self.nodes: dict[int, str] = {}
        self.is_closed = self._is_idle = False
        self._scratch = tempfile.TemporaryDirectory(prefix="vitrail-train-", ignore_cleanup_errors=True)
        here = {"ray.io/node-id": ray.get_runtime_context().get_node_id()}
        mailbox: Any = ray.remote(Mailbox)
        try:
            self._mailbox = mailbox.options(num_cpus=0, label_selector=here, max_concurrency=10_000).remote()
            self._run = trainer.start(grant, main, self._mailbox, self._scratch.name)
        except RayError as error:
            raise WorkersLost(f"Ray could not start the workers ({str(error).strip()[:300]})") from None

    def perform(self, task: object, config: object, reporter: Any) -> None:
        """Hand the workers a task. Until it ends, pass on their calls of `reporter`, and its wish for a pause."""
        self._is_idle = False
        self._mailbox.post.remote(pickle.dumps((task, config)), *range(self.grant.workers))
        collecting = None
        while True:
            health.check()
            running, outcomes = not self._run.has_ended(), []
            collecting = collecting or self._mailbox.collect.remote(NEWS, POLL_SECONDS if running else 0)
            try:
                news, collecting = ray.get(collecting, timeout=2 * POLL_SECONDS), None
            except GetTimeoutError:
                news = []
            except RayError:
                raise WorkersLost("the process between the driver and its workers died") from None
            for kind, *content in map(pickle.loads, news):
                if kind == "arrived":
                    self.nodes[content[0]] = content[1]
                elif kind in ("ended", "failed"):
                    self._is_idle = kind == "ended"
                    outcomes += content
                else:
                    getattr(reporter, kind)(*content)
            if outcomes:
                if outcomes[0]:
                    raise outcomes[0]
                return
            if not running:
                raise self._run.failure()
            if reporter.pause_wanted():
                self._mailbox.post.remote(None, PAUSE)

    def close(self, wait: bool) -> None:
        """End the workers. With `wait`, idle ones may exit by themselves, and their room gets time to show as free."""
        try:
            with suppress(RayError, WorkersLost):  # a Ray that is lost holds nothing
                health.check()
                if self._is_idle and wait:
                    self._mailbox.post.remote(None, PAUSE, *range(self.grant.workers))
                    self._run.has_ended(CLOSING_SECONDS)
                autoscaler.nodes(self._patience if wait else 0)  # the calls below would wait for ever for a frozen head
                self._run.kill(CLOSING_SECONDS if wait else 1)
                ray.kill(self._mailbox)
                if wait:  # or the next group would take this one's room to be in use
                    autoscaler.wait_until_fresh()
        finally:
            self.is_closed = True
            del self._mailbox, self._run  # while the Ray that they belong to is still this process's
            self._scratch.cleanup()
