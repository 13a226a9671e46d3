"""A ViT's training step against timm's: the same precision, fused AdamW, clipping and soft targets.

python -m benchmarks.step [--quick]
"""

import argparse
import itertools
import time

import torch

from benchmarks.compare import Row, alternate, publish
from tests.jobs.local import alone
from vitrail.model.families import describe
from vitrail.model.families.networks import initial_tensors
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner

OPTIMIZATION = Optimization(steps=10**6, lr=1e-4)


def random_batch(architecture, count, device):
    images = torch.randn(count, 3, architecture.resolution, architecture.resolution, device=device)
    return images, torch.randn(count, architecture.classes, device=device).softmax(1)


def our_step(architecture, count, world, compiled=False, **options):
    """A function that takes one step on a fixed batch: by default in bf16 on a GPU, and in fp32 on a CPU."""
    replica = load_replica(
        architecture, initial_tensors(architecture, 0), Execution(compile=compiled, **options), world
    )
    learner, steps = Learner(replica, OPTIMIZATION, ClassificationLoss(), count * world.size), itertools.count(1)
    images, targets = random_batch(architecture, count, world.device)
    weights = torch.ones(count, device=world.device)
    return lambda: learner.step(next(steps), {"image": images, "targets": targets, "weights": weights})


def timm_step(architecture, count, world, compiled=False):
    from timm.models.vision_transformer import VisionTransformer

    a, device = architecture, world.device
    with device:
        network = VisionTransformer(
            a.resolution, a.patch_size, num_classes=a.classes, embed_dim=a.width, depth=a.depth, num_heads=a.heads
        )
    optimizer = torch.optim.AdamW(network.parameters(), OPTIMIZATION.lr, weight_decay=0.1, fused=True)
    if compiled:  # whole, as timm's own script does; but a deep network that way takes minutes to compile
        for module in [network] if a.depth <= 12 else network.blocks:
            module.compile()
    images, targets = random_batch(a, count, device)

    def step():
        with torch.autocast(device.type, torch.bfloat16, enabled=device.type == "cuda"):
            loss = torch.nn.functional.cross_entropy(network(images), targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(network.parameters(), OPTIMIZATION.clip, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    return step


def seconds_each(function, calls, device):
    def now():
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        return time.perf_counter()

    started = now()
    for _ in range(calls):
        function()
    return (now() - started) / calls


def race(steps, count, calls, rounds, device):
    """Each contender's median images/s."""
    timers = {name: lambda step=step: count / seconds_each(step, calls, device) for name, step in steps.items()}
    return alternate(timers, rounds)


def compare(architecture, count, rounds, world):
    steps = {"ours": our_step(architecture, count, world), "timm": timm_step(architecture, count, world)}
    for step in steps.values():
        step()
    rates = race(steps, count, 1, rounds, world.device)
    work = f"{architecture.name} training step, {count} images of {architecture.resolution} px, fp32"
    return Row(work, "timm", rates["ours"], rates["timm"], "images/s", 1.08)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    cases = [("ViT-S/16", 2, 1)] if quick else [("ViT-S/16", 16, 9), ("ViT-B/16", 16, 7)]
    with alone() as world:
        publish("step", [compare(describe(name), count, rounds, world) for name, count, rounds in cases])


if __name__ == "__main__":
    main()
