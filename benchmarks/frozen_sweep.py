"""A six-trial sweep of a linear head on a frozen DINOv2, beside one `predict` pass over the same images.

Both are whole `vitrail run` commands with default settings, start-up included. The images are CIFAR-10's, at the
weights' 224 px. The weights are downloaded and the shards are indexed before any clock starts.
"""

import argparse
import subprocess
import tarfile
import tempfile
import time
from pathlib import Path

from benchmarks import shards
from benchmarks.compare import Row, publish
from tests.jobs.driver import COMMAND
from tests.jobs.samples import save, summary_of
from vitrail.model.weights.store import open_weights
from vitrail.pipeline.pack.writer import write_shards

WEIGHTS = "hf://facebook/dinov2-small"
RATES = [0.0003, 0.001, 0.003, 0.01, 0.03, 0.1]
EPOCHS = 10


def write_images(folder, count):
    """Four fifths to train on, and one to score."""
    with tarfile.open(shards.CIFAR) as tar:
        files = [each for each in tar if "train/" in each.name and each.name.endswith(".jpg")]
        chosen = [(Path(each.name).parent.name, tar.extractfile(each).read()) for each in files[:: len(files) // count]]
    names = sorted({name for name, _ in chosen})
    samples = [(f"{i:05}", data, "jpg", names.index(name)) for i, (name, data) in enumerate(chosen[:count])]
    write_shards([each for i, each in enumerate(samples) if i % 5], str(folder / "train"), names)
    write_shards(samples[::5], str(folder / "val"), names)


def seconds(folder, name, stage, in_process):
    datasets = {split: str(folder / split) for split in ("train", "val")}
    job = {"name": name, "output": str(folder / name), "datasets": datasets, "stages": {name: stage}}
    started = time.perf_counter()
    if in_process:
        from tests.jobs.executor import LocalRun

        LocalRun()(job)
    else:
        subprocess.run([*COMMAND, "run", save(job, folder / f"{name}.yaml")], check=True)
    return time.perf_counter() - started, summary_of(folder / name)["stages"][name]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--images", type=int, default=600, help="from 10 to 5,000")
    parser.add_argument("--in-process", action="store_true", help="the real driver and worker, with no Ray or MLflow")
    arguments = parser.parse_args()
    if not 10 <= arguments.images <= 5000:
        parser.error("--images must be from 10 to 5,000")
    source = {"from": f"{WEIGHTS}@{open_weights(WEIGHTS).revision}"}
    predict = source | {"kind": "predict", "data": ["train", "val"], "embeddings": True}
    sweep = source | {"kind": "finetune", "freeze_backbone": True, "train": "train", "eval": ["val"], "epochs": EPOCHS}
    sweep |= {"batch_size": 64, "optimizer": {"name": "sgd"}, "augment": {"crop": "none", "flip": False}}
    sweep |= {"sweep": {"optimizer.lr": RATES}, "select": "val/top1"}
    with tempfile.TemporaryDirectory() as name:
        write_images(folder := Path(name), arguments.images)
        one_pass, passed = seconds(folder, "predict", predict, arguments.in_process)
        swept, result = seconds(folder, "sweep", sweep, arguments.in_process)
    assert passed["metrics"]["train/count"] + passed["metrics"]["val/count"] == arguments.images
    assert [trial["status"] for trial in result["trials"]] == ["finished"] * len(RATES)
    print("Top-1 of the trials:", *(f"{trial['metrics']['val/top1']:.3f}" for trial in result["trials"]))
    work = f"{len(RATES)} trials of {EPOCHS} epochs on a frozen DINOv2 ViT-S/14, {arguments.images:,} images"
    publish("frozen_sweep", [Row(work, "one `predict` pass", swept, one_pass, "s", 1.3, higher_is_better=False)])


if __name__ == "__main__":
    main()
