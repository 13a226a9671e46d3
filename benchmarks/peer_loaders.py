"""Other loaders, each doing the stream's work: shuffled samples to batches of antialiased uint8 random crops.

`python -m benchmarks.peer_loaders NAME FOLDER RESOLUTION BATCH_SIZE` measures once for each line of its input, which
gives the seconds to measure and to warm up. So a peer pays for its imports once, and forks no process that holds Ray.
"""

import contextlib
import functools
import gc
import io
import itertools
import math
import os
import random
import sys
import tarfile
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.rate import images_per_second

CORES = len(os.sched_getaffinity(0))
CLASSES = 10


def shards(folder):
    return sorted(map(str, Path(folder).glob("*.tar")))


def members(folder):
    """(shard, offset, size) of each image."""
    for shard in shards(folder):
        with tarfile.open(shard) as archive:
            yield from ((shard, each.offset_data, each.size) for each in archive if each.name.endswith(".jpg"))


def read_member(shard, offset, size):
    with open(shard, "rb", buffering=0) as file:
        return os.pread(file.fileno(), size, offset)


def random_shape():
    """A crop's share of the area, and its aspect ratio."""
    return random.uniform(0.08, 1), math.exp(random.uniform(math.log(3 / 4), math.log(4 / 3)))


def random_box(width, height):
    for _ in range(10):
        share, aspect = random_shape()
        w, h = math.sqrt(share * width * height * aspect), math.sqrt(share * width * height / aspect)
        if w <= width and h <= height:
            left, top = random.uniform(0, width - w), random.uniform(0, height - h)
            return left, top, left + w, top + h
    return 0, 0, width, height


def pillow_crop(data, resolution):
    return cropped(Image.open(io.BytesIO(data)), resolution)


def cropped(image, resolution):
    image = image if image.mode == "RGB" else image.convert("RGB")
    return np.asarray(image.resize((resolution, resolution), Image.Resampling.BILINEAR, random_box(*image.size)))


def torchvision_crop(resolution):
    import torch
    from torchvision.io import decode_image
    from torchvision.transforms import v2

    crop = v2.RandomResizedCrop(resolution, antialias=True)
    return lambda data: crop(decode_image(torch.frombuffer(bytearray(data), dtype=torch.uint8), mode="RGB"))


def webdataset_batches(folder, resolution, batch_size, crop=None):
    """Batches are made in the workers. By default Pillow crops and resizes in one call, and they stay uint8."""
    import webdataset
    from torch.utils.data import DataLoader

    dataset = (
        webdataset.WebDataset(shards(folder), resampled=True, shardshuffle=False)
        .shuffle(500)
        .to_tuple("jpg", "cls")
        .map_tuple(crop or functools.partial(pillow_crop, resolution=resolution), int)
        .batched(batch_size)
    )
    yield from DataLoader(dataset, batch_size=None, num_workers=CORES, prefetch_factor=4)


def usual_transforms(resolution):
    """As training scripts have it: the workers also flip and normalise, which Vitrail leaves to the device."""
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(resolution), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    transform = transforms.Compose([*steps, transforms.Normalize(0.5, 0.5)])
    return lambda data: transform(Image.open(io.BytesIO(data)).convert("RGB"))


def webdataset_loader(folder, resolution, batch_size, crop=None):
    for images, _ in webdataset_batches(folder, resolution, batch_size, crop):
        yield len(images)


def webdataset_usual_loader(folder, resolution, batch_size):
    return webdataset_loader(folder, resolution, batch_size, usual_transforms(resolution))


def webdataset_training_loader(folder, resolution, batch_size, crop=None):
    """Into our own near-empty network and step, on one thread, which is quicker here than torch's default."""
    import torch

    from benchmarks.bare import NEAR_EMPTY, bare_learner

    torch.set_num_threads(1)
    with bare_learner(batch_size, **NEAR_EMPTY, classes=CLASSES) as learner:
        for step, (images, labels) in enumerate(webdataset_batches(folder, resolution, batch_size, crop), 1):
            if images.dtype == torch.uint8:
                images = images.permute(0, 3, 1, 2).contiguous()
                for place in (torch.rand(len(images)) < 0.5).nonzero()[:, 0].tolist():
                    images[place] = images[place].flip(2)
                images = images.float().div_(127.5).sub_(1)
            learner.step(
                step,
                {"image": images, "targets": torch.eye(CLASSES)[labels % CLASSES], "weights": torch.ones(len(images))},
            )
            yield len(images)


def webdataset_usual_training_loader(folder, resolution, batch_size):
    return webdataset_training_loader(folder, resolution, batch_size, usual_transforms(resolution))


def webdataset_floats_loader(folder, resolution, batch_size):
    """The DataLoader only crops, and the loop makes the floats that a network takes."""
    import torch

    torch.set_num_threads(1)
    for images, _ in webdataset_batches(folder, resolution, batch_size):
        yield len(images.permute(0, 3, 1, 2).contiguous().float().div_(127.5).sub_(1))


def own_loop_loader(folder, resolution, batch_size):
    """Vitrail's public loader, which also flips the images and makes the targets."""
    import torch

    from vitrail.pipeline import loader

    torch.set_num_threads(1)
    for batch in loader(folder, batch_size=batch_size, resolution=resolution, steps=10**9):
        yield len(batch.images)


def webdataset_torchvision_loader(folder, resolution, batch_size):
    return webdataset_loader(folder, resolution, batch_size, torchvision_crop(resolution))


def ray_loader(folder, resolution, batch_size, stock):
    """Needs a running Ray. It does not shuffle samples, which spares it some work."""
    import ray.data

    def decoder(sample):
        return {"image": pillow_crop(sample["jpg"], resolution), "label": int(sample["cls"])}

    def crop(sample):
        return {"image": cropped(Image.fromarray(sample["jpg"]), resolution), "label": sample["cls"]}

    files = shards(folder) * 20
    dataset = ray.data.read_webdataset(files, decoder=stock or decoder, override_num_blocks=len(files))
    dataset = dataset.map(crop) if stock else dataset
    dataset.context.enable_progress_bars = False
    dataset.context.execution_options.resource_limits = ray.data.ExecutionResources.for_limits(cpu=CORES)
    for batch in dataset.iter_batches(batch_size=batch_size):
        yield len(batch["image"])


def dali_loader(folder, resolution, batch_size):
    """DALI's CPU path, which decodes only the crop."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=batch_size, num_threads=CORES, device_id=None, prefetch_queue_depth=4)
    def crops():
        data, labels = fn.readers.webdataset(paths=shards(folder), ext=["jpg", "cls"], random_shuffle=True)
        images = fn.decoders.image_random_crop(data, device="cpu", output_type=types.RGB, random_area=[0.08, 1])
        return fn.resize(images, size=[resolution, resolution], antialias=True), labels

    pipeline = crops()
    while True:
        yield len(np.asarray(pipeline.run()[0].as_tensor()))


def litdata_loader(folder, resolution, batch_size):
    """From litdata's own format, which is written on the first call."""
    import litdata
    from litdata.streaming import Cache

    chunks = Path(f"{folder}-litdata")
    if not chunks.exists():
        chunks.mkdir()
        cache = Cache(str(chunks), chunk_bytes="64MB")
        for number, member in enumerate(members(folder)):
            cache[number] = read_member(*member), number % 1000
        cache.done()
        cache.merge()
    crop = torchvision_crop(resolution)

    class Crops(litdata.StreamingDataset):
        def __getitem__(self, index):
            data, label = super().__getitem__(index)
            return crop(data), label

    loader = litdata.StreamingDataLoader(
        Crops(str(chunks), shuffle=True), batch_size=batch_size, num_workers=CORES, persistent_workers=True
    )
    while True:
        yield from (len(images) for images, _ in loader)


def spdl_loader(folder, resolution, batch_size):
    """SPDL's threads, with FFmpeg to decode, crop and scale."""
    import spdl.io
    from spdl.pipeline import PipelineBuilder

    def load(member):
        share, aspect = random_shape()
        width, height = f"min(iw\\,sqrt(iw*ih*{share * aspect}))", f"min(ih\\,sqrt(iw*ih*{share / aspect}))"
        crop = f"crop={width}:{height}:(iw-ow)*{random.random()}:(ih-oh)*{random.random()}"
        filters = f"{crop},scale={resolution}:{resolution}:flags=bilinear,format=pix_fmts=rgb24"
        return spdl.io.decode_packets(spdl.io.demux_image(read_member(*member)), filter_desc=filters)

    places = list(members(folder))
    random.shuffle(places)
    pipeline = (
        PipelineBuilder()
        .add_source(itertools.cycle(places))
        .pipe(load, concurrency=2 * CORES)
        .aggregate(batch_size)
        .pipe(lambda frames: spdl.io.to_numpy(spdl.io.convert_frames(frames)))
        .add_sink(4)
        .build(num_threads=CORES + 1)
    )
    with pipeline.auto_stop():
        yield from map(len, pipeline)


def crops_only_loader(folder, resolution, batch_size):
    """The stream's upper limit: our decoder on every core, from files in memory to batches that go nowhere."""
    from torch.utils.data import DataLoader

    from vitrail.pipeline.decoding.crop import CROP_DRAWS, Crop
    from vitrail.pipeline.decoding.decode import decode

    files = [read_member(*member) for member in members(folder)]

    def cropped_batch(_):
        batch, generator = np.empty((batch_size, resolution, resolution, 3), np.uint8), np.random.default_rng()
        for out, file in zip(batch, random.choices(files, k=batch_size), strict=True):
            decode(file, out, Crop("inception"), generator.random(CROP_DRAWS))
        return batch_size

    yield from DataLoader(range(10**9), batch_size=None, collate_fn=cropped_batch, num_workers=CORES, prefetch_factor=4)


def main():
    name, folder, resolution, batch_size = sys.argv[1:]
    loader = globals()[f"{name}_loader"]
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # some peers print
    with contextlib.closing(loader(folder, int(resolution), int(batch_size))) as counts:
        next(counts)
    gc.collect()
    print("ready", file=answers)
    for line in sys.stdin:
        with contextlib.closing(loader(folder, int(resolution), int(batch_size))) as counts:
            rate = images_per_second(counts, *map(float, line.split()))
        gc.collect()  # or the next workers would inherit the last loader
        print(rate, file=answers)


if __name__ == "__main__":
    main()
