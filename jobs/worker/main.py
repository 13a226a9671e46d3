"""The entry point of a Ray Train worker, and its messages to the driver."""

import functools
import gc
import logging
import pickle
import socket
import time
from typing import Any

import ray
import ray.train
import torch._dynamo  # noqa: F401  every optimiser imports it, and here the garbage collector is still off
import torch.distributed as dist

from vitrail.cluster import storage
from vitrail.cluster.cores import usable_cores
from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import termination
from vitrail.cluster.ray.mailbox import NEWS, PAUSE
from vitrail.errors import UserError
from vitrail.jobs.task import Diverged, Paused, Progress
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.faults import explain
from vitrail.jobs.worker.heartbeat import Heartbeat
from vitrail.jobs.worker.rendezvous import join_world
from vitrail.jobs.worker.run import run_task
from vitrail.jobs.worker.share import Seat, network_share, take_share
from vitrail.pipeline.loading.stream import stream

REPORT_SECONDS = 0.5
SHARING_SECONDS = 65  # NFS remembers for up to a minute that a folder was not there


def main(mailbox: Any, gpu: bool) -> None:
    """Join the other workers, then run the tasks from the driver's mailbox until there are no more."""
    context = ray.train.get_context()
    rank, size, host = context.get_world_rank(), context.get_world_size(), socket.gethostname()
    reporter = _MailboxReporter(mailbox, rank, host)
    heartbeat = Heartbeat(rank, size, host, functools.partial(reporter.post, "beat"), gpu)
    heartbeat.is_on.set()
    logging.getLogger("vitrail.cluster.storage").addHandler(_Relay(reporter))
    try:
        world = join_world(gpu)
        node = next(node for node in _nodes() if node.id == ray.get_runtime_context().get_node_id())
        cores = min(int(node.resources.get("CPU", 1)), usable_cores())
        seat = Seat(host, cores, node.resources["object_store_memory"], context.get_local_world_size(), size, gpu)
        say_once = functools.cache(functools.partial(reporter.say, logging.INFO))
        reporter.post("arrived", rank, node.id)
        while order := ray.get(mailbox.collect.remote(rank))[-1]:
            heartbeat.is_on.set()
            task, config = pickle.loads(order)
            outcome = None
            check_shared(task.folder, host)
            say = say_once if context.get_local_rank() == 0 else lambda _: None
            stream_options = take_share(seat, config, _nodes, say, network_share(task))
            reader = functools.partial(stream, options=stream_options)
            worker = WorkerContext(world, reader, reporter, on_batch=heartbeat.count_batch, groups=config.groups)
            try:
                run_task(task, worker)
            except (Diverged, Paused) as stop:  # every worker raises these at the same step
                outcome = type(stop)(*stop.args)  # a copy, whose traceback holds no tensors
            world.all_reduce([0])  # rank 0 may still have been writing
            if world.is_main:
                ray.get(reporter.post("ended", outcome))
            heartbeat.is_on.clear()
            gc.collect()
        dist.destroy_process_group()
    except BaseException as error:
        # Told before this worker's end breaks the others' collectives, so the first error to arrive is the cause.
        ray.get(reporter.post("failed", explain(error, rank, host)))
        raise


def _nodes() -> list[Node]:
    return [Node(node["Resources"], node["Labels"], node["NodeID"]) for node in ray.nodes() if node["Alive"]]


def check_shared(folder: str, host: str) -> None:
    """Raise an error unless this node sees the output folder.

    Workers that each wrote to a disk of their own would leave checkpoints that cannot be loaded.
    """
    deadline = time.monotonic() + SHARING_SECONDS
    while not storage.names(folder):  # the driver has written there, but a network file system may lag
        if time.monotonic() > deadline:
            raise UserError(f"output: the node {host} does not see {folder}. Use S3, or a folder that all nodes mount.")
        time.sleep(1)


class _MailboxReporter:
    """A `Reporter` that posts to the driver's mailbox actor."""

    def __init__(self, mailbox: Any, rank: int, host: str) -> None:
        self._mailbox, self.name, self._is_terminated = mailbox, f"worker {rank} on {host}", False
        self._paused = mailbox.collect.remote(PAUSE).future() if rank == 0 else None
        # When a report last went out, with a loss and without. With one clock, most losses would be passed over.
        self._reported = {True: 0.0, False: 0.0}

    def post(self, *news: object) -> Any:
        return self._mailbox.post.remote(pickle.dumps(news), NEWS)

    def report(self, progress: Progress) -> None:
        has_loss = progress.loss is not None
        if time.monotonic() - self._reported[has_loss] > REPORT_SECONDS or progress.step in (1, progress.steps):
            self._reported[has_loss] = time.monotonic()
            self.post("report", progress)

    def say(self, level: int, message: str) -> None:
        self.post("say", level, message)

    def pause_wanted(self) -> bool:
        if not self._is_terminated and termination.is_requested():
            self._is_terminated = True
            self.say(logging.INFO, f"{self.name} got SIGTERM. Saving.")
        return self._is_terminated or (self._paused is not None and self._paused.done())


class _Relay(logging.Handler):
    """Brings a logger's warnings to the driver's log."""

    def __init__(self, reporter: _MailboxReporter) -> None:
        super().__init__(logging.WARNING)
        self._reporter = reporter

    def emit(self, record: logging.LogRecord) -> None:
        self._reporter.say(record.levelno, f"{self._reporter.name}: {storage.redact(record.getMessage())}")
