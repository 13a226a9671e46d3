"""The stream from MinIO with 30 ms added, beside a local disk: python -m benchmarks.cache [--quick]

Each turn streams one epoch of full-size photographs through Ray Data. The first from S3 starts with an empty cache.
MinIO and the delaying proxy run on the cores that decode, so a row says how much of them MinIO takes.
"""

import argparse
import contextlib
import os
import shutil
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import psutil

from benchmarks import shards
from benchmarks.compare import Row, alternate, publish
from benchmarks.loaders import BATCH_SIZE, OPTIONS
from tests import servers
from tests.proxy import proxy
from vitrail.cluster.ray.connect import connect
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.sampling import order

LOCAL, FIRST, LATER = "local", "S3, first epoch", "S3, later epoch"


class Epochs:
    """Times epochs of `groups` groups of steps. A group shares its runs, and its batches arrive together."""

    def __init__(self, group, groups, network):
        self.group, self.steps, self.network = group, group * groups, network
        (self.minio,) = (child for child in psutil.Process().children() if child.name() == "minio")
        self.requests, self.minio_cores = defaultdict(list), defaultdict(list)

    def rate(self, name, index, number):
        """Images a second in the steady state, as in a long epoch.

        The clock starts when the second group arrives, since the first is read in small pieces. It stops at the last
        but one, so that the readers are as far ahead at its stop as at its start. All of the requests are counted.
        """
        os.sync()  # or the kernel writes the files of one turn out during another
        self.network.counts.clear()
        steps = range((number - 1) * self.steps + 1, number * self.steps + 1)
        start, stop = steps[self.group], steps[-2 * self.group]
        clock, minio = {}, {}
        for batch in stream(shards.training_sampler(index, BATCH_SIZE, 224), steps, range(BATCH_SIZE), OPTIONS):
            if batch.step in (start, stop):
                clock[batch.step], minio[batch.step] = time.perf_counter(), sum(self.minio.cpu_times()[:2])
        seconds = clock[stop] - clock[start]
        self.requests[name].append(self.network.counts["requests"])
        self.minio_cores[name].append((minio[stop] - minio[start]) / seconds)
        return (stop - start) * BATCH_SIZE / seconds


def rows(rates, epochs):
    first, later = statistics.median(epochs.requests[FIRST]), max(epochs.requests[LATER])
    minio, cores = statistics.median(epochs.minio_cores[FIRST]), psutil.cpu_count()
    work, peer = "The stream from MinIO, 30 ms added to each request", "the stream from a local disk"
    return [
        Row(f"{work}: first epoch", peer, rates[FIRST], rates[LOCAL], "images/s", 0.85),
        Row(f"{work}: later epochs", peer, rates[LATER], rates[LOCAL], "images/s", 0.95),
        Row("Requests in a later epoch", "the first epoch", later, first, "requests", 0.01, higher_is_better=False),
        Row("MinIO's own work in the first epoch", "the machine", minio, cores, "cores", None, higher_is_better=False),
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one short round")
    groups, rounds = (5, 1) if parser.parse_args().quick else (8, 15)
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        os.environ.update(stack.enter_context(servers.minio(folder / "minio")), VITRAIL_CACHE=str(folder / "cache"))
        os.environ.pop("VITRAIL_CACHE_GB", None)
        images = shards.images_in(shards.PHOTOS)
        mean = sum(map(len, images)) / len(images)
        group = order.default_read_run(shards.IMAGENET_SAMPLES, mean, BATCH_SIZE, class_sorted=False)
        samples = groups * group * BATCH_SIZE
        local, remote = (shards.repeated(images, samples, at) for at in (folder / "local", servers.new_bucket()))
        network = stack.enter_context(proxy(os.environ["AWS_ENDPOINT_URL"], delay=0.03))
        os.environ["AWS_ENDPOINT_URL"] = network.url
        stack.enter_context(connect(None, log_file=folder / "ray.log"))
        Epochs(group, 4, network).rate("warm-up", remote, 1)  # the readers start, and open their connections
        epochs = Epochs(group, groups, network)

        def first():
            shutil.rmtree(folder / "cache/shards")
            return epochs.rate(FIRST, remote, 1)

        turns = {LOCAL: lambda: epochs.rate(LOCAL, local, 1), FIRST: first}
        rates = alternate(turns | {LATER: lambda: epochs.rate(LATER, remote, 2)}, rounds)
    publish("cache", rows(rates, epochs))


if __name__ == "__main__":
    main()
