"""Images and batches for the tests of decoding and augmentation."""

import dataclasses
import io
import tarfile

import numpy as np
from PIL import Image

from vitrail.pipeline.batch import Batch, one_view
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.transforms.settings import Augmentation, RandAugment

EVERYTHING = Augmentation(seed=3, flip=True, randaugment=RandAugment(2, 7), mixup=0.4)


def scene(width, height, seed=0):
    """Smooth colours with no symmetry, so that a shift, a flip or swapped channels all show."""
    coarse = np.random.default_rng(seed).integers(20, 230, (5, 6, 3), np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)


def saved(image, format="JPEG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def image_files(shard):
    with tarfile.open(shard) as archive:
        return [archive.extractfile(member).read() for member in archive if not member.name.endswith(".cls")]


def batch_of(count, side=32, step=1, classes=10):
    images = np.array([scene(side, side, seed) for seed in range(count)], np.uint8).reshape(count, side, side, 3)
    labels = (np.arange(count, dtype=np.int32) % classes)[:, None]
    arrays = {"image": (images,), "labels": (labels,)}
    return Batch(step, range(count), np.arange(count), np.ones(count, np.float32), arrays)


def with_arrays(batch, **pieces):
    return dataclasses.replace(batch, arrays=batch.arrays | pieces)


def part_of(batch, start, stop):
    fields = {name: getattr(batch, name)[start:stop] for name in ("slots", "weights", "ids")}
    return dataclasses.replace(batch, arrays={name: (batch[name][start:stop],) for name in batch.arrays}, **fields)


def spec_of(transforms):
    """A plain batch's spec, for batches that are decoded already."""
    return one_view(32, Crop("none"), transforms)
