"""A long list on a large index, and a stream over a third of the photographs: python -m benchmarks.subsets CHECK...

plan: a Parquet list of a random third of a synthetic index of 300M samples. It needs 10 GB of temporary disk.
stream: a random third of the photographs against all of them, from a local disk and from MinIO with 30 ms added.
"""

import argparse
import contextlib
import dataclasses
import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import scale, shards
from benchmarks.compare import Row, alternate, publish
from benchmarks.heap import watched
from benchmarks.loaders import BATCH_SIZE, OPTIONS
from benchmarks.rate import images_per_second
from tests import servers
from tests.proxy import proxy
from vitrail.cluster.ray.connect import connect
from vitrail.pipeline.loading.stream import stream
from vitrail.pipeline.sampling.masks import SampleMask

JOB = """
name: listed
datasets:
  train: {shards: "shards/{0000000..%07d}.tar", only: list.parquet}
stages:
  pretrain: {kind: pretrain, model: ViT-B/16, train: train, epochs: 1, batch_size: 4096}
"""


def write_list(file, samples):
    """Return the number of entries. The index's keys repeat, so each has its shard too."""
    random, step, entries = np.random.default_rng(0), 1000 * scale.SHARD_SAMPLES, 0
    keys = pa.array([f"{number:04}" for number in range(scale.SHARD_SAMPLES)])
    with pq.ParquetWriter(file, pa.schema({"shard": "string", "key": "string"})) as writer:
        for start in range(0, samples, step):
            shard, key = np.divmod(np.flatnonzero(random.random(step) < 1 / 3), scale.SHARD_SAMPLES)
            names = pa.array([f"{start // scale.SHARD_SAMPLES + number:07}.tar" for number in range(1000)])
            writer.write_table(pa.table({"shard": names.take(shard), "key": keys.take(key)}))
            entries += len(key)
    return entries


def plan(folder, millions):
    index = scale.synthetic_index(folder / "shards", millions * 10**6)
    entries = write_list(folder / "list.parquet", index.samples)
    (folder / "job.yaml").write_text(JOB % (index.shard_count - 1))
    for turn in ("the first plan", "a later plan"):
        planned = watched("-m", "vitrail.jobs", "plan", folder / "job.yaml", "--json")
        assert json.loads(planned.output)["stages"]["pretrain"]["steps"] == -(-entries // 4096)
        work = f"{entries / 1e6:.0f}M of {millions}M: {turn}"
        yield Row(work, "a minute", planned.seconds, 60, "s", 1, False)
        yield Row(f"{work}'s heap", "the limit", planned.heap_mb, 1000, "MB", 1, False)


def streams(folder, samples=12_000):
    def rate(sampler):
        with contextlib.closing(stream(sampler, range(1, 10**6), range(BATCH_SIZE), OPTIONS)) as batches:
            return images_per_second((len(batch.ids) for batch in batches), seconds=6, warm_up=2)

    mask = SampleMask.write(str(folder / "third"), np.packbits(np.random.default_rng(0).random(samples) < 1 / 3))
    with contextlib.ExitStack() as stack:
        os.environ.update(stack.enter_context(servers.minio(folder / "minio")), VITRAIL_CACHE_GB="0")
        images, places = shards.images_in(shards.PHOTOS), {"a local disk": folder / "local", "S3": servers.new_bucket()}
        indexes = {name: shards.repeated(images, samples, place) for name, place in places.items()}
        os.environ["AWS_ENDPOINT_URL"] = stack.enter_context(proxy(os.environ["AWS_ENDPOINT_URL"], delay=0.03)).url
        stack.enter_context(connect(None, log_file=folder / "ray.log"))
        for name, index in indexes.items():
            whole = shards.training_sampler(index, BATCH_SIZE, 224)
            third = dataclasses.replace(whole, datasets=(whole.datasets[0].narrowed("third", mask),))
            rate(whole)  # the readers start
            rates = alternate({"third": lambda: rate(third), "whole": lambda: rate(whole)}, 3)  # noqa: B023
            target = None if name == "S3" else 0.9
            yield Row(f"A random third, from {name}", "all", rates["third"], rates["whole"], "images/s", target)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=["plan", "stream"])
    parser.add_argument("--millions", type=int, default=300)
    arguments = parser.parse_args()
    for check in arguments.checks:
        with tempfile.TemporaryDirectory() as name:
            os.environ["VITRAIL_CACHE"] = f"{name}/cache"
            rows = plan(Path(name), arguments.millions) if check == "plan" else streams(Path(name))
            publish(f"subsets-{check}", list(rows))
