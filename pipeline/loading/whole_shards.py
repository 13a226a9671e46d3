"""Fetches whole shards into the node's cache while a worker trains, so that later epochs make no requests.

Each worker of a node starts one process for it, which keeps the copying off the training thread. Their claims share
the work out. Together they keep far fewer requests in flight than the readers, which so get most of a busy link.
"""

import json
import os
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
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
WORTH_COPIES = 0.75  # a node that would read this much of the shards in any case may as well fetch them all

Shard = tuple[str, int]  # its URL and size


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


@contextmanager
def fetching(datasets: Sequence["Dataset"]) -> Iterator[None]:
    """Fetch the datasets' shards in the background until the block ends, if they fit in the cache."""
    shards = shards_of(datasets)
    cache = open_cache() if shards else None
    if not (cache and cache.can_hold(sum(size for _, size in shards))):
        yield
        return
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    command = [sys.executable, "-P", "-m", __name__]
    # In a group of its own it gets no Ctrl-C. The URLs go through a pipe, since they may hold secrets.
    process = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, process_group=0)
    sender = threading.Thread(target=_send, args=(process, shards), daemon=True)  # a long list fills the pipe
    sender.start()
    try:
        yield
    finally:
        process.kill()
        sender.join()
        process.communicate()  # which closes the pipe and waits


def _send(process: "subprocess.Popen[bytes]", shards: list[Shard]) -> None:
    assert process.stdin
    with suppress(BrokenPipeError):  # it may have ended already
        process.stdin.write(json.dumps(shards).encode() + b"\n")
        process.stdin.flush()


def fetch_all(cache: ShardCache, shards: Sequence[Shard]) -> None:
    """Fetch what the cache lacks of the shards, in order, apart from what others are fetching, until it is full."""
    pieces: Iterable[tuple[str, range]] = (
        (url, range(size)[start : start + PIECE_BYTES]) for url, size in shards for start in range(0, size, PIECE_BYTES)
    )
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


def _end_with_parent() -> None:
    """End this process when its input closes, as it does if the worker is killed."""
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


if __name__ == "__main__":
    wanted, node_cache = json.loads(sys.stdin.readline() or "[]"), open_cache()
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with suppress(OSError, RunError, UserError):  # the readers meet the same fault, and report it
        if node_cache:
            fetch_all(node_cache, wanted)
