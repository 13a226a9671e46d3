"""Copies of an image, as they turn up in real collections."""

import io

from PIL import Image, ImageEnhance


def _jpeg(image, quality=90):
    image.save(file := io.BytesIO(), "JPEG", quality=quality)
    return file.getvalue()


def _cropped(image):
    across, down = round(0.05 * image.width), round(0.05 * image.height)
    return image.crop((across, down, image.width - across, image.height - down))


KINDS = {
    "resized": lambda image: _jpeg(image.resize((image.width // 2, image.height // 2)), 70),
    "saved-again": lambda image: _jpeg(image, 40),
    "brightened": lambda image: _jpeg(ImageEnhance.Brightness(image).enhance(1.2), 75),
    "cropped": lambda image: _jpeg(_cropped(image)),
}


def copy_of(data, number):
    """Return the kind of copy that has its turn, and that copy of an encoded image."""
    kind = list(KINDS)[number % len(KINDS)]
    return kind, KINDS[kind](Image.open(io.BytesIO(data)).convert("RGB"))
