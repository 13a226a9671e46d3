"""DINO on photographs with 2 + 8 views, beside lightly: python -m benchmarks.dino_speed [--model ViT-S/16]

Both sides read, decode and transform the same files, and train the same ViT and heads with DINO, iBOT and KoLeo. Each
is timed in this process's CPU time, on one thread, so that other work on the machine counts for little.
"""

import argparse
import copy
import io
import itertools
import tempfile

import timm
import torch
from lightly.loss import DINOLoss, IBOTPatchLoss, KoLeoLoss
from lightly.models.modules import DINOv2ProjectionHead, MaskedVisionTransformerTIMM
from lightly.models.utils import random_block_mask, update_momentum
from lightly.transforms import DINOTransform
from PIL import Image

from benchmarks import shards
from benchmarks.compare import Row, publish
from benchmarks.objectives import race
from tests.jobs.local import Reporter, alone
from tests.jobs.samples import task_of
from vitrail.jobs.worker.context import WorkerContext
from vitrail.jobs.worker.run import new_learner
from vitrail.pipeline.loading.chunks import Chunk
from vitrail.pipeline.loading.local import batches, read, read_chunk
from vitrail.pipeline.loading.prefetch import to_device

IMAGES, READ_IMAGES, ROUNDS = 8, 96, 5


def our_task(folder, model):
    stage = {"kind": "pretrain", "model": model, "objective": "dino", "train": "train", "steps": 10**6}
    stage |= {"batch_size": IMAGES, "augment": {"interpolation": "bicubic"}}
    datasets = {"train": {"shards": f"{folder}/shards", "label": "none"}}
    return task_of({"name": "job", "output": f"{folder}/out", "datasets": datasets, "stages": {"pre": stage}}, folder)


def our_reading(sampler, count):
    """Return a function that reads the batches of the next steps, with so many images in all."""
    firsts, slots = itertools.count(1, count // IMAGES), range(IMAGES)

    def next_batches():
        first = next(firsts)
        return list(batches([read_chunk(sampler, Chunk(range(first, first + count // IMAGES), slots))], slots))

    return next_batches


def our_step(task, world):
    learner = new_learner(task, task.training, WorkerContext(world, read, Reporter()))
    next_batches = our_reading(task.training.sampler, IMAGES)

    def step():
        for inputs in to_device(next_batches(), task.training.sampler.spec, 0, "cpu"):
            learner.step(inputs.step, inputs.tensors | {"weights": inputs.weights})

    return step


def lightlys_reading(photos, count):
    transform = DINOTransform(global_crop_scale=(0.32, 1), local_crop_scale=(0.05, 0.32), n_local_views=8)
    files = itertools.cycle(photos)
    return lambda: [transform(Image.open(io.BytesIO(next(files))).convert("RGB")) for _ in range(count)]


def lightlys_step(a, photos):
    """With the same AdamW and clipping. Its losses centre their targets, which is less work than Sinkhorn-Knopp."""
    sizes = {"embed_dim": a.width, "depth": a.depth, "num_heads": a.heads, "patch_size": a.patch_size}
    vit = timm.models.VisionTransformer(num_classes=0, dynamic_img_size=True, **sizes)
    heads = {name: DINOv2ProjectionHead(a.width) for name in ("image", "patch")}
    student = torch.nn.ModuleDict({"backbone": MaskedVisionTransformerTIMM(vit), **heads})
    teacher = torch.nn.ModuleDict({name: DINOv2ProjectionHead(a.width) for name in heads})
    teacher = torch.nn.ModuleDict({"backbone": copy.deepcopy(student["backbone"]), **teacher}).requires_grad_(False)
    teacher.load_state_dict(student.state_dict())
    optimizer = torch.optim.AdamW(student.parameters(), 1e-4, weight_decay=0.04, fused=True)
    dino, ibot, koleo = DINOLoss(), IBOTPatchLoss(), KoLeoLoss()
    next_images, grid = lightlys_reading(photos, IMAGES), 224 // a.patch_size

    def step():
        views = [torch.stack(view) for view in zip(*next_images(), strict=True)]
        whole, blocks = torch.cat(views[:2]), random_block_mask((2 * IMAGES, grid, grid))
        mask = torch.cat([blocks.new_zeros(len(blocks), 1), blocks.flatten(1)], 1)
        with torch.no_grad():
            tokens = teacher["backbone"].encode(whole)
            taught, taught_patches = teacher["image"](tokens[:, 0]), teacher["patch"](tokens[mask])
        tokens = student["backbone"].encode(whole, mask=mask)
        pooled = torch.cat([tokens[:, 0], student["backbone"].encode(torch.cat(views[2:]))[:, 0]])
        loss = dino(taught.chunk(2), student["image"](pooled).chunk(10))
        loss = loss + ibot(taught_patches, student["patch"](tokens[mask]), blocks)
        (loss + 0.1 * sum(map(koleo, tokens[:, 0].chunk(2)))).backward()
        torch.nn.utils.clip_grad_norm_(student.parameters(), 1, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        update_momentum(student, teacher, 0.992)

    return step


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="ViT-S/16")
    model, photos = parser.parse_args().model, shards.images_in(shards.PHOTOS)
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder, alone() as world:
        shards.repeated(photos, 400, f"{folder}/shards", shards=1)
        task = our_task(folder, model)
        readers = our_reading(task.training.sampler, READ_IMAGES), lightlys_reading(photos, READ_IMAGES)
        reading = race(*readers, READ_IMAGES, ROUNDS)
        stepping = race(our_step(task, world), lightlys_step(task.card.architecture, photos), IMAGES, ROUNDS)
    rows = [
        Row("The readers' work for 2 + 8 views", "lightly's transform", *reading, "images/CPU s", 5),
        Row(f"A whole {model} step of {IMAGES} images, with loading", "lightly", *stepping, "images/CPU s", 1.1),
    ]
    publish("dino_speed", rows)


if __name__ == "__main__":
    main()
