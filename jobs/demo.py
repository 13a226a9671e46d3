"""The demo's data and job: scikit-learn's 1,797 handwritten digits, which come with the library."""

import io
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from vitrail.errors import UserError
from vitrail.pipeline.pack.writer import write_shards

TRAIN_IMAGES = 1400
CLASS_NAMES = [str(digit) for digit in range(10)]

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
    """Write what is missing of the shards and the job file, and return the job file. No file is overwritten."""
    job, data = folder / "job.yaml", folder / "data"
    if not data.exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as draft:  # so that a kill leaves no half-made data
            write_digits(Path(draft, "data"))
            Path(draft, "data").rename(data)
    names = data / "train/classnames.txt"
    if not job.exists():
        if not names.is_file() or names.read_bytes().split() != [name.encode() for name in CLASS_NAMES]:
            raise UserError(f"{data} does not hold the demo's digits. Move it away, or run the demo in another folder.")
        job.write_text(JOB, encoding="utf-8")
    return job


def write_digits(folder: Path) -> None:
    """Write the digits as 8 x 8 PNGs, in WebDataset shards under `train` and `test` in `folder`."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    samples = []
    for number, (pixels, label) in enumerate(zip(digits.images, digits.target, strict=True)):
        png = io.BytesIO()
        Image.fromarray(np.rint(pixels * 255 / 16).astype(np.uint8)).save(png, "PNG")
        samples.append((f"{number:04d}", png.getvalue(), "png", int(label)))
    for split, part in {"train": samples[:TRAIN_IMAGES], "test": samples[TRAIN_IMAGES:]}.items():
        write_shards(part, str(folder.absolute() / split), CLASS_NAMES)
