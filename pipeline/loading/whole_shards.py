"""Fetches whole shards into the node's cache while a worker trains, so that later epochs make no requests.

Each worker of a node starts one process for it, which keeps the copying off the training thread. Their claims share
the work out. They spread it over the first epoch, with few requests in flight, so the readers keep most of a link.
"""

import json
import os
import queue
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from vitrail.cluster import storage
from vitrail.errors import RunError, UserError
from vitrail.pipeline.loading.download import Download, begin_unless_claimed
from vitrail.pipeline.loading.shard_cache import ShardCache, open_cache

if TYPE_CHECKING:
    from vitrail.pipeline.dataset import Dataset
    from vitrail.pipeline.sampling.sampler import TrainSampler

PIECE_BYTES = 8 * 2**20
PIECES_AT_ONCE = 4
DONE_BY = 0.9  # of the first epoch
WORTH_COPIES = 0.75  # a node that would read this much of the shards in any case may as well fetch them all

Shard = tuple[str, int]  # its URL and size
Piece = tuple[str, range]  # a shard's URL, and some of its bytes


def worth_fetching(sampler: "TrainSampler", steps: int, node_share: float) -> list["Dataset"]:
    """Return the remote datasets that so many steps read more than once, and of which one node reads enough to gain.

    `node_share` is the node's fraction of each batch.
    """
    worth = []
    for dataset, share in zip(sampler.datasets, sampler.shares, strict=True):
        images = steps * sampler.repeats.images * share
        is_repeated = images > dataset.samples + sampler.repeats.images  # one epoch is rounded up to whole steps
        is_much = images * node_share >= WORTH_COPIES * dataset.index.samples
        if is_repeated and is_much and storage.is_remote(dataset.index.shard_url(0)):
            worth.append(dataset)
    return worth


def shards_of(datasets: Sequence["Dataset"]) -> list[Shard]:
    """Return each shard of the datasets once."""
    indexes = [dataset.index for dataset in datasets]
    return list({each.shard_url(n): each.shard_size(n) for each in indexes for n in range(each.shard_count)}.items())


def due_step(sampler: "TrainSampler", datasets: Sequence["Dataset"], ahead: int) -> int:
    """Return the step by which the datasets should be whole, for readers that work `ahead` steps in front of it."""
    share = sum(share for each, share in zip(sampler.datasets, sampler.shares, strict=True) if each in datasets)
    epoch = sum(each.samples for each in datasets) / (sampler.repeats.images * share)
    return max(1, int(DONE_BY * (epoch - ahead)))


@contextmanager
def fetching(datasets: Sequence["Dataset"]) -> Iterator[Callable[[float], None]]:
    """Fetch the datasets' shards in the background until the block ends, if they fit in the cache.

    It yields a function, which says what share of their bytes may have been fetched by now.
    """
    shards = shards_of(datasets)
    cache = open_cache() if shards else None
    if not (cache and cache.can_hold(sum(size for _, size in shards))):
        yield lambda share: None
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__]
    # In a group of its own it gets no Ctrl-C. The URLs go through a pipe, since they may hold secrets.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0)
    sender = ThreadPoolExecutor(1)  # so that a full pipe never holds training up

    def allow(share: float) -> None:
        if process.poll() is None:
            sender.submit(_send, process, share)

    try:
        sender.submit(_send, process, shards)
        yield allow
    finally:
        process.kill()
        sender.shutdown(cancel_futures=True)
        process.communicate()  # which closes the pipe and waits


def _send(process: "subprocess.Popen[bytes]", message: object) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):  # it may have ended already
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()


def paced_pieces(shards: Sequence[Shard], next_share: Callable[[], float]) -> Iterator[Piece]:
    """Yield the shards in pieces. `next_share` waits for leave to go on, and returns the share of the bytes allowed."""
    total, done, allowed = sum(size for _, size in shards), 0, 0.0
    for url, size in shards:
        for start in range(0, size, PIECE_BYTES):
            while done >= allowed * total:
                allowed = next_share()
            span = range(start, min(start + PIECE_BYTES, size))
            done += len(span)
            yield url, span


def fetch_all(cache: ShardCache, pieces: Iterable[Piece]) -> None:
    """Fetch what the cache lacks of the pieces, in order, apart from what others are fetching, until it is full."""
    flying: deque[Download] = deque()
    while True:
        claimed = []
        for url, span in pieces:
            if not cache.is_open:
                return
            if download := begin_unless_claimed(cache, url, span):
                flying.append(download)
            else:
                claimed.append((url, span))
            if len(flying) >= PIECES_AT_ONCE:
                flying.popleft().wait()
        while flying:
            flying.popleft().wait()
        if not claimed:
            return
        pieces = claimed  # a reader fetches only its own part of a piece
        time.sleep(0.1)


def _fetch_and_exit(pieces: Iterable[Piece]) -> None:
    with suppress(OSError, RunError, UserError):  # the readers meet the same fault, and report it
        if cache := open_cache():
            fetch_all(cache, pieces)
    os._exit(0)


def _main() -> None:
    """Read the shards from the input's first line, and a share from each later one."""
    shards = json.loads(sys.stdin.readline() or "[]")
    shares: queue.SimpleQueue[float] = queue.SimpleQueue()
    threading.Thread(target=_fetch_and_exit, args=[paced_pieces(shards, shares.get)]).start()
    for line in sys.stdin:
        shares.put(float(line))
    os._exit(0)  # the input has closed, as it does if the worker is killed


if __name__ == "__main__":
    _main()
