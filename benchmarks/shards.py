"""Shards of real images at a size worth timing: a few real files, many times over, in a seeded shuffle."""

import random
import tarfile
from pathlib import Path

from tests.conftest import REAL_DATA
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.pack.writer import write_shards
from vitrail.pipeline.sampling import order
from vitrail.pipeline.sampling.sampler import TrainSampler

PHOTOS = REAL_DATA / "imagenet-photos.tar"
CIFAR = REAL_DATA / "cifar10-subset.tar.gz"
IMAGENET_SAMPLES = 1_281_167


def images_in(archive: Path | str) -> list[bytes]:
    with tarfile.open(archive) as tar:
        return [tar.extractfile(each).read() for each in tar if each.name.lower().endswith((".jpg", ".jpeg"))]


def repeated(images: list[bytes], samples: int, dest: Path | str, shards: int = 16) -> Index:
    numbers = random.Random(0).sample(range(samples), samples)
    packed = ((f"{n:07}", images[n % len(images)], "jpg", n % 10) for n in numbers)
    return write_shards(packed, str(dest), shard_samples=-(-samples // shards))


def training_sampler(index: Index, batch_size: int, resolution: int) -> TrainSampler:
    """Random crops, in runs as long as a dataset of ImageNet's size would get."""
    run = order.default_read_run(IMAGENET_SAMPLES, index.mean_bytes, batch_size, class_sorted=False)
    return TrainSampler(
        (Dataset("train", index, read_run=run),), (1,), batch_size, 0, one_view(resolution, Crop("inception"))
    )
