"""The executor with no Ray: the driver sizes groups for the nodes that it is shown, and the work is done here."""

import threading
from dataclasses import dataclass

import torch
import torch.distributed as dist

from vitrail.cluster.nodes import Node
from vitrail.cluster.resources import Grant
from vitrail.jobs.driver.executor import Executor, Group
from vitrail.jobs.task import Task, WorkerConfig
from vitrail.jobs.worker.context import Reporter, WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.model.training.distributed import Distributed
from vitrail.pipeline.loading.local import read

_turn = threading.Lock()  # a process has one torch process group and one generator, so groups take turns


@dataclass
class InProcessGroup:
    """One worker does all the group's work, since the result is the same on any number."""

    grant: Grant
    nodes: dict[int, str]

    def perform(self, task: Task, config: WorkerConfig, reporter: Reporter) -> None:
        with _turn:
            world = Distributed.join(dist.HashStore(), 0, 1, torch.device("cpu"))
            try:
                run_task(task, WorkerContext(world, read, reporter))
            finally:
                dist.destroy_process_group()

    def close(self, wait: bool) -> None:
        pass


@dataclass
class InProcessExecutor(Executor):
    cluster: list[Node]  # it may change while a job runs
    survey_seconds = settle_seconds = 0

    def nodes(self) -> list[Node]:
        return self.cluster

    def group(self, grant: Grant) -> Group:
        places = (node.id for node in self.cluster if not node.draining for _ in range(node.holds(grant.resources)))
        return InProcessGroup(grant, dict(zip(range(grant.workers), places, strict=False)))

    def usage(self) -> dict[str, float]:
        return {}
