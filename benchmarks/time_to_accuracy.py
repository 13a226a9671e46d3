"""Fashion-MNIST from new weights, our recipe beside a plain timm and AdamW loop: python -m benchmarks.time_to_accuracy

It takes 45 minutes. With `--tune plain KEY=VALUE...` or `--tune ours KEY=VALUE...` it runs one short trial on one core
instead, which trains on the first 50,000 training images and is scored on the other 10,000.
"""

import argparse
import dataclasses
import json
import math
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import timm.optim
import torch
import torch.nn.functional as F
import yaml

from benchmarks.compare import RESULTS, Row, publish
from benchmarks.small_jobs import read_fashion, write_fashion
from tests.jobs.driver import COMMAND
from tests.jobs.executor import LocalRun
from vitrail.jobs.commands.recipes import FOLDER

RECIPE = FOLDER / "pretrain-fashion-mnist.yaml"
DATA = RESULTS / "data" / "fashion"
SEEDS = 0, 1, 2
PLAIN_SECONDS, TRIAL_SECONDS = 600, 100  # `seconds=` sets a trial's
TUNED_ON = 50_000


@dataclasses.dataclass(frozen=True)
class Plain:
    """The loop's tuned settings."""

    lr: float = 2e-3
    batch_size: int = 64
    weight_decay: float = 0.05
    beta2: float = 0.99
    warmup: float = 0.15  # of the time
    schedule: str = "linear"
    flip: bool = False
    label_smoothing: float = 0.1
    weight_init: str = "jax"  # timm's name for it


def plain_loop(settings, train, test, seed, seconds, clock):
    """Top-1 after `seconds` of training on tensors in memory. The schedule follows the clock, so it uses them all."""
    torch.manual_seed(seed)
    model = yaml.safe_load(RECIPE.read_text())["stages"]["pretrain"]["model"]
    network = timm.models.VisionTransformer(
        img_size=28,
        patch_size=int(model["name"].partition("/")[2]),
        num_classes=10,
        embed_dim=model["width"],
        depth=model["depth"],
        num_heads=model["heads"],
        mlp_ratio=model["mlp"] / model["width"],
        weight_init=settings.weight_init,
    )
    groups = timm.optim.param_groups_weight_decay(network, settings.weight_decay, network.no_weight_decay())
    optimizer = torch.optim.AdamW(groups, betas=(0.9, settings.beta2), fused=True)

    def inputs(pixels):
        return (pixels[:, None] / 127.5 - 1).expand(-1, 3, -1, -1)

    def batches():
        while True:
            yield from torch.randperm(len(train[0])).split(settings.batch_size)[:-1]

    started, seen = clock(), 0
    for chosen in batches():
        if (done := (clock() - started) / seconds) >= 1:
            break
        decayed = max(0, done - settings.warmup) / (1 - settings.warmup)
        share = 1 - decayed if settings.schedule == "linear" else (1 + math.cos(math.pi * decayed)) / 2
        for group in optimizer.param_groups:
            group["lr"] = settings.lr * min(done / settings.warmup, share)
        pixels, labels = train[0][chosen], train[1][chosen]
        if settings.flip:
            pixels = torch.where(torch.rand(len(chosen), 1, 1) < 0.5, pixels.flip(2), pixels)
        F.cross_entropy(network(inputs(pixels)), labels, label_smoothing=settings.label_smoothing).backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        seen += len(chosen)
    with torch.no_grad():
        predicted = torch.cat([network.eval()(inputs(part)).argmax(1) for part in test[0].split(500)])
    print(f"The plain loop took {seen / len(train[0]):.1f} epochs.", flush=True)
    return (predicted == test[1]).double().mean().item()


def tensors(split):
    images, labels = read_fashion(split)
    return torch.tensor(images), torch.tensor(labels).long()


def job_in(folder):
    """The recipe, unedited, beside its data."""
    Path(folder, "data").symlink_to(DATA.parent)
    Path(folder, RECIPE.name).write_text(RECIPE.read_text())
    return Path(folder, RECIPE.name)


def ours(seed):
    """Top-1, and the seconds from the command's start to its end."""
    with tempfile.TemporaryDirectory() as folder:
        job, started = job_in(folder), time.monotonic()
        subprocess.run([*COMMAND, "run", job, f"seed={seed}"], cwd=folder, check=True, capture_output=True)
        seconds = time.monotonic() - started
        summary = json.loads(Path(folder, "runs", RECIPE.stem, "summary.json").read_text())
    return summary["stages"]["pretrain"]["metrics"]["test/top1"], seconds


def tune(side, changes):
    torch.set_num_threads(1)
    started = time.process_time()
    if side == "plain":
        given = {key: yaml.safe_load(value) for key, value in (each.split("=") for each in changes)}
        seconds = given.pop("seconds", TRIAL_SECONDS)
        parts = zip(*(column.tensor_split([TUNED_ON]) for column in tensors("train")), strict=True)
        top1 = plain_loop(Plain(**given), *parts, 0, seconds, time.process_time)
    else:
        held_out = [
            f"datasets.train.slice=[0, {5 / 6}]",
            f"datasets.test={{shards: {DATA}/train, slice: [{5 / 6}, 1]}}",
        ]
        with tempfile.TemporaryDirectory() as folder:
            given = (f"stages.pretrain.{each}" for each in changes)
            summary = LocalRun()(job_in(folder), "workers=1", *held_out, *given)
        top1 = summary["stages"]["pretrain"]["metrics"]["test/top1"]
    print(f"{side} {' '.join(changes)}: {100 * top1:.2f}% in {time.process_time() - started:.0f} CPU seconds")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tune", nargs="+", metavar=("SIDE", "KEY=VALUE"))
    arguments = parser.parse_args()
    if not DATA.exists():
        write_fashion(DATA)
    if arguments.tune:
        return tune(arguments.tune[0], arguments.tune[1:])
    results = []
    for seed in SEEDS:
        top1, seconds = ours(seed)
        print(f"seed {seed}: ours {100 * top1:.2f}% in {seconds:.0f} s", flush=True)
        theirs = plain_loop(Plain(), tensors("train"), tensors("test"), seed, PLAIN_SECONDS, time.monotonic)
        print(f"seed {seed}: plain {100 * theirs:.2f}%", flush=True)
        results.append((100 * top1, seconds, 100 * theirs))
    top1, seconds, theirs = map(statistics.mean, zip(*results, strict=True))
    peer = "a plain timm and AdamW loop"
    rows = [
        Row("Fashion-MNIST from new weights, mean top-1", peer, top1, theirs, "%", 1),
        Row("Its time", peer, seconds, PLAIN_SECONDS, "s", 0.5, False),
    ]
    return publish("time_to_accuracy", rows)


if __name__ == "__main__":
    main()
