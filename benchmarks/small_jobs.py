"""Whole jobs that fit two cores, on real images: python -m benchmarks.small_jobs NAME...

The names are those of benchmarks/jobs/*.yaml. Data and outputs go to benchmarks/results/, and a job that has run is
reused. Fashion-MNIST (Xiao, Rasul and Vollgraf) comes from Debian's package dataset-fashion-mnist.
"""

import argparse
import gzip
import io
import shutil
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks.compare import RESULTS
from benchmarks.shards import CIFAR, PHOTOS
from vitrail.pipeline.pack.writer import write_shards

JOBS = Path(__file__).parent / "jobs"
FASHION = Path("/usr/share/datasets/fashion-mnist")
GARMENTS = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def vitrail(*arguments):
    subprocess.run([sys.executable, "-m", "vitrail.jobs", *arguments], cwd=RESULTS, check=True)


def read_fashion(split):
    """Images [n, 28, 28] and labels [n]."""
    prefix = {"train": "train", "test": "t10k"}[split]
    images, labels = (
        np.frombuffer(gzip.decompress((FASHION / f"{prefix}-{part}-ubyte.gz").read_bytes()), np.uint8, offset=header)
        for part, header in {"images-idx3": 16, "labels-idx1": 8}.items()
    )
    return images.reshape(-1, 28, 28), labels


def write_fashion(folder, counts=(None, None)):
    def png(pixels):
        Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
        return file.getvalue()

    for split, count in zip(("train", "test"), counts, strict=True):
        images, labels = read_fashion(split)
        pairs = enumerate(zip(images[:count], labels[:count], strict=True))
        samples = ((f"{number:05d}", png(pixels), "png", int(label)) for number, (pixels, label) in pairs)
        write_shards(samples, str(folder / split), GARMENTS)


def write_small_fashion(folder):
    write_fashion(folder, (20_000, 3000))


def write_cifar(folder):
    with tempfile.TemporaryDirectory() as unpacked, tarfile.open(CIFAR) as archive:
        archive.extractall(unpacked, filter="data")
        vitrail("pack", next(Path(unpacked).glob("**/train")).parent, folder)


def write_photos(folder):
    folder.mkdir(parents=True)
    shutil.copy(PHOTOS, folder)


WRITERS = {"fashion": write_fashion, "small-fashion": write_small_fashion, "cifar": write_cifar, "photos": write_photos}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="+", choices=[file.stem for file in JOBS.glob("*.yaml")])
    RESULTS.mkdir(exist_ok=True)
    for name in parser.parse_args().names:
        job = Path(shutil.copy(JOBS / f"{name}.yaml", RESULTS))
        for data, write in WRITERS.items():
            if f"data/{data}" in job.read_text() and not (RESULTS / "data" / data).exists():
                write(RESULTS / "data" / data)
        started = time.monotonic()
        vitrail("run", job)
        print(f"{name} took {time.monotonic() - started:.0f} s.", flush=True)
        vitrail("report", f"runs/{name}")


if __name__ == "__main__":
    main()
