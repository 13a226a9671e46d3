"""Public backbones through Vitrail, each beside its own library. They must be in the hub's cache.

python -m benchmarks.backbones outputs|photos|finetune|plain|workers|onnx|step [MODEL ...]

`photos`, `finetune`, `plain` and `workers` read imagenet-photos.tar and cifar10-subset.tar.gz in $VITRAIL_TEST_DATA.
"""

import argparse
import dataclasses
import io
import itertools
import os
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime
import timm
import torch
import transformers
from PIL import Image
from torchvision.transforms import v2

import vitrail.model
from benchmarks.compare import Row, alternate, publish
from tests.jobs import local
from tests.jobs.executor import LocalRun
from tests.jobs.samples import curve, task_of
from vitrail.model.families import retarget
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution, Optimization
from vitrail.model.training.step import Learner
from vitrail.model.weights.export import export
from vitrail.model.weights.store import open_weights
from vitrail.pipeline.pack.writer import write_shards

MODELS = {
    "dinov2": "facebook/dinov2-small",
    "mae": "facebook/vit-mae-base",
    "siglip": "google/siglip-base-patch16-224",
    "resnet50": "microsoft/resnet-50",
    "resnet18": "timm/resnet18.a1_in1k",
    "vit-tiny": "timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
}
RECIPES = {"dinov2": (56, 60, 5e-5), "resnet18": (64, 100, 1e-3)}  # resolution, steps and AdamW's rate
BATCH, WARMUP = 32, 10
DATA = Path(os.environ.get("VITRAIL_TEST_DATA", "."))


def classifier(name, **options):
    """The library's model, and the function from pixels to its logits."""
    if name.startswith(("timm/", "local-dir:")):
        classes = {"num_classes": options["num_labels"]} if options else {}
        model = timm.create_model(name if ":" in name else f"hf-hub:{name}", pretrained=True, **classes).eval()
        return model, model
    model = transformers.AutoModelForImageClassification.from_pretrained(name, **options)
    return model, lambda images: model(images).logits


@torch.no_grad()
def outputs(key, folder):
    name, images = MODELS[key], torch.randn(2, 3, 224, 224)
    ours = vitrail.model.load(f"hf://{name}")
    if name.startswith("timm/"):
        model, _ = classifier(name)
        features = model.forward_head(model.forward_features(images), pre_logits=True)
    else:
        model = transformers.AutoModel.from_pretrained(name, **{"mask_ratio": 0.0} if key == "mae" else {})
        found = getattr(model, "vision_model", model)(images)
        features = found.last_hidden_state[:, 0] if key == "mae" else found.pooler_output.flatten(1)
    logits = classifier(name)[1](images) if ours.card.architecture.classes else features
    gaps = [float((a - b).abs().max()) for a, b in zip(ours.outputs(images), (features, logits), strict=True)]
    return f"largest difference: features {gaps[0]:.1e}, logits {gaps[1]:.1e}"


def photos(key, folder):
    name, shard = MODELS[key], DATA / "imagenet-photos.tar"
    (folder / shard.name).symlink_to(shard)
    stages = {"score": {"kind": "evaluate", "from": f"hf://{name}", "eval": ["photos"], "micro_batch_size": 10}}
    job = {"name": key, "output": f"{folder}/out", "datasets": {"photos": f"{folder}/{shard.name}"}, "stages": stages}
    ours = LocalRun()(job)["stages"]["score"]["metrics"]["photos/top1"]
    with tarfile.open(shard) as archive:
        files = {member.name: archive.extractfile(member).read() for member in archive}
    model, logits = classifier(name)
    if name.startswith("timm/"):
        prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    else:
        processor = transformers.AutoImageProcessor.from_pretrained(name)
        prepare = lambda picture: processor(picture, return_tensors="pt").pixel_values[0]  # noqa: E731
    right = []
    for file in (file for file in files if not file.endswith(".cls")):
        with torch.no_grad():
            guess = logits(prepare(Image.open(io.BytesIO(files[file])).convert("RGB"))[None]).argmax()
        right.append(guess == int(files[f"{file.rpartition('.')[0]}.cls"]))
    return f"top-1: ours {ours:.1%}, the library's {np.mean(right):.1%}"


def cifar():
    """For each split, (file's bytes, label) in a mixed order."""
    with tarfile.open(DATA / "cifar10-subset.tar.gz") as archive:
        files = [
            (*member.name.split("/")[-3:-1], archive.extractfile(member).read())
            for member in archive
            if member.isfile()
        ]
    names, order = sorted({name for _, name, _ in files}), np.random.default_rng(0).permutation(len(files))
    mixed = [files[i] for i in order]
    return {
        split: [(data, names.index(name)) for at, name, data in mixed if at == split] for split in ("train", "test")
    }


def tuning(key, folder, **changes):
    for split, samples in cifar().items() if not (folder / "train").exists() else ():
        write_shards([(f"{i:04d}", data, "jpg", label) for i, (data, label) in enumerate(samples)], f"{folder}/{split}")
    side, steps, lr = RECIPES[key]
    stage = {"kind": "finetune", "from": f"hf://{MODELS[key]}", "train": "train", "eval": ["test"], "resolution": side}
    stage |= {"steps": steps, "batch_size": BATCH, "augment": {"crop": "none"}, "eval_resize": "squash", "log_every": 1}
    stage["optimizer"] = {"name": "adamw", "lr": lr, "weight_decay": 0, "layer_decay": 1, "warmup_steps": WARMUP}
    stage = {key: value for key, value in (stage | changes).items() if value is not None}
    datasets = {split: {"shards": f"{folder}/{split}", "keep_seen": True} for split in ("train", "test")}
    return {"name": key, "output": f"{folder}/out", "datasets": datasets, "stages": {"pre": stage}}


def finetune(key, folder):
    stage = LocalRun()(tuning(key, folder))["stages"]["pre"]
    export(open_weights(stage["weights"]), f"{folder}/export")
    images = torch.randn(4, 3, RECIPES[key][0], RECIPES[key][0])
    _, theirs = classifier("local-dir:" * MODELS[key].startswith("timm/") + f"{folder}/export")
    gap = (vitrail.model.load(stage["weights"])(images) - theirs(images)).abs().max().item()
    return f"top-1 {stage['metrics']['test/top1']:.1%}; its export's logits differ by {gap:.1e}"


def plain(key, folder):
    """The same recipe in a plain loop: a zero head, flips, a cosine schedule, clipping and fixed batch statistics."""
    (side, steps, lr), data = RECIPES[key], cifar()
    torch.manual_seed(0)
    model, logits = classifier(MODELS[key], num_labels=10)
    for parameter in (model.fc if key == "resnet18" else model.classifier).parameters():
        torch.nn.init.zeros_(parameter)
    resize = v2.Resize((side, side), v2.InterpolationMode.BICUBIC)
    normalise = v2.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))

    def batch(samples):
        pictures = [v2.functional.pil_to_tensor(resize(Image.open(io.BytesIO(file)))) for file, _ in samples]
        return normalise(torch.stack(pictures) / 255), torch.tensor([label for _, label in samples])

    optimizer = torch.optim.AdamW(model.parameters(), lr, weight_decay=0, fused=True)
    schedule = transformers.get_cosine_schedule_with_warmup(optimizer, WARMUP, steps)
    for step in range(steps):
        images, labels = batch(data["train"][step * BATCH :][:BATCH])
        images = torch.where(torch.rand(BATCH, 1, 1, 1) < 0.5, images.flip(3), images)
        torch.nn.functional.cross_entropy(logits(images), labels).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
    with torch.no_grad():
        parts = (batch(data["test"][start : start + 100]) for start in range(0, len(data["test"]), 100))
        return f"top-1 {torch.cat([logits(x).argmax(1) == y for x, y in parts]).float().mean():.1%}"


def _run_on(world, tasks):
    for task in tasks:
        local.run(task, world)


def workers(key, folder):
    short = {"steps": 10, "batch_size": 14, "eval": [], "optimizer": {"name": "sgd", "lr": 0.01}}
    jobs = {"trained": tuning(key, folder, **short)}
    if key == "resnet18":
        jobs["new"] = tuning(key, folder, **short, **{"kind": "pretrain", "from": None, "model": "timm/resnet18"})
    alone = [task_of(job, folder / f"one-{name}") for name, job in jobs.items()]
    three = [
        dataclasses.replace(task, folder=f"{task.folder}-3", execution=Execution(parallel="fsdp")) for task in alone
    ]
    with local.alone() as world:
        _run_on(world, alone)
    local.together(3, _run_on, three)
    gaps = (
        np.subtract(*(list(curve(task.folder).values()) for task in pair)) for pair in zip(alone, three, strict=True)
    )
    return "; ".join(f"{name}: losses differ by {abs(gap).max():.1e}" for name, gap in zip(jobs, gaps, strict=True))


@torch.no_grad()
def onnx(key, folder):
    export(open_weights(f"hf://{MODELS[key]}"), str(folder), "onnx")
    ours, pixels = vitrail.model.load(f"hf://{MODELS[key]}"), torch.rand(3, 3, 224, 224)
    found = onnxruntime.InferenceSession(folder / "model.onnx").run(None, {"images": pixels.numpy()})[0]
    expected = ours(v2.functional.normalize(pixels, ours.card.mean, ours.card.std))
    return f"largest difference {abs(found - expected.numpy()).max():.1e}"


def step(key, folder):
    """In CPU time, against the library's model with fused AdamW and clipping. Both keep their batch statistics."""
    weights, side, count = open_weights(f"hf://{MODELS[key]}"), 2 * RECIPES[key][0], 8
    a, numbers = retarget(weights.card.architecture, resolution=side, classes=10), itertools.count(1)
    images, targets = torch.randn(count, 3, side, side), torch.randn(count, 10).softmax(1)
    model, logits = classifier(MODELS[key], num_labels=10)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def theirs():
        torch.nn.functional.cross_entropy(logits(images), targets).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()

    def rate(function):
        started = time.process_time()
        function()
        return count / (time.process_time() - started)

    with local.alone() as world:
        replica = load_replica(a, weights.adapted_to(a, True), Execution(), world, is_trained=True)
        learner = Learner(replica, Optimization(steps=10**6, lr=1e-5), ClassificationLoss(), count)
        ours = lambda: learner.step(next(numbers), {"image": images, "targets": targets, "weights": torch.ones(count)})  # noqa: E731
        rates = alternate({"ours": lambda: rate(ours), "theirs": lambda: rate(theirs)}, 15)
    work = f"{MODELS[key]} training step, {count} images of {side} px, fp32"
    publish(f"backbone-{key}", [row := Row(work, "its library", rates["ours"], rates["theirs"], "images/s", 0.97)])
    return f"{row.ratio:.3f} times as fast"


def main():
    tuned = list(RECIPES)
    usual = {outputs: list(MODELS), photos: ["resnet50", "resnet18", "vit-tiny"]}
    usual |= dict.fromkeys([finetune, plain, workers, onnx, step], tuned)
    checks = {check.__name__: check for check in usual}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("check", choices=checks)
    parser.add_argument("models", nargs="*", help=", ".join(MODELS))
    given = parser.parse_args()
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    for key in given.models or usual[checks[given.check]]:
        with tempfile.TemporaryDirectory() as folder:
            print(f"{given.check}, {MODELS[key]}: {checks[given.check](key, Path(folder))}", flush=True)


if __name__ == "__main__":
    main()
