"""The largest networks each take real training steps, at 224 px on real photographs, with a global batch of 2.

    python -m benchmarks.large_models [ROW...] [--quick]

A new head is zero, so the first step reaches nothing else. The second must change the first layer, and lower the loss.
Each row runs in processes of its own, so its peak memory is its own. It is compared with the bare state: 4 bytes a
parameter for each of the weights, the gradients and the optimiser's moments, over the workers that share them.
"""

import argparse
import json
import math
import resource
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import torch
import torch.distributed as dist

from benchmarks.compare import Row, publish
from tests.conftest import REAL_DATA
from vitrail.model.families import describe, sizes
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.sharding import whole
from vitrail.model.training.step import Learner
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import decode

BATCH = 2
COPIES = {"adamw": 4, "sgd": 3}  # of each parameter
CASES = {  # model, strategy, workers
    "h14": ("ViT-H/14", "ddp", 1),
    "r152x2": ("R152x2", "ddp", 1),
    "hybrid": ("R50+ViT-L/32", "ddp", 1),
    "l16-fsdp": ("ViT-L/16", "fsdp", 2),
}
QUICK = {"quick": ("R26+ViT-Ti/32", "fsdp", 2)}


def photographs():
    pixels = np.empty((BATCH, 224, 224, 3), np.uint8)
    with tarfile.open(REAL_DATA / "imagenet-photos.tar") as shard:
        members = shard.getmembers()[: 2 * BATCH]
        labels = [int(shard.extractfile(member).read()) for member in members if member.name.endswith(".cls")]
        for member, out in zip((member for member in members if not member.name.endswith(".cls")), pixels, strict=True):
            decode(shard.extractfile(member).read(), out, Crop("center"))
    return torch.from_numpy(pixels).permute(0, 3, 1, 2) / 127.5 - 1, torch.eye(1000)[labels]


def work(rank, case, optimizer, folder):
    name, parallel, workers = case
    torch.set_num_threads(max(1, torch.get_num_threads() // workers))
    world = Distributed.join(dist.FileStore(f"{folder}/store", workers), rank, workers, torch.device("cpu"))
    architecture = describe(name)
    replica = load_replica(architecture, initial_tensors(architecture, 0), Execution("fp32", parallel), world)
    settings = Optimization(
        2, optimizer, lr=1e-4 if optimizer == "adamw" else 0.03, weight_decay=0, schedule="constant"
    )
    learner = Learner(replica, settings, ClassificationLoss(), BATCH)
    images, targets = (tensor.chunk(workers)[rank] for tensor in photographs())
    first_layer = next(tensor for tensor in replica.network.state_dict().values() if tensor.ndim == 4)
    before, losses = whole(first_layer).clone(), []
    for step in (1, 2):
        start = time.perf_counter()
        loss, _, norm = learner.step(
            step, {"image": images, "targets": targets, "weights": torch.ones(len(images))}
        ).tolist()
        seconds = time.perf_counter() - start
        losses.append(world.all_reduce([loss])[0] / BATCH)
        assert math.isfinite(norm) and norm > 0, f"{name}: the gradient's norm is {norm}"
    assert losses[1] < losses[0], f"{name}: the loss went from {losses[0]} to {losses[1]}"
    assert not torch.equal(before, whole(first_layer)), f"{name}: the first layer did not change"
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    peaks = world.gather(peak)
    if world.is_main:
        Path(folder, "result.json").write_text(json.dumps({"losses": losses, "seconds": seconds, "peak": max(peaks)}))
    dist.destroy_process_group()


def measure(case):
    """With AdamW where memory allows, else with SGD; None if neither fits."""
    name, parallel, workers = case
    weights = 4 * sizes(describe(name)).parameters
    room = psutil.virtual_memory().available - workers * 1.5e9  # torch itself, activations and the allocator's slack
    optimizer = next((optimizer for optimizer, copies in COPIES.items() if copies * weights < room), None)
    if optimizer is None:
        print(f"{name}: skipped, as it needs over {3 * weights / 1e9:.1f} GB of memory", file=sys.stderr)
        return None
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.spawn(work, (case, optimizer, folder), nprocs=workers)
        result = json.loads(Path(folder, "result.json").read_text())
    layout = f"{parallel} on {workers} workers" if workers > 1 else "one worker"
    losses = " to ".join(f"{loss:.3f}" for loss in result["losses"])
    title = f"{name}, {optimizer}, {layout}: loss {losses}, {result['seconds']:.1f} s a step"
    return Row(
        title, "bare state", result["peak"] / 1e9, COPIES[optimizer] * weights / workers / 1e9, "GB a worker", None
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(CASES)}; default: all")
    parser.add_argument("--quick", action="store_true", help="one small hybrid, under FSDP")
    options = parser.parse_args()
    if unknown := set(options.rows) - CASES.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    cases = QUICK.values() if options.quick else [CASES[row] for row in options.rows or CASES]
    publish("large_models", [row for case in cases if (row := measure(case))])


if __name__ == "__main__":
    main()
