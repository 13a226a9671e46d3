"""The executor with no Ray: the real driver sizes groups for made-up nodes, and the worker code runs here."""

import threading

from tests.jobs import local
from vitrail.cluster.nodes import Node
from vitrail.jobs.driver.executor import Executor
from vitrail.jobs.driver.runner import run_job
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.task import Beat, Paused
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import run_task
from vitrail.pipeline.loading.local import read

_turn = threading.Lock()  # a process has one torch process group and one generator, so groups take turns


def small_nodes(count):
    """With one CPU each, so that trials run one after another."""
    return [Node({"CPU": 1}, id=f"node-{number}") for number in range(count)]


class LocalRun(Executor):
    """Call it as `jobs.run`. Afterwards `tasks`, `configs` and `grants` list what the driver asked for.

    With `pause_after`, task number `pause_in_task` saves at that step and the job raises `Stopped`.
    `after_step` maps a step to a function, which is called once, when a task has trained that far.
    `cluster` lists the nodes, and may change while a job runs.
    """

    survey_seconds = settle_seconds = 0

    def __init__(self):
        self.cluster = small_nodes(8)
        self.tasks, self.configs, self.grants = [], [], []
        self.pause_after, self.pause_in_task, self.after_step, self.groups = None, 1, {}, {}

    def __call__(self, job, *overrides, restart=(), tracked=False):
        self.tasks, self.configs, self.grants = [], [], []
        return run_job(load_job(job, overrides), restart=restart, executor=self, tracked=tracked)

    def nodes(self, patient=True):
        """As on a real cluster, the job's own workers count as busy."""
        nodes = self.cluster
        for group in list(self.groups.values()):
            nodes = [node.without(group.grant.resources, -[*group.nodes.values()].count(node.id)) for node in nodes]
        return nodes

    def group(self, grant):
        self.grants.append(grant)
        return _Group(self, grant)

    def usage(self):
        return {}


class _Group:
    """One worker does all the group's work, since the result is the same on any number."""

    def __init__(self, run, grant):
        staying = (node for node in run.nodes() if not node.draining)
        places = (node.id for node in staying for _ in range(node.holds(grant.resources, now=True)))
        self.run, self.grant, self.nodes = run, grant, dict(zip(range(grant.workers), places, strict=False))
        run.groups[id(self)] = self

    def close(self, wait):
        del self.run.groups[id(self)]

    def perform(self, task, config, reporter):
        run = self.run
        run.tasks.append(task)
        run.configs.append(config)
        pause_after = run.pause_after if len(run.tasks) == run.pause_in_task else None
        try:
            with _turn, local.alone() as world:
                run_task(task, WorkerContext(world, read, _Reporter(reporter, pause_after, run.after_step, self.nodes)))
        except Paused:
            if pause_after is None:
                raise
            run.pause_after = None
            raise Stopped("Stopped.") from None


class _Reporter(local.Reporter):
    def __init__(self, driver, pause_after, after_step, ranks):
        super().__init__(pause_after)
        self.driver, self.after_step = driver, after_step
        self.say, self.ranks, self.batches = driver.say, ranks, 0

    def report(self, progress):
        super().report(progress)
        self.driver.report(progress)
        if progress.activity == "training" and progress.step in self.after_step:
            self.after_step.pop(progress.step)()

    def pause_wanted(self):
        self.batches += 1
        for rank in self.ranks:
            self.driver.beat(Beat(rank, self.batches))
        return self.driver.pause_wanted() or super().pause_wanted()
