"""Millions of distinct images with labels and captions, as real tar shards: Fashion-MNIST, shifted.

Image n is garment n % 60,000 at the n // 60,000-th of 289 shifts. Its `.json` holds its label and its caption. A sample
takes about 2.6 kB, so 14M take 36 GB.
"""

import io
import itertools
import json
import tarfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
from PIL import Image

from benchmarks.small_jobs import GARMENTS, read_fashion

SHARD_SAMPLES, SIDE, REACH = 10_000, 28, 8
SHIFTS = sorted(itertools.product(range(-REACH, REACH + 1), repeat=2), key=lambda shift: np.hypot(*shift))
_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)


def member(name, data):
    """Return a tar member's blocks, several times as fast as `tarfile` would."""
    header = bytearray(_HEADER)
    header[: len(name)], header[124:135], header[148:156] = name.encode(), b"%011o" % len(data), b" " * 8
    header[148:155] = b"%06o\0" % sum(header)
    return header + data + bytes(-len(data) % 512)


def write_shard(file, images, labels, numbers):
    padded = np.pad(images, [(0, 0), (REACH, REACH), (REACH, REACH)])
    with open(unfinished := file.with_suffix(".part"), "wb") as shard:
        for image, label, number in zip(padded, labels, numbers, strict=True):
            down, across = SHIFTS[number // 60_000]
            pixels = image[REACH - down :, REACH - across :][:SIDE, :SIDE]
            Image.fromarray(pixels).save(jpeg := io.BytesIO(), "JPEG")
            fields = {"label": GARMENTS[label], "caption": f"a {GARMENTS[label].lower()}, moved by {down} and {across}"}
            shard.write(member(f"{number:08}.jpg", jpeg.getvalue()))
            shard.write(member(f"{number:08}.json", json.dumps(fields).encode()))
        shard.write(bytes(1024))
    unfinished.rename(file)


def write(folder, samples, split="train"):
    """Write the shards that the folder lacks."""
    images, labels = read_fashion(split)
    folder.mkdir(parents=True, exist_ok=True)
    with ProcessPoolExecutor() as pool:
        writing = []
        for start in range(0, samples, SHARD_SAMPLES):
            numbers = range(start, min(samples, start + SHARD_SAMPLES))
            rows = slice(start % len(images), start % len(images) + len(numbers))
            if not (file := folder / f"{start // SHARD_SAMPLES:05}.tar").exists():
                writing.append(pool.submit(write_shard, file, images[rows], labels[rows], numbers))
        for each in writing:
            each.result()
