"""Millions of distinct images with labels and captions, as real tar shards: Fashion-MNIST, shifted.

Image n is garment n % 60,000 at the n // 60,000-th of 289 shifts. Its `.json` holds its label and its caption. A sample
takes about 2.3 kB, so 14M take 33 GB.
"""

import functools
import itertools
import json
import tarfile
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import turbojpeg

from benchmarks.small_jobs import GARMENTS, read_fashion

SHARD_SAMPLES, SIDE, REACH = 10_000, 28, 8
SHIFTS = sorted(itertools.product(range(-REACH, REACH + 1), repeat=2), key=lambda shift: np.hypot(*shift))
_HEADER = tarfile.TarInfo("").tobuf(tarfile.USTAR_FORMAT)


@functools.cache
def header_for(size):
    """Return a tar header with no name, and the sum of its bytes."""
    header = bytearray(_HEADER)
    header[124:135], header[148:156] = b"%011o" % size, b" " * 8
    return header, sum(header)


def member(name, data):
    """Return a tar member's blocks, many times as fast as `tarfile` would."""
    header, checksum = header_for(len(data))
    block = header + data + bytes(-len(data) % 512)
    block[: len(name)], block[148:155] = name, b"%06o\0" % (checksum + sum(name))
    return block


@functools.cache
def fields(label, down, across):
    caption = f"a {GARMENTS[label].lower()}, moved by {down} and {across}"
    return json.dumps({"label": GARMENTS[label], "caption": caption}).encode()


def write_shard(file, images, labels, numbers):
    """A shard's images share their shift."""
    down, across = SHIFTS[numbers[0] // 60_000]
    padded = np.pad(images, [(0, 0), (REACH, REACH), (REACH, REACH)])
    shifted = padded[:, REACH - down :, REACH - across :][:, :SIDE, :SIDE].copy()
    blocks = []
    for pixels, label, number in zip(shifted, labels.tolist(), numbers, strict=True):
        jpeg = turbojpeg.compress(pixels, 50, turbojpeg.SAMP.GRAY, pixelformat=turbojpeg.PF.GRAY)
        blocks += member(b"%08d.jpg" % number, jpeg), member(b"%08d.json" % number, fields(label, down, across))
    file.with_suffix(".part").write_bytes(b"".join(blocks) + bytes(1024))
    file.with_suffix(".part").rename(file)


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
