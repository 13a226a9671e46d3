"""Packing, indexing and one epoch on real files, at two sizes ten times apart; and indexing against `tarfile`.

The class folders are hard links to the CIFAR images. Each stage runs in one new process, with no Ray, so that both
sizes take the same path and the heap is that process's. The full run needs 3 GB of temporary disk.
"""

import argparse
import os
import shutil
import tarfile
import tempfile
import time
from pathlib import Path

from benchmarks.compare import Row, alternate, publish
from benchmarks.heap import watched
from benchmarks.shards import CIFAR, images_in
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.index.indexing import FOLDER, open_index
from vitrail.pipeline.loading.local import read
from vitrail.pipeline.pack import packing
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.sources.shards import Source

CLASSES = 100
BATCH = 1000


def class_folders(folder: Path, samples: int) -> None:
    images = images_in(CIFAR)
    for number in range(CLASSES):
        (folder / f"class{number}").mkdir(parents=True)
    for number in range(samples):
        path, original = (f"{folder}/class{n % CLASSES}/{n}.jpg" for n in (number, number % len(images)))
        if number < len(images):
            Path(path).write_bytes(images[number])
        else:
            os.link(original, path)


def pack(folder: Path) -> None:
    packing.pack(f"{folder}/images", f"{folder}/shards", packing.PackOptions())


def index(folder: Path) -> None:
    shutil.rmtree(folder / "shards" / FOLDER)
    open_index(Source((f"{folder}/shards",)), write_under=None)


def epoch(folder: Path) -> None:
    dataset = Dataset("train", open_index(Source((f"{folder}/shards",)), write_under=None))
    sampler = TrainSampler((dataset,), (1,), BATCH, 0, one_view(32, Crop("inception")))
    steps = range(1, dataset.samples // BATCH + 1)
    assert sum(int(batch.weights.sum()) for batch in read(sampler, steps, range(BATCH))) == dataset.samples


def walk(folder: Path) -> None:
    """Headers alone: no label is read, no checksum taken and nothing written."""
    for shard in sorted((folder / "shards").glob("*.tar")):
        with tarfile.open(shard) as archive:
            assert [(member.name, member.offset_data, member.size) for member in archive]


STAGES = {"pack": pack, "index": index, "epoch": epoch}


def timed(work, folder: Path) -> float:
    start = time.perf_counter()
    work(folder)
    return time.perf_counter() - start


def measure(samples: int, rounds: int) -> tuple[dict[str, tuple[float, float]], dict[str, float]]:
    """For each stage, microseconds an image and the heap. With `rounds`, also the seconds of the race."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        class_folders(folder / "images", samples)
        runs = {stage: watched("-m", "benchmarks.ingest", "--stage", stage, folder) for stage in STAGES}
        contenders = {"ours": lambda: timed(index, folder), "tarfile": lambda: timed(walk, folder)}
        race = alternate(contenders, rounds) if rounds else {}
    return {stage: (float(run.output) / samples * 1e6, run.heap_mb) for stage, run in runs.items()}, race


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="2,000 and 20,000 images, too few to fill the buffers")
    parser.add_argument("--stage", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.stage:
        print(timed(STAGES[arguments.stage[0]], Path(arguments.stage[1])))
        return
    few = 2_000 if arguments.quick else 100_000
    (small, race), (large, _) = measure(few, rounds=3), measure(10 * few, rounds=0)
    rows = [Row(f"index {few:,} images", "tarfile, headers alone", *(few / s for s in race.values()), "images/s", 2)]
    for stage in STAGES:
        work, peer, target = f"{stage}, {10 * few:,} images", f"{few:,} images", None if arguments.quick else 1.3
        rows.append(Row(f"{work}: time", peer, large[stage][0], small[stage][0], "µs an image", target, False))
        rows.append(Row(f"{work}: heap", peer, large[stage][1], small[stage][1], "MB", target, False))
    publish("ingest", rows)


if __name__ == "__main__":
    main()
