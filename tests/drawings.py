"""Colour images that the tests draw for themselves, so that the tests which matter most need no data set."""

import io

import numpy as np
from PIL import Image, ImageDraw

COLOURS = {
    "red": (210, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 70, 220),
    "yellow": (230, 210, 50),
    "white": (240, 240, 240),
}
CLASSES = sorted(f"{colour}-{shape}" for colour in COLOURS for shape in ("disc", "square"))
SIDE = 32


def jpeg(label, random):
    """Return a JPEG of the class's shape, at a random place and size on a mottled ground."""
    ground = random.integers(0, 200, (4, 4, 3), dtype=np.uint8)
    image = Image.fromarray(ground).resize((SIDE, SIDE), Image.Resampling.BICUBIC)
    colour, shape = CLASSES[label].split("-")
    size = int(random.integers(12, 22))
    left, top = (int(each) for each in random.integers(0, SIDE - size, 2))
    canvas = ImageDraw.Draw(image)
    draw = canvas.ellipse if shape == "disc" else canvas.rectangle
    draw((left, top, left + size, top + size), fill=COLOURS[colour])
    image.save(file := io.BytesIO(), "jpeg", quality=90)
    return file.getvalue()


def write_splits(folder, counts):
    """Write shards of so many images in a subfolder for each split. The classes take turns."""
    from vitrail.pipeline.pack.writer import write_shards

    random = np.random.default_rng(0)
    for split, count in counts.items():
        labels = [number % len(CLASSES) for number in range(count)]
        samples = [(f"{split}{number:04d}", jpeg(label, random), "jpg", label) for number, label in enumerate(labels)]
        write_shards(samples, str(folder / split), CLASSES, shard_samples=250)
