"""An image file's bytes to a square of RGB pixels. The crop is chosen from the header, and little else is decoded."""

import io
import math
import struct
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from vitrail.pipeline.decoding import jpeg
from vitrail.pipeline.decoding.crop import CROP_DRAWS, Box, Crop
from vitrail.pipeline.decoding.resize import RADII, resize

__all__ = ["CROP_DRAWS", "MAX_PIXELS", "BadImage", "decode", "open_image"]

MAX_PIXELS = 2**27
MAX_SIDE = 65_500  # also JPEG's own
MAX_SCANS = 500  # a progressive JPEG has about 10, and each is a pass over the whole image

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF")
_JPEGS = ("JPEG", "MPO")
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
_ORIENTATION_TAG = 0x0112
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


class BadImage(Exception):
    """Bytes that are not a whole image within the limits. The message says why."""


def decode(
    data: bytes | memoryview, out: NDArray[np.uint8], crop: Crop, draws: NDArray[np.float64] | None = None
) -> None:
    """Write what `crop` and `draws` choose into `out`: [resolution, resolution, 3], contiguous.

    Raises BadImage, and then leaves `out` as it was. Threads may call this at once, and mostly run without the GIL.
    """
    data, side = bytes(data), len(out)
    numbers = None if draws is None else draws.tolist()
    pixels = None
    header = jpeg.plain_header(data)
    if header and _orientation(header.exif) == 1:
        _check_size(header.width, header.height)
        shrink, window, box = _plan(header.width, header.height, side, crop, numbers, can_shrink=True)
        pixels = jpeg.read_window(data, shrink, window)
    if pixels is None:
        image, orientation = _open(data)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        shrink, window, box = _plan(width, height, side, crop, numbers, can_shrink=image.format in _JPEGS)
        if shrink > 1:
            image.draft(None, (image.width // shrink, image.height // shrink))
        image = _upright_rgb(image, orientation)
        pixels = (image if window == (0, 0, *image.size) else image.crop(window)).tobytes()
    resize(pixels, window[2] - window[0], window[3] - window[1], box, out, crop.interpolation)


def open_image(data: bytes | memoryview) -> Image.Image:
    """The whole image, upright, in 8-bit RGB. Raises BadImage."""
    return _upright_rgb(*_open(bytes(data)))


def _plan(
    width: int, height: int, side: int, crop: Crop, draws: Sequence[float] | None, can_shrink: bool
) -> tuple[int, jpeg.Window, Box]:
    """How many times smaller to decode, the window of that smaller image to decode, and the crop inside it."""
    left, top, right, bottom = crop.box(width, height, side, draws)
    # Shrinking in the decoder filters differently. Whole images are scored against published figures, so they leave
    # the resize a factor of two, which hides the difference. Random crops take all the speed that there is.
    room = min(right - left, bottom - top) / (side if crop.mode == "inception" else 2 * side)
    shrink = 1 if room < 2 or not can_shrink else 2 if room < 4 else 4 if room < 8 else 8
    x0, x1 = _reach(left / shrink, right / shrink, math.ceil(width / shrink), side, RADII[crop.interpolation])
    y0, y1 = _reach(top / shrink, bottom / shrink, math.ceil(height / shrink), side, RADII[crop.interpolation])
    x0 -= x0 % jpeg.ALIGNMENT
    return shrink, (x0, y0, x1, y1), (left / shrink - x0, top / shrink - y0, right / shrink - x0, bottom / shrink - y0)


def _reach(start: float, stop: float, size: int, side: int, radius: float) -> tuple[int, int]:
    """The pixels that the filter touches, and a few more: chroma is interpolated differently at a window's edge."""
    margin = (stop - start) / side * (radius - 0.5) + 4
    return max(0, int(start - margin)), min(size, math.ceil(stop + margin))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(f"{width} x {height} is {_TOO_LARGE}")


def _open(data: bytes) -> tuple[Image.Image, int]:
    """The image, with only its header read, and its EXIF orientation."""
    if not data:
        raise BadImage("the file is empty")
    with _as_bad_image():
        image = Image.open(io.BytesIO(data), formats=_FORMATS)
    _check_size(*image.size)
    if image.format in _JPEGS and _scans(data) > MAX_SCANS:
        raise BadImage(f"over the limit of {MAX_SCANS} JPEG scans")
    return image, _orientation(image.info.get("exif", b""))


def _scans(data: bytes) -> int:
    return sum(data.count(b"\xff\xda\0" + bytes([6 + 2 * components, components])) for components in (1, 2, 3, 4))


def _orientation(exif: bytes) -> int:
    """1 to 8. Damaged EXIF data are no reason to lose a picture, so they count as upright."""
    tiff = exif.removeprefix(b"Exif\0\0")
    if not tiff:
        return 1
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for entry in range(entries):
            tag, value = struct.unpack_from(order + "H6xH", tiff, directory + 2 + 12 * entry)
            if tag == _ORIENTATION_TAG:
                return int(value) if value in _TURNS else 1
    except struct.error:
        pass
    return 1


def _upright_rgb(image: Image.Image, orientation: int) -> Image.Image:
    with _as_bad_image():
        image.load()
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))  # Pillow would clip it to white
        if image.mode != "RGB":
            image.info.pop("transparency", None)  # it is dropped anyway, but with a warning
            image = image.convert("RGB")
    return image if orientation == 1 else image.transpose(_TURNS[orientation])


@contextmanager
def _as_bad_image() -> Iterator[None]:
    """Pillow's decoders raise nearly any type on damaged bytes."""
    try:
        yield
    except MemoryError:  # the machine's fault: another run must not get a different batch
        raise
    except UnidentifiedImageError:
        raise BadImage("not an image in a known format, or its header is damaged") from None
    except Image.DecompressionBombError:
        raise BadImage(f"the image is {_TOO_LARGE}") from None
    except Exception as error:
        raise BadImage(str(error) or type(error).__name__) from error
