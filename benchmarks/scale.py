"""Indexes the size of ImageNet-21k, JFT-30M and JFT-300M: planning, addresses, slices and few-shot support sets.

The indexes are written by the product's own writer, from made-up records. The shards are files with no content.
The job scores a held-out hundredth of its shards and a set of 100,000. Its first `plan` searches the whole training set
for their images, and later ones find the answer in the node's cache.
The full run needs 8 GB of temporary disk, and as much free memory. A cold figure is taken with the index dropped from
the page cache, and a warm one after a pass over all of it.
"""

import argparse
import json
import os
import pickle
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.compare import Row, publish
from benchmarks.heap import watched
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.index.layout import RECORD
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.sampling.support import support_sets

CLASSES = 21_843
SHARD_SAMPLES = 1_000
IMAGE_BYTES = 100_000
BATCH = 4096
JOB = """
name: scale
datasets:
  train: {shards: &shards "shards/{0000000..%07d}.tar", slice: [0, 0.99]}
  holdout: {shards: *shards, slice: [0.99, 1]}
  val: val
stages:
  pretrain: {kind: pretrain, model: ViT-B/16, train: train, eval: [holdout, val], epochs: 7, batch_size: 4096}
"""


def synthetic_index(folder: Path, samples: int, seed: int = 0) -> Index:
    import pyarrow as pa

    from vitrail.pipeline.index.indexing import FOLDER, IndexRequest
    from vitrail.pipeline.index.writer import IndexWriter, Numbering
    from vitrail.pipeline.sources.account import Account
    from vitrail.pipeline.sources.shards import Source, list_shards

    folder.mkdir()
    count = samples // SHARD_SAMPLES
    for number in range(count):
        path = f"{folder}/{number:07}.tar"
        if number % 10_000:
            os.link(f"{folder}/{number - number % 10_000:07}.tar", path)
        else:
            Path(path).touch()
    source = Source((str(folder),))
    wanted = IndexRequest(source, list_shards(source))
    rng = np.random.default_rng(seed)
    chunk = 100 * SHARD_SAMPLES
    records = np.zeros(chunk, RECORD)
    records["offset"] = np.arange(chunk) % SHARD_SAMPLES * (IMAGE_BYTES + 2048) + 1536
    keys = pa.array([f"{i % SHARD_SAMPLES:04}" for i in range(chunk)])
    location = f"{folder}/{FOLDER}/{wanted.index_name}"
    with IndexWriter(location, 1, Numbering(CLASSES)) as writer:
        for _ in range(samples // chunk):
            records["length"] = rng.integers(IMAGE_BYTES // 2, IMAGE_BYTES, size=chunk)
            records["checksum"] = rng.integers(1 << 32, size=chunk)
            writer.add(records, rng.integers(CLASSES, size=(chunk, 1), dtype=np.int32), keys)
        _, sizes, stamps = zip(*wanted.listing.shards, strict=True)
        table = {"name": wanted.names, "size": sizes, "stamp": stamps, "samples": [SHARD_SAMPLES] * count}
        table |= {"content": [0] * count, "probe": [0] * count, "problem": [None] * count}
        writer.finish(table, {"cls": samples, "jpg": samples}, left_out=0, account=Account())
    return Index(location, str(folder))


def sampler_of(pickled: Path, kept: tuple[float, float] = (0, 1)) -> TrainSampler:
    return TrainSampler(
        (Dataset("all", pickle.loads(pickled.read_bytes()), kept),), (1,), BATCH, 0, one_view(224, Crop("inception"))
    )


def addresses(sampler: TrainSampler, steps: range) -> int:
    """All that a reader looks up for these steps."""
    [dataset] = sampler.datasets
    ids = sampler.picks(steps, range(BATCH))[1].ravel()
    dataset.index.shard_url(int(dataset.index.locate(ids).shard[0]))
    return len(dataset.labels(ids))


def drop_from_cache(index: Index) -> None:
    for name in index.manifest["files"]:
        with open(f"{index.files.folder}/{name}", "rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def address_rate(sampler: TrainSampler, length: int, apart: int) -> float:
    start = time.perf_counter()
    count = sum(addresses(sampler, range(step, step + length)) for step in range(1, 500_000, apart))
    return count / (time.perf_counter() - start)


def as_worker(pickled: Path) -> dict[str, float]:
    """What a new process does, from the pickle that it is sent."""
    figures, sampler = {}, sampler_of(pickled)
    index = sampler.datasets[0].index
    for name, kept in (("first", (0, 1)), ("slice", (0.1, 0.2))):
        drop_from_cache(index)
        start = time.perf_counter()
        addresses(sampler_of(pickled, kept), range(512_345, 512_346))
        figures[name] = time.perf_counter() - start
    drop_from_cache(index)
    figures["cold"] = address_rate(sampler, sampler.read_runs[0], 20_000)
    start = time.perf_counter()
    chosen = support_sets(Dataset("all", index), shots=10, repeats=3, seed=0)
    figures["support"] = time.perf_counter() - start
    assert (index.labels(chosen.ravel()).reshape(chosen.shape) == np.arange(CLASSES)[:, None]).all()
    # Readers of S3 ask for whole runs. Single steps are the worst case: no two addresses are neighbours.
    return figures | {
        "runs": address_rate(sampler, sampler.read_runs[0], 20_000),
        "steps": address_rate(sampler, 1, 2_000),
    }


def measure(samples: int) -> list[Row]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        index = synthetic_index(folder / "shards", samples)
        synthetic_index(folder / "val", 100_000, seed=1)
        os.environ["VITRAIL_CACHE"] = str(folder / "cache")
        (folder / "job.yaml").write_text(JOB % (index.shard_count - 1))
        (folder / "index.pickle").write_bytes(pickle.dumps(index))
        drop_from_cache(index)
        first = watched("-m", "vitrail.jobs", "plan", folder / "job.yaml", "--json")
        drop_from_cache(index)
        plan = watched("-m", "vitrail.jobs", "plan", folder / "job.yaml", "--json")
        trained = Dataset("train", index, (0, 0.99)).samples
        assert json.loads(plan.output)["stages"]["pretrain"]["steps"] == -(-7 * trained // BATCH)
        worker = watched("-m", "benchmarks.scale", "--as-worker", folder / "index.pickle")
        hot = sum(size for file, size in index.manifest["files"].items() if not file.startswith("keys"))
    figures = json.loads(worker.output)
    size = f"{samples / 1e6:g}M samples"
    return [
        Row(
            f"{size}: first plan, which seeks seen images", "a later one", first.seconds, plan.seconds, "s", None, False
        ),
        Row(f"{size}: a later plan", "the limit", plan.seconds, 15, "s", 1, False),
        Row(f"{size}: driver's heap", "the limit", first.heap_mb, 1000, "MB", 1, False),
        Row(f"{size}: worker's heap", "the limit", worker.heap_mb, 1000, "MB", 1, False),
        Row(f"{size}: first addresses, step 512,345, cold", "the limit", figures["first"], 2, "s", 1, False),
        Row(f"{size}: the same in a slice", "the limit", figures["slice"], 2, "s", 1, False),
        Row(f"{size}: addresses, whole runs, cold", "the floor", figures["cold"], 500_000, "a second", 1),
        Row(f"{size}: addresses, whole runs, warm", "the floor", figures["runs"], 500_000, "a second", 1),
        Row(f"{size}: addresses, single steps, warm", "the floor", figures["steps"], 500_000, "a second", 1),
        Row(f"{size}: hot index", "the limit", hot / samples, 32, "bytes a sample", 1, False),
        Row(f"{size}: three 10-shot support sets", "a minute", figures["support"], 60, "s", None, False),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="one index of 2M samples")
    parser.add_argument("--millions", type=int, nargs="+", default=[14, 30, 300])
    parser.add_argument("--as-worker", type=Path, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.as_worker:
        print(json.dumps(as_worker(arguments.as_worker)))
    else:
        sizes = [2] if arguments.quick else arguments.millions
        publish("scale", [row for millions in sizes for row in measure(millions * 1_000_000)])


if __name__ == "__main__":
    main()
