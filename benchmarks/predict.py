"""The `predict` stage, with embeddings: its rate beside `evaluate`'s, and its heap at two sizes ten times apart.

The real driver and worker run in one process, with no Ray. The rate is a ViT-Ti/16's on photographs. The heap is a
near-empty network's, on 8 px images, with as many features. The full run needs 4 GB of temporary disk.
"""

import argparse
import io
import itertools
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import shards
from benchmarks.compare import Row, alternate, publish
from benchmarks.heap import watched
from tests.jobs.executor import LocalRun

PREDICT = {"kind": "predict", "data": "images", "embeddings": True}
EVALUATE = {"kind": "evaluate", "eval": "images"}
EMPTY = {"name": "ViT-Ti/8", "depth": 1, "mlp": 8}

outputs = itertools.count()


def run(folder, stage):
    job = {"name": "job", "output": f"{folder}/{next(outputs)}", "datasets": {"images": f"{folder}/shards"}}
    return LocalRun()(job | {"stages": {"only": stage}})["stages"]["only"]


def prepare(folder, images, samples, model, resolution):
    shards.repeated(images, samples, f"{folder}/shards")
    stage = {"kind": "pretrain", "model": model, "resolution": resolution, "train": "images"}
    return run(folder, stage | {"steps": 1, "batch_size": 2})["weights"]


def rates(samples, rounds):
    with tempfile.TemporaryDirectory() as folder:
        weights = prepare(folder, shards.images_in(shards.PHOTOS), samples, "ViT-Ti/16", 96)

        def rate(stage):
            started = time.perf_counter()
            assert run(folder, stage | {"from": weights})["metrics"]["images/count"] == samples
            return samples / (time.perf_counter() - started)

        return alternate({"predict": lambda: rate(PREDICT), "evaluate": lambda: rate(EVALUATE)}, rounds)


def heap(samples):
    def ppm(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PPM")
        return file.getvalue()

    images = list(map(ppm, np.random.default_rng(0).integers(0, 256, (1000, 8, 8, 3), np.uint8)))
    with tempfile.TemporaryDirectory() as folder:
        weights = prepare(folder, images, samples, EMPTY, 8)
        found = watched("-m", "benchmarks.predict", "--once", folder, weights)
        assert int(found.output) == samples
        return found.heap_mb


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    parser.add_argument("--once", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.once:
        folder, weights = arguments.once
        job = {"name": "job", "output": str(Path(folder, "once")), "datasets": {"images": f"{folder}/shards"}}
        summary = LocalRun()(job | {"stages": {"only": PREDICT | {"from": weights}}})
        print(summary["stages"]["only"]["metrics"]["images/count"])
        return
    few, photos, rounds = (2_000, 128, 1) if arguments.quick else (100_000, 1024, 3)
    found = rates(photos, rounds)
    rows = [Row("predict, ViT-Ti/16 at 96 px", "evaluate", found["predict"], found["evaluate"], "images/s", 0.9)]
    work = f"predict, {10 * few:,} images: heap"
    publish("predict", [*rows, Row(work, f"{few:,} images", heap(10 * few), heap(few), "MB", 1.1, False)])


if __name__ == "__main__":
    main()
