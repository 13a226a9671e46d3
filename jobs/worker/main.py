"""What a Ray Train worker does: join the others, then perform the driver's tasks until there are no more."""

import dataclasses
import functools
import gc
import itertools
import os
import pickle
import time
from typing import Any

import ray
import ray.train
import torch
import torch.distributed as dist

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.jobs.task import Diverged, Paused, Progress, WorkerConfig
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.faults import explain
from vitrail.jobs.worker.rendezvous import join_world
from vitrail.jobs.worker.run import run_task
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.sampling.sampler import StreamOptions

REPORT_SECONDS = 0.5
SHARING_SECONDS = 65  # NFS remembers for up to a minute that a folder was not there


def main(mailbox: Any, config: WorkerConfig) -> None:
    context = ray.train.get_context()
    rank, task = context.get_world_rank(), None
    try:
        world = join_world(config.gpu)
        # Ray gives a worker one thread for each CPU that it holds. Share out the node's idle cores too.
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        cores = min(int(node["Resources"].get("CPU", 1)), os.cpu_count() or 1)
        share = max(1, cores // (context.get_local_world_size() * config.groups))
        torch.set_num_threads(config.threads or (1 if config.gpu else share))
        readers = config.readers or share + 1  # a reader idles for a moment between its tasks
        options = StreamOptions(config.buffer_mb, readers, config.decode_nodes)
        if config.readers:  # asked for by name, so they read even a stream too small to be worth them
            options = dataclasses.replace(options, in_process_seconds=0)
        worker = WorkerContext(
            world, functools.partial(stream, options=options), _MailboxReporter(mailbox, world.is_main)
        )
        mailbox.post.remote("arrived", {"rank": rank, "node": node["NodeID"]})
        for number in itertools.count():
            if (payload := ray.get(mailbox.task.remote(number))) is None:
                break
            task, outcome = pickle.loads(payload), None
            check_shared(task.folder, node["NodeManagerHostname"])
            try:
                run_task(task, worker)
            except (Diverged, Paused) as agreed:
                outcome = type(agreed)(*agreed.args)
            world.all_reduce([0])  # rank 0 may still have been writing
            if world.is_main:
                ray.get(mailbox.post.remote("ended", pickle.dumps(outcome)))
            gc.collect()
        dist.destroy_process_group()
    except BaseException as error:
        # Told before this worker's end breaks the others' collectives, so the first error to arrive is the cause.
        ray.get(mailbox.post.remote("failed", pickle.dumps(explain(error, rank, task))))
        raise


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
        self._paused = mailbox.paused.remote().future() if listens else None
        self._reported = 0.0

    def report(self, progress: Progress) -> None:
        if time.monotonic() - self._reported > REPORT_SECONDS or progress.step in (1, progress.steps):
            self._reported = time.monotonic()
            self._mailbox.post.remote("progress", dataclasses.asdict(progress))

    def say(self, level: int, message: str) -> None:
        self._mailbox.post.remote("said", (level, message))

    def pause_wanted(self) -> bool:
        return self._paused is not None and self._paused.done()
