"""Datasets whose images say which sample they are, for the tests of order, reading and streaming."""

import io

import numpy as np
from PIL import Image

from vitrail.pipeline.batch import one_view
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.pack.writer import write_class_names, write_shard
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.sources.shards import Source


def image(number):
    """A PNG whose red and green spell `number`. Its blue is a ramp, so that crops differ."""
    pixels = np.empty((12, 16, 3), np.uint8)
    pixels[..., 0], pixels[..., 1] = divmod(number, 256)
    pixels[..., 2] = np.arange(192).reshape(12, 16)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def numbers(images):
    return images[:, 0, 0, 0].astype(int) * 256 + images[:, 0, 0, 1]


def label(number):
    return number * 7 % 10


def dataset(folder, shard_sizes, *, first=0, label=label, image=image, class_names=None, **settings):
    """Samples `first`, `first` + 1, ... in shards of the given sizes."""
    urls = [f"{folder}/{shard}.tar" for shard in range(len(shard_sizes))]
    for url, size in zip(urls, shard_sizes, strict=True):
        write_shard(url, [(f"s{n}", image(n), "png", label(n)) for n in range(first, first + size)])
        first += size
    if class_names:
        write_class_names(str(folder), class_names)
    return Dataset(str(folder).rpartition("/")[2], open_index(Source(tuple(urls)), write_under=None), **settings)


def train_sampler(*datasets, weights=None, batch_size=16, seed=0, resolution=8, crop="inception"):
    return TrainSampler(datasets, weights or (1,) * len(datasets), batch_size, seed, one_view(resolution, Crop(crop)))


def assert_same(batches, expected):
    for ours, theirs in zip(batches, expected, strict=True):
        assert (ours.step, ours.slots, ours.bad) == (theirs.step, theirs.slots, theirs.bad)
        for name in ("images", "labels", "weights", "ids"):
            np.testing.assert_array_equal(getattr(ours, name), getattr(theirs, name), strict=True)
