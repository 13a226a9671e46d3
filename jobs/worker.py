"""What a Ray Train worker does: join the others, then perform the driver's tasks until there are no more."""

import dataclasses
import errno
import functools
import gc
import itertools
import os
import pickle
import re
import socket
import tempfile
import time
import traceback
import uuid
from typing import Any

import psutil
import ray
import ray.train
import torch
import torch.distributed as dist
from ray.train.collective import broadcast_from_rank_zero

from vitrail.cluster import storage
from vitrail.cluster.errors import RunError, UserError
from vitrail.jobs.perform import perform
from vitrail.jobs.post import Post
from vitrail.jobs.task import Diverged, Paused, Progress, Staffing, Task, WorkersLost
from vitrail.model.team import Team
from vitrail.pipeline.feed import StreamOptions
from vitrail.pipeline.stream import stream

REPORT_SECONDS = 0.5
SHARING_SECONDS = 65  # NFS remembers for up to a minute that a folder was not there


def serve(desk: Any, staffing: Staffing) -> None:
    context = ray.train.get_context()
    rank, task = context.get_world_rank(), None
    try:
        team = _join(staffing.gpu)
        # Ray gives a worker one thread for each CPU that it holds. Share out the node's idle cores too.
        node = next(node for node in ray.nodes() if node["NodeID"] == ray.get_runtime_context().get_node_id())
        cores = min(int(node["Resources"].get("CPU", 1)), os.cpu_count() or 1)
        share = max(1, cores // (context.get_local_world_size() * staffing.groups))
        torch.set_num_threads(staffing.threads or (1 if staffing.gpu else share))
        readers = staffing.readers or share + 1  # a reader idles for a moment between its tasks
        options = StreamOptions(staffing.buffer_mb, readers, staffing.decode_nodes)
        if staffing.readers:  # asked for by name, so they read even a stream too small to be worth them
            options = dataclasses.replace(options, in_process_seconds=0)
        post = Post(team, functools.partial(stream, options=options), _DeskLine(desk, team.leads))
        desk.post.remote("arrived", {"rank": rank, "node": node["NodeID"]})
        for number in itertools.count():
            if (payload := ray.get(desk.task.remote(number))) is None:
                break
            task, outcome = pickle.loads(payload), None
            check_shared(task.folder, node["NodeManagerHostname"])
            try:
                perform(task, post)
            except (Diverged, Paused) as agreed:
                outcome = type(agreed)(*agreed.args)
            team.total([0])  # rank 0 may still have been writing
            if team.leads:
                ray.get(desk.post.remote("ended", pickle.dumps(outcome)))
            gc.collect()
        dist.destroy_process_group()
    except BaseException as error:
        # Told before this worker's end breaks the others' collectives, so the first error to arrive is the cause.
        ray.get(desk.post.remote("failed", pickle.dumps(explain(error, rank, task))))
        raise


def check_shared(folder: str, host: str) -> None:
    """Workers that each wrote to a disk of their own would leave checkpoints that cannot be loaded."""
    deadline = time.monotonic() + SHARING_SECONDS
    while not storage.names(folder):  # the driver has written there, but a network file system may lag
        if time.monotonic() > deadline:
            raise UserError(f"output: the node {host} does not see {folder}. Use S3, or a folder that all nodes mount.")
        time.sleep(1)


def explain(error: BaseException, rank: int, task: Task | None) -> Exception:
    """What the driver should make of a worker's error. Only `WorkersLost` is worth a restart."""
    message = storage.redact(str(error).strip())
    if isinstance(error, UserError | RunError):
        return UserError(message) if isinstance(error, UserError) else RunError(message)
    if isinstance(error, torch.OutOfMemoryError):
        size = task and task.execution.micro_batch_size
        return UserError(
            f"Worker {rank} ran out of GPU memory. Lower micro_batch_size ({f'now {size}' if size else 'not set'}), "
            "which does not change the result. If even 1 is too many, set `activation_checkpointing: true` or "
            "`parallel: fsdp`. `vitrail plan` estimates the memory."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(f"The disk is full: {message}. Free some space, and run the same command to resume.")
    if isinstance(error, OSError) and error.filename:
        return RunError(f"Worker {rank}: {message}. Mend the cause, and run the same command to resume.")
    from_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
    from_peer = isinstance(error, RuntimeError) and re.search(r"gloo|NCCL|ECC error|Connection (closed|reset)", message)
    if from_ray or from_peer or isinstance(error, dist.DistError):
        return WorkersLost(f"worker {rank} lost touch with the others ({message.splitlines()[0][:200]})")
    return RunError(storage.redact(f"Worker {rank} failed:\n{''.join(traceback.format_exception(error))}"))


def _join(gpu: bool) -> Team:
    """Start torch's process groups. Workers on one node meet through a file, which opens no port to the world."""
    context = ray.train.get_context()
    rank, size, here = context.get_world_rank(), context.get_world_size(), context.get_local_world_size()
    address = ray.util.get_node_ip_address()
    # Gloo goes by the host's name, which in a container often leads to loopback. Ray's address is known to work.
    for interface, bound in psutil.net_if_addrs().items():
        if any(each.address == ("127.0.0.1" if here == size else address) for each in bound):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    store: dist.Store
    if size == 1:
        store = dist.HashStore()
    elif here == size:
        store = dist.FileStore(broadcast_from_rank_zero(f"{tempfile.gettempdir()}/vitrail-{uuid.uuid4().hex}"), size)
    elif rank == 0:
        listener = socket.create_server((address, 0), backlog=size)
        _, port = broadcast_from_rank_zero((address, listener.getsockname()[1]))
        store = dist.TCPStore(address, port, size, is_master=True, master_listen_fd=listener.detach())
    else:
        address, port = broadcast_from_rank_zero(None)
        store = dist.TCPStore(address, port, size)
    device = torch.device("cpu")
    if gpu:
        from ray.train.torch import get_device

        device = get_device()
    return Team.join(store, rank, size, device, node_size=here)


class _DeskLine:
    def __init__(self, desk: Any, listens: bool) -> None:
        self._desk = desk
        self._paused = desk.paused.remote().future() if listens else None
        self._reported = 0.0

    def report(self, progress: Progress) -> None:
        if time.monotonic() - self._reported > REPORT_SECONDS or progress.step in (1, progress.steps):
            self._reported = time.monotonic()
            self._desk.post.remote("progress", dataclasses.asdict(progress))

    def say(self, level: int, message: str) -> None:
        self._desk.post.remote("said", (level, message))

    def pause_wanted(self) -> bool:
        return self._paused is not None and self._paused.done()
