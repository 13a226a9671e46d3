"""What DINO learns on Fashion-MNIST, by kNN: from new weights, and from DINOv2-S.

python -m benchmarks.dino_accuracy {plain,whole,adapt,wreck}... [--set key=value]...

plain: DINO alone from new weights. whole: the same with iBOT and KoLeo.
adapt: from DINOv2-S with every default. wreck: the same with the rate and the schedule of a new network.
Each runs in this process, and prints its curve. The first 20,000 training and 3,000 test images are used.
"""

import argparse
import logging
import tempfile
import time
from pathlib import Path

from benchmarks.compare import RESULTS
from benchmarks.small_jobs import write_small_fashion
from tests.jobs.executor import LocalRun
from vitrail.jobs.output import journal
from vitrail.jobs.task import Diverged

SMALL = {"name": "dino", "local_crops": 2, "local_resolution": 14, "prototypes": 512, "momentum": 0.98}
SMALL |= {"head": {"width": 256, "bottleneck": 64}, "teacher_temperature": 0.04}
NEW = {
    "model": {"name": "ViT-Ti/7", "width": 64, "depth": 4, "heads": 4, "mlp": 256},
    "resolution": 28,
    "steps": 3000,
    "batch_size": 64,
    "optimizer": {"lr": 2e-3, "weight_decay": 0.01, "warmup_steps": 300},
    "probes": {"near": {"kind": "knn", "train": "train", "eval": ["test"], "every": 750}},
}
TRAINED = {
    "from": "hf://facebook/dinov2-small",
    "objective": {"name": "dino", "local_crops": 2, "prototypes": 4096},
    "resolution": 56,
    "steps": 300,
    "batch_size": 32,
    "probes": {"near": {"kind": "knn", "train": "bank", "eval": ["queries"], "every": 50}},
}
STAGES = {
    "plain": NEW | {"objective": SMALL | {"ibot": 0, "koleo": 0}},
    "whole": NEW | {"objective": SMALL},
    "adapt": TRAINED,
    "wreck": TRAINED
    | {
        "objective": TRAINED["objective"] | {"heads_first_steps": 0, "head_lr_scale": 1},
        "optimizer": {"lr": 3.5e-4, "weight_decay": 0.04, "end_weight_decay": 0.4},
    },
}


def run(name, data, overrides):
    datasets = {"train": str(data / "train"), "test": str(data / "test")}
    datasets |= {
        "bank": {"shards": datasets["train"], "limit": 2000},
        "queries": {"shards": datasets["test"], "limit": 1000},
    }
    stage = {"kind": "pretrain", "train": "train", "log_every": 1} | STAGES[name]
    with tempfile.TemporaryDirectory() as output:
        job, started = {"name": name, "output": output, "datasets": datasets, "stages": {"dino": stage}}, time.time()
        try:
            LocalRun()(job, *(f"stages.dino.{each}" for each in overrides))
        except Diverged as error:
            print(error)
        history = journal.history(f"{output}/stages/dino/1")
    [knn] = [values for metric, values in history.items() if metric.endswith("knn_top1")]
    print(f"{name}, {time.time() - started:.0f} s\n| Step | kNN top-1 | Effective rank | Spread |\n|--:|--:|--:|--:|")
    for step, top1 in knn.items():
        rank, spread = (history[f"train/{part}"][max(step, 1)] for part in ("effective_rank", "spread"))
        print(f"| {step:,} | {100 * top1:.1f} | {rank:.1f} | {spread:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+", choices=STAGES)
    parser.add_argument("--set", action="append", default=[], help="a key of the stage, and its value")
    arguments, data = parser.parse_args(), Path(RESULTS, "small-fashion")
    logging.basicConfig(level=logging.INFO, format="%(message)s")
    if not data.exists():
        write_small_fashion(data)
    for name in arguments.runs:
        run(name, data, arguments.set)


if __name__ == "__main__":
    main()
