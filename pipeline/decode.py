"""An image file's bytes to a square of RGB pixels."""

import io

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageOps

from vitrail.pipeline.crop import CROP_DRAWS, crop_box

__all__ = ["CROP_DRAWS", "MAX_PIXELS", "BadImage", "decode", "open_image"]

MAX_PIXELS = 2**27
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM", "AVIF")


class BadImage(Exception):
    """Bytes that are not a whole image within the limits. The message says why."""


def open_image(data: bytes | memoryview) -> Image.Image:
    """The whole image, upright, in 8-bit RGB."""
    if not data:
        raise BadImage("the file is empty")
    try:
        image: Image.Image = Image.open(io.BytesIO(data), formats=_FORMATS)
        if image.width * image.height > MAX_PIXELS:
            raise BadImage(f"{image.width} x {image.height} is over the limit of {MAX_PIXELS:,} pixels")
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith("I;16"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGB")
    except Image.UnidentifiedImageError:
        raise BadImage("not an image in a known format") from None
    except Exception as error:
        raise BadImage(str(error)) from error


def decode(
    data: bytes | memoryview, out: NDArray[np.uint8], mode: str, draws: NDArray[np.float64] | None = None
) -> None:
    """Write the crop that `mode` and `draws` choose into `out`, [resolution, resolution, 3]. Raises BadImage."""
    image, side = open_image(data), len(out)
    box = crop_box(image.width, image.height, side, mode, None if draws is None else draws.tolist())
    out[...] = image.resize((side, side), Image.Resampling.BILINEAR, box)
