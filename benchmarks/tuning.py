"""LoRA and `train_blocks` on DINOv2-S, against a full fine-tuning and peft: python -m benchmarks.tuning CHECK...

step: a step's speed in CPU time on one thread, on 8 images of 112 px.
accuracy: top-1 on the CIFAR subset and a checkpoint's size, after 150 steps at 56 px with the default rates.
"""

import argparse
import contextlib
import itertools
import tempfile
import time
from pathlib import Path

import peft
import torch

from benchmarks import backbones
from benchmarks.compare import Row, alternate, publish
from tests.jobs import local
from tests.jobs.executor import LocalRun
from tests.jobs.samples import task_of
from vitrail.jobs.task import Paused
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import new_learner

WAYS = {"every weight": {}, "`lora: 8`": {"lora": 8}, "`train_blocks: 2`": {"train_blocks": 2}}
FULL, LORA, BLOCKS = WAYS
IMAGES, SIDE = 8, 112


def timed(take_step):
    def rate():
        started = time.process_time()
        take_step()
        return IMAGES / (time.process_time() - started)

    return rate


def peft_step(images, targets):
    model, _ = backbones.classifier(backbones.MODELS["dinov2"], num_labels=10)
    model = peft.get_peft_model(
        model, peft.LoraConfig(r=8, target_modules="all-linear", modules_to_save=["classifier"])
    )
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, 1e-5, fused=True)

    def take_step():
        torch.nn.functional.cross_entropy(model(images).logits, targets).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return take_step


def step(folder):
    images, targets = torch.randn(IMAGES, 3, SIDE, SIDE), torch.randn(IMAGES, 10).softmax(1)
    batch = {"image": images, "targets": targets, "weights": torch.ones(IMAGES)}

    def our_step(world, keys):
        job = backbones.tuning("dinov2", folder, resolution=SIDE, batch_size=IMAGES, **keys)
        task, numbers = task_of(job, folder / "trial"), itertools.count(1)
        learner = new_learner(task, task.training, WorkerContext(world, None, local.Reporter()))
        return lambda: learner.step(next(numbers), dict(batch))

    with local.alone() as world:
        steps = {name: our_step(world, keys) for name, keys in WAYS.items()} | {"peft": peft_step(images, targets)}
        rates = alternate({name: timed(each) for name, each in steps.items()}, 15)
    yield Row(f"A step with {LORA}", "peft", rates[LORA], rates["peft"], "images/s", 1)
    yield Row(f"A step with {LORA}", FULL, rates[LORA], rates[FULL], "images/s", None)
    yield Row(f"A step with {BLOCKS}", FULL, rates[BLOCKS], rates[FULL], "images/s", 2)


def accuracy(folder):
    scores, sizes = {}, {}
    for number, (name, keys) in enumerate(WAYS.items()):
        job = backbones.tuning("dinov2", folder, steps=150, optimizer=None, **keys)
        task = task_of(job, folder / f"stopped-{number}")
        with local.alone() as world, contextlib.suppress(Paused):
            local.run(task, world, pause_after=1)
        sizes[name] = sum(file.stat().st_size for file in Path(task.folder, "checkpoints").rglob("*")) / 1e6
        stage = LocalRun()(job | {"output": f"{folder}/out-{number}"})["stages"]["pre"]
        scores[name] = 100 * stage["metrics"]["test/top1"]
    for name, most in ((LORA, 0.1), (BLOCKS, None)):
        yield Row(f"A checkpoint with {name}", FULL, sizes[name], sizes[FULL], "MB", most, higher_is_better=False)
        yield Row(f"Top-1 with {name}", FULL, scores[name], scores[FULL], "%", None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checks", nargs="+", choices=["step", "accuracy"])
    torch.set_num_threads(1)
    for check in parser.parse_args().checks:
        with tempfile.TemporaryDirectory() as name:
            publish(f"tuning-{check}", list({"step": step, "accuracy": accuracy}[check](Path(name))))
