"""A bare `finetune` stage beside the job that `vitrail init` writes, on 1,500 CIFAR-10 images.

    python -m benchmarks.defaults [MODEL...] [--epochs 2] [--resolution 112]

Both train for the same epochs at the same resolution, in this process, and are scored on 1,000 test images.
"""

import argparse
import contextlib
import sys
import tarfile
import tempfile
from pathlib import Path

import yaml

from benchmarks.compare import Row, publish
from tests.conftest import REAL_DATA
from tests.jobs.executor import LocalRun
from vitrail.jobs.commands.init import init

MODELS = {
    "vit-ti": "hf://timm/vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "resnet18": "hf://timm/resnet18.a1_in1k",
    "dinov2-s": "hf://facebook/dinov2-small",
}
IMAGES_PER_CLASS = 150
MARGIN = 2  # points of top-1


def write_images(folder):
    """Write train/ and val/, so that `init` holds out none of the training images."""
    with tarfile.open(REAL_DATA / "cifar10-subset.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    train = next(folder.glob("**/train"))
    for class_folder in train.iterdir():
        for file in sorted(class_folder.iterdir())[IMAGES_PER_CLASS:]:
            file.unlink()
    train.with_name("test").rename(train.with_name("val"))
    return train.parent


def compare(name, images, folder, length):
    """Return the top-1 of the bare stage and of `init`'s, in per cent."""
    file = folder / f"{name}.yaml"
    with contextlib.redirect_stdout(sys.stderr):
        init(str(images), weights=MODELS[name], job=file)
    job = yaml.safe_load(file.read_text())
    written = job["stages"]["finetune"] | length | {"eval_every": None}
    bare = {"kind": "finetune", "from": MODELS[name], "train": "train", "eval": ["val"]} | length
    summary = LocalRun()(job | {"output": str(folder / name), "stages": {"bare": bare, "init": written}})
    return [round(100 * stage["metrics"]["val/top1"], 1) for stage in summary["stages"].values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help=f"any of {', '.join(MODELS)}; default: all")
    parser.add_argument("--epochs", type=float, default=2)
    parser.add_argument("--resolution", type=int, default=112)
    options, rows = parser.parse_args(), []
    if unknown := set(options.models) - MODELS.keys():
        parser.error(f"no such model: {', '.join(unknown)}")
    length = {"epochs": options.epochs, "resolution": options.resolution}
    with tempfile.TemporaryDirectory() as scratch:
        images = write_images(Path(scratch, "images"))
        for name in options.models or MODELS:
            bare, written = compare(name, images, Path(scratch), length)
            print(f"{name}: {bare}% with the defaults, {written}% with init's job", file=sys.stderr, flush=True)
            rows.append(
                Row(f"{name}: top-1 with the defaults", "`init`'s job", bare, written, "%", 1 - MARGIN / written)
            )
    publish("defaults", rows)
    sys.exit(not all(row.met for row in rows))


if __name__ == "__main__":
    main()
