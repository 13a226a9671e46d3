"""Two nodes stream from MinIO, with 30 ms added to each request: python -m benchmarks.cache [--quick]

Each node of a real Ray cluster has its own network namespace and its own cache, and reads its half of each batch of
full-size photographs. It needs root. Both nodes, MinIO and the delaying proxies share this machine's cores.
"""

import argparse
import contextlib
import json
import os
import pickle
import re
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ray

from benchmarks import shards
from benchmarks.compare import Row, publish
from tests import nodes, servers
from tests.proxy import proxy
from vitrail.pipeline.loading.chunks import chunking
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.sampling.sampler import StreamOptions

BATCH_SIZE = 64
OPTIONS = StreamOptions(buffer_mb=192, readers=2, in_process_seconds=0, node_share=0.5)


def as_node(folder, address, node_ip, rank, epochs, step_ms):
    """Stream so many epochs of a job of two, and return this node's figures.

    The clock starts at the first batch, which is also when whole shards begin to be fetched. Any request that could
    be for the second epoch counts as the second's: the readers are at most `ahead` steps in front of the consumer.
    """
    sampler = shards.training_sampler(pickle.loads((folder / "index").read_bytes()), BATCH_SIZE, 224)
    slots, epoch = range(BATCH_SIZE)[rank * BATCH_SIZE // 2 :][: BATCH_SIZE // 2], sampler.samples // BATCH_SIZE
    cut, clock = chunking(sampler, slots, OPTIONS), {}
    with proxy(os.environ["AWS_ENDPOINT_URL"], delay=0.03) as network:
        variables = {"AWS_ENDPOINT_URL": network.url, "VITRAIL_CACHE_GB": os.environ["VITRAIL_CACHE_GB"]}
        os.environ.update(variables)
        # Both nodes' processes are visible from here, so Ray must be told which node this is.
        ray.init(address, _node_ip_address=node_ip, runtime_env={"env_vars": variables}, logging_level="error")
        batches = stream(sampler, range(1, 2 * epoch + 1), slots, OPTIONS)
        with contextlib.closing(batches):
            for batch in batches:
                clock[batch.step] = time.perf_counter()
                time.sleep(step_ms / 1000)
                if batch.step == epoch - cut.ahead:
                    first = network.counts["requests"]
                if batch.step == epochs * epoch:
                    break
    spans = [(1, epoch), (epoch, 2 * epoch)][:epochs]
    return {
        "rates": [(last - start) * len(slots) / (clock[last] - clock[start]) for start, last in spans],
        "requests": [first, network.counts["requests"] - first],
        "bytes": network.counts["bytes"],
    }


def turn(cluster, both, folder, has_cache, step_ms):
    """Return both nodes' figures, from empty caches."""
    running = []
    for node in both:
        shutil.rmtree(node.folder / "cache/shards", ignore_errors=True)
    os.sync()
    for rank, node in enumerate(both):
        command = [sys.executable, "-m", "benchmarks.cache", "--as-node", folder, cluster.address, node.ip]
        command += [rank, 2 if has_cache else 1, step_ms]
        environment = {"VITRAIL_CACHE_GB": "" if has_cache else "0"}
        running.append(node.popen(command, env=environment, stdout=subprocess.PIPE))
    figures = [json.loads(re.search(rb'{"rates".*}', each.communicate()[0])[0]) for each in running]
    print(f"cache {has_cache}: {figures}", file=sys.stderr, flush=True)
    return figures


def rows(uncached, cached, size):
    def rate(turns, epoch):
        return statistics.median(sum(node["rates"][epoch] for node in both) for both in turns)

    first, second = (max(sum(node["requests"][epoch] for node in both) for both in cached) for epoch in (0, 1))
    fetched = max(node["bytes"] for both in cached for node in both)
    return [
        Row("The first epoch", "no cache", rate(cached, 0), rate(uncached, 0), "images/s", 0.9),
        Row("The second epoch", "no cache", rate(cached, 1), rate(uncached, 0), "images/s", None),
        Row("Requests in the second epoch", "the first", second, first, "requests", 0.01, higher_is_better=False),
        Row("The most that a node fetched", "the shards", fetched / 1e6, size / 1e6, "MB", 1.3, higher_is_better=False),
    ]


def main(samples, rounds, step_ms):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = stack.enter_context(nodes.cluster(isolated=True, start=False))
        os.environ.update(stack.enter_context(servers.minio(folder / "minio", cluster.host)))
        os.environ["VITRAIL_CACHE"] = str(folder / "cache")
        index = shards.repeated(shards.images_in(shards.PHOTOS), samples, servers.new_bucket())
        (folder / "index").write_bytes(pickle.dumps(index))
        both = [cluster.add_node(cpus=2), cluster.add_node(cpus=2)]
        turns = [
            [turn(cluster, both, folder, has_cache, step_ms) for has_cache in (False, True)] for _ in range(rounds)
        ]
        publish("cache", rows(*zip(*turns, strict=True), sum(index.shard_table()["size"])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one round")
    parser.add_argument("--step-ms", type=int, default=0, help="that a step waits, as if for a GPU")
    parser.add_argument("--as-node", nargs=6, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_node:
        where, head, own_ip, *numbers = arguments.as_node
        print(json.dumps(as_node(Path(where), head, own_ip, *map(int, numbers))))
    else:
        main(10_240, 1 if arguments.quick else 3, arguments.step_ms)
