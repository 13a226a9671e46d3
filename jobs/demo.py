"""The demo's data and job: scikit-learn's 1,797 handwritten digits, which come with the library."""

import io
from pathlib import Path

import numpy as np
from PIL import Image

from vitrail.pipeline.pack.writer import write_shards

TRAIN_IMAGES = 1400

JOB = """\
# The whole chain on 8 px handwritten digits (Alpaydin and Kaynak's, from the UCI repository, through scikit-learn).
# Change a setting and run it again:  vitrail run vitrail-demo/job.yaml
# Only the stages that the change reaches are run.
name: demo
output: run
workers: 1

datasets:
  digits-train: data/train
  digits-test: data/test

stages:
  pretrain:
    kind: pretrain
    model: {name: ViT-Ti/4, width: 32, depth: 2, heads: 4, mlp: 64}
    train: digits-train
    eval: [digits-test]
    resolution: 8
    batch_size: 64
    steps: 800
    optimizer: {lr: 1e-2}
    augment: {crop: none, flip: false}   # a mirrored digit is another digit, or none

  finetune:
    kind: finetune
    from: pretrain
    train: digits-train
    eval: [digits-test]
    resolution: 8
    batch_size: 64
    steps: 200
    optimizer: {name: sgd, lr: 0.01}
    augment: {crop: none, flip: false}

  fewshot:
    kind: fewshot
    from: pretrain
    train: digits-train
    eval: [digits-test]
    shots: [1, 5, 10]
"""


def prepare(folder: Path) -> Path:
    """Write what is missing of the shards and the job file, and return the job file. A user's edits stay."""
    job = folder / "job.yaml"
    if not (job.exists() and (folder / "data").exists()):
        write_digits(folder / "data")
    if not job.exists():
        job.write_text(JOB)
    return job


def write_digits(folder: Path) -> None:
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = []
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        png = io.BytesIO()
        Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8)).save(png, "PNG")
        samples.append((f"{number:04d}", png.getvalue(), "png", int(label)))
    for split, part in {"train": samples[:TRAIN_IMAGES], "test": samples[TRAIN_IMAGES:]}.items():
        write_shards(part, str(folder.absolute() / split), class_names=[str(digit) for digit in range(10)])
