"""A worker's share of its node's cores and object store, and of the nodes that decode for it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import open_files
from vitrail.jobs.task import Task, WorkerConfig
from vitrail.pipeline.loading.stream import decode_seconds
from vitrail.pipeline.sampling.sampler import STORE_SHARES, StreamOptions

MOST_READERS = 33  # enough for any GPU. With more, each task would hold too few images to be worth starting
CORE_FLOPS = 5e10  # roughly, in fp32


@dataclass(frozen=True)
class Seat:
    """The resources of a worker's node, and how many workers of its group share them."""

    host: str
    cores: int
    store_bytes: float
    workers_here: int
    workers: int
    gpu: bool


def network_share(task: Task) -> float:
    """Return the fraction of an image's CPU time that goes to the network, and not to decoding.

    It is estimated and never timed, since the number of threads can change how a sum is rounded.
    """
    if not task.training:
        return 1
    seconds = task.work.flops / CORE_FLOPS
    return seconds / (seconds + decode_seconds(task.training.sampler, 1))


def take_share(
    seat: Seat,
    config: WorkerConfig,
    nodes: Callable[[], Sequence[Node]],
    say: Callable[[str], None],
    network: float = 1,
) -> StreamOptions:
    """Set torch's threads to this worker's share of its node, and return its stream's buffer and readers.

    Ray gives a worker one thread for each CPU that it holds, which would leave the node's other cores idle. Threads
    that wait for each other lose much to readers on their cores, so torch gets only the `network`'s part.
    """
    neighbours = seat.workers_here * config.groups
    cores = max(1, seat.cores // neighbours)
    threads = cores if config.decode_nodes else math.ceil(cores * network)
    torch.set_num_threads(config.threads or (1 if seat.gpu else threads))
    buffer_mb = min(config.buffer_mb, max(1, int(seat.store_bytes / 2**20 / STORE_SHARES / neighbours)))
    if buffer_mb < config.buffer_mb:
        say(
            f"Ray's object store on {seat.host} holds {seat.store_bytes / 2**20:,.0f} MiB, so each worker there "
            f"buffers {buffer_mb} MiB and not resources.buffer_mb ({config.buffer_mb}). More would spill to disk."
        )
    node_share = seat.workers_here / seat.workers
    if config.readers:  # asked for by name, so they read even a stream too small to be worth them
        readers = _within_file_limit(config.readers, seat, config, say)
        return StreamOptions(buffer_mb, readers, config.decode_nodes, in_process_seconds=0, node_share=node_share)
    if config.decode_nodes:
        decoding = sum(node.resources.get("CPU", 0) for node in nodes() if node.matches(config.decode_nodes))
        cores = max(1, int(decoding) // (seat.workers * config.groups))
    readers = _within_file_limit(min(cores + 1, MOST_READERS), seat, config, say)  # a reader idles between tasks
    return StreamOptions(buffer_mb, readers, config.decode_nodes, node_share=node_share)


def _within_file_limit(readers: int, seat: Seat, config: WorkerConfig, say: Callable[[str], None]) -> int:
    """Return as many of the readers as this node's raylet has files for. It would die of more."""
    if config.decode_nodes:
        return readers
    # A worker may read two streams at once, and the workers and Ray's own processes need files too.
    most = max(1, open_files.most_processes() // (3 * seat.workers_here * config.groups))
    if most < readers:
        say(
            f"The limit on open files on {seat.host} leaves each worker there {most} readers and not {readers}. "
            f"Raise the hard limit (`ulimit -Hn`) to {open_files.WANTED}."
        )
    return min(readers, most)
