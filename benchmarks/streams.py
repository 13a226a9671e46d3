"""Streams that resume late, pause, run long and run side by side: python -m benchmarks.streams [--quick]"""

import argparse
import sys
import tempfile
import threading
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import psutil

from benchmarks import shards
from benchmarks.compare import Row, alternate, publish
from vitrail.cluster.ray.connect import connect
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.sampling.sampler import StreamOptions, TrainSampler

MIB = 2**20
BATCH_SIZE = 64
SLOTS = range(BATCH_SIZE)


def endless(sampler, start=1, **options):
    return closing(stream(sampler, range(start, 10**9), SLOTS, StreamOptions(in_process_seconds=0, **options)))


def resuming(sampler, rounds):
    def first_batch(step):
        began = time.perf_counter()
        with endless(sampler, step) as batches:
            next(batches)
            seconds = time.perf_counter() - began
        time.sleep(0.5)  # for the tasks that were under way
        return seconds

    first_batch(1)  # starts the decoding processes
    seconds = alternate({"late": lambda: first_batch(1_000_000), "early": lambda: first_batch(10)}, rounds)
    return [Row("First batch at step 1,000,000", "at step 10", seconds["late"], seconds["early"], "s", 1.2, False)]


def pausing(sampler, seconds, buffer_mb=256):
    from ray._private import internal_api

    def store():
        return internal_api.get_memory_info_reply(internal_api.get_state_from_address()).store_stats

    most = 0
    with endless(sampler, buffer_mb=buffer_mb) as batches:
        for _ in range(2):
            deque(islice(batches, 20), 0)
            for _ in range(2 * seconds):
                time.sleep(0.25)
                most = max(most, store().object_store_bytes_used)
        spilled = store().spilled_bytes_total
    return [
        Row("Object store in use while the trainer is paused", "buffer_mb", most / MIB, buffer_mb, "MiB", 1, False),
        Row("Spilled while the trainer is paused", "buffer_mb", spilled / MIB, buffer_mb, "MiB", 0, False),
    ]


def running_long(sampler, steps):
    def heap_after(count):
        deque(islice(batches, count), 0)
        memory = psutil.Process().memory_info()
        return (memory.rss - memory.shared) / MIB

    with endless(sampler, buffer_mb=10) as batches:  # small chunks, so that the run crosses segments
        early, late = heap_after(steps // 5), heap_after(steps - steps // 5)
    return [Row(f"Consumer's memory after {steps:,} steps", f"after {steps // 5:,}", late, early, "MiB", 1.1, False)]


@dataclass(frozen=True)
class SlowFeed(TrainSampler):
    """Each task waits as it would for slow storage, and writes down when it did."""

    log: str = ""

    def picks(self, steps, slots):
        began = time.time()
        time.sleep(2)
        with open(self.log, "a") as file:
            file.write(f"{began} {time.time()}\n")
        return super().picks(steps, slots)


def side_by_side(sampler, folder, streams, seconds, readers=3):
    import ray

    from benchmarks.streams import SlowFeed  # by a name that decoding processes can import

    holder = ray.util.placement_group([{"CPU": ray.cluster_resources()["CPU"]}])
    ray.get(holder.ready())  # as training workers would, hold every CPU
    warm, done = threading.Semaphore(0), threading.Event()

    def consume(log):
        slow = SlowFeed(sampler.datasets, sampler.weights, BATCH_SIZE, 0, sampler.spec, log=str(log))
        with endless(slow, buffer_mb=2, readers=readers) as batches:
            try:
                deque(islice(batches, 2 * readers), 0)
            finally:
                warm.release()
            while not done.is_set():
                next(batches)

    logs = [folder / f"reads-{number}" for number in range(streams)]
    with ThreadPoolExecutor(streams) as pool:
        consumers = pool.map(consume, logs)
        for _ in logs:
            warm.acquire()
        # Each reader is a process that takes seconds of CPU to start, and a stream can be going before the last has.
        deadline = time.monotonic() + 240
        while psutil.cpu_percent(3) > 80 and time.monotonic() < deadline:
            pass
        start = time.time()
        time.sleep(seconds + 2)
        done.set()
        list(consumers)

    def in_flight(log):
        spans = (map(float, line.split()) for line in log.read_text().splitlines())
        return sum(max(0, min(end, start + seconds) - max(began, start)) for began, end in spans) / seconds

    print("Reads in flight, by stream:", *(f"{in_flight(log):.1f}" for log in logs), file=sys.stderr)
    work = f"Mean reads in flight for the worst of {streams} streams, on {holder.bundle_specs[0]['CPU']:g} busy CPUs"
    return [Row(work, "readers", min(map(in_flight, logs)), readers, "reads", 0.67)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="short runs, and 2 streams side by side")
    parser.add_argument("--only-side-by-side", action="store_true", help="the last row alone")
    arguments = parser.parse_args()
    quick, rows = arguments.quick, []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        photos = shards.training_sampler(shards.repeated(shards.images_in(shards.PHOTOS), 1000, folder / "a"), 64, 224)
        small = shards.training_sampler(shards.repeated(shards.images_in(shards.CIFAR), 20_000, folder / "b"), 64, 32)
        with connect(None, log_file=folder / "ray.log", min_cpus=8):
            if not arguments.only_side_by_side:
                rows += resuming(photos, 3 if quick else 9)
                rows += pausing(photos, 3 if quick else 8)
                rows += running_long(small, 500 if quick else 5000)
            rows += side_by_side(small, folder, 2 if quick else 16, 5 if quick else 12)
    publish("streams", rows)


if __name__ == "__main__":
    main()
