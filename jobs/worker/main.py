"""What a Ray Train worker does: join the others, then perform the driver's tasks until there are no more."""

import functools
import gc
import os
import pickle
import time
from typing import Any

import ray
import ray.train
import torch
import torch._dynamo  # every optimiser imports it, and the garbage collector is off during this module's import
import torch.distributed as dist

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.cluster.ray.mailbox import NEWS, PAUSE
from vitrail.jobs.task import Diverged, Paused, Progress, WorkerConfig
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.faults import explain
from vitrail.jobs.worker.rendezvous import join_world
from vitrail.jobs.worker.run import run_task
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.sampling.sampler import StreamOptions

REPORT_SECONDS = 0.5
SHARING_SECONDS = 65  # NFS remembers for up to a minute that a folder was not there


def main(mailbox: Any, gpu: bool) -> None:
    context = ray.train.get_context()
    rank, task = context.get_world_rank(), None
    reporter = _MailboxReporter(mailbox, listens=rank == 0)
    try:
        world = join_world(gpu)
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        cores = min(int(node["Resources"].get("CPU", 1)), os.cpu_count() or 1) // context.get_local_world_size()
        reporter.post("arrived", rank, node["NodeID"])
        while order := ray.get(mailbox.collect.remote(rank))[-1]:
            (task, config), outcome = pickle.loads(order), None
            check_shared(task.folder, node["NodeManagerHostname"])
            reader = functools.partial(stream, options=take_share(cores, gpu, config))
            try:
                run_task(task, WorkerContext(world, reader, reporter))
            except (Diverged, Paused) as agreed:
                outcome = type(agreed)(*agreed.args)
            world.all_reduce([0])  # rank 0 may still have been writing
            if world.is_main:
                ray.get(reporter.post("ended", outcome))
            gc.collect()
        dist.destroy_process_group()
    except BaseException as error:
        # Told before this worker's end breaks the others' collectives, so the first error to arrive is the cause.
        ray.get(reporter.post("ended", explain(error, rank, task)))
        raise


def take_share(cores: int, gpu: bool, config: WorkerConfig) -> StreamOptions:
    """Ray gives a worker one thread for each CPU that it holds. Use its share of the node's idle cores too."""
    share = max(1, cores // config.groups)
    torch.set_num_threads(config.threads or (1 if gpu else share))
    if config.readers:  # asked for by name, so they read even a stream too small to be worth them
        return StreamOptions(config.buffer_mb, config.readers, config.decode_nodes, in_process_seconds=0)
    return StreamOptions(config.buffer_mb, share + 1, config.decode_nodes)  # a reader idles between its tasks


def check_shared(folder: str, host: str) -> None:
    """Workers that each wrote to a disk of their own would leave checkpoints that cannot be loaded."""
    deadline = time.monotonic() + SHARING_SECONDS
    while not storage.names(folder):  # the driver has written there, but a network file system may lag
        if time.monotonic() > deadline:
            raise UserError(f"output: the node {host} does not see {folder}. Use S3, or a folder that all nodes mount.")
        time.sleep(1)


class _MailboxReporter:
    def __init__(self, mailbox: Any, listens: bool) -> None:
        self._mailbox = mailbox
        self._paused = mailbox.collect.remote(PAUSE).future() if listens else None
        self._reported = {True: 0.0, False: 0.0}  # with a loss and without, or most losses would be passed over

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
        return self._paused is not None and self._paused.done()
