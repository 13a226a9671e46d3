"""Batched flip, RandAugment, mixup and normalisation on the CPU, against torchvision v2 image by image.

python -m benchmarks.augment [--quick]
"""

import argparse
import dataclasses
import itertools
import time

import numpy as np
import torch
from torchvision.transforms import v2

from benchmarks.compare import Row, alternate, publish
from tests.conftest import REAL_DATA
from tests.pipeline.pictures import image_files
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.decoding.decode import decode
from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import augment
from vitrail.pipeline.transforms.settings import Augmentation, RandAugment

CLASSES = 1000
SETTINGS = Augmentation(flip=True, randaugment=RandAugment(2, 10), mixup=0.2)


def photographs(count, side):
    images = np.empty((count, side, side, 3), np.uint8)
    for out, data in zip(images, itertools.cycle(image_files(REAL_DATA / "imagenet-photos.tar"))):
        decode(data, out, Crop("center"))
    ids = np.arange(count)
    arrays = {"image": (images,), "labels": (ids.astype(np.int32)[:, None],)}
    return Batch(1, range(count), ids, np.ones(count, np.float32), arrays)


def ours(batch):
    steps = itertools.count(1)

    def run():
        pixels = send(batch.images, torch.device("cpu"))
        return augment(dataclasses.replace(batch, step=next(steps)), pixels, SETTINGS, CLASSES)

    return run


def torchvision(batch):
    """Given planar images, its fastest layout, at no charge. Its magnitude 30 is our 10."""
    images = torch.from_numpy(batch.images).permute(0, 3, 1, 2).contiguous()
    labels = torch.from_numpy(batch.ids)
    each = v2.Compose(
        [
            v2.RandomHorizontalFlip(),
            v2.RandAugment(2, 30, fill=128),
            v2.ToDtype(torch.float32, scale=True),
            v2.Normalize(SETTINGS.mean, SETTINGS.std, inplace=True),
        ]
    )
    mixup = v2.MixUp(alpha=SETTINGS.mixup, num_classes=CLASSES)
    return lambda: mixup(torch.stack([each(image) for image in images]), labels)


def rate(run, count, seconds):
    run()
    batches, started = 0, time.process_time()
    while (spent := time.process_time() - started) < seconds:
        run()
        batches += 1
    return batches * count / spent


def compare(count, side, seconds, rounds):
    batch = photographs(count, side)
    runs = {"ours": ours(batch), "torchvision": torchvision(batch)}
    rates = alternate({name: lambda run=run: rate(run, count, seconds) for name, run in runs.items()}, rounds)
    work = f"RandAugment and mixup, {count} images of {side} px"
    return Row(work, "torchvision v2, image by image", rates["ours"], rates["torchvision"], "images/s a core", 1.0)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    seconds, rounds = (1, 1) if parser.parse_args().quick else (2, 5)
    torch.set_num_threads(1)
    publish("augment", [compare(128, side, seconds, rounds) for side in (224, 32)])


if __name__ == "__main__":
    main()
