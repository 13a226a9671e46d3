"""An image file's bytes to crops of RGB pixels. The crops are chosen from the header, and little else is decoded."""

import functools
import io
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray
from PIL import Image, UnidentifiedImageError

from vitrail.errors import UserError
from vitrail.pipeline.decoding import jpeg, metadata, pixels
from vitrail.pipeline.decoding.crop import CROP_DRAWS, Box, Crop, Size
from vitrail.pipeline.decoding.pixels import DOUBT
from vitrail.pipeline.decoding.resize import RADII, resize
from vitrail.pipeline.sources.kinds import UNDECODED

__all__ = [
    "CROP_DRAWS",
    "DOUBT",
    "MAX_PIXELS",
    "BadImage",
    "decode",
    "decode_crops",
    "doubt_about",
    "may_be_doubtful",
    "measure_depth",
    "open_image",
]

MAX_PIXELS = 2**27
MAX_SIDE = 65_500  # also JPEG's own
MAX_SCANS = 500  # a progressive JPEG has about 10, and each is a pass over the whole image

_FORMATS = ("JPEG", "PNG", "BMP", "GIF", "PPM", "WEBP", "TIFF", "AVIF", "JPEG2000")
_JPEGS = ("JPEG", "MPO")
_HEIF_BRANDS = (b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"mif1", b"msf1")
_TOO_LARGE = f"over the limit of {MAX_PIXELS:,} pixels and {MAX_SIDE:,} a side"
_UNDECODED = {
    b"\x0cJXL ": UNDECODED["jxl"],
    b"version http": "it is a Git LFS pointer. Fetch the images with `git lfs pull`",
}
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


# A crop to cut: its size, how it is chosen, and its CROP_DRAWS numbers if it is random.
Cut = tuple[Size, Crop, Sequence[float] | None]


class BadImage(Exception):
    """Bytes that are not a whole image within the limits. The message says why."""


def decode(
    data: bytes | memoryview,
    out: NDArray[np.uint8],
    crop: Crop,
    draws: NDArray[np.float64] | None = None,
    bit_depth: int | None = None,
) -> None:
    """Write what `crop` and `draws` choose into `out`: [H, W, 3], contiguous.

    `bit_depth` is the number of bits that an image with more than 8 really uses. Images of 8 bits ignore it.
    Raises BadImage, and then leaves `out` as it was. Threads may call this at once, and mostly run without the GIL.
    """
    size = out.shape[0], out.shape[1]
    decode_crops(data, [out], ((size, crop, None if draws is None else draws.tolist()),), bit_depth)


def decode_crops(
    data: bytes | memoryview, outs: Sequence[NDArray[np.uint8]], cuts: tuple[Cut, ...], bit_depth: int | None = None
) -> Size:
    """Write each cut into its array of `outs`, from one decode of what they cover. Return the whole image's size."""
    data = bytes(data)
    plan = _plan if any(draws for _, _, draws in cuts) else _fixed_plan
    rgb = None
    header = jpeg.plain_header(data)
    if header and metadata.is_upright(header.exif, header.xmp):
        width, height = header.width, header.height
        _check_size(width, height)
        shrink, window, boxes = plan(width, height, cuts, can_shrink=True)
        rgb = jpeg.read_window(data, shrink, window)
    if rgb is None:
        image, orientation = _open(data)
        width, height = image.size[::-1] if orientation >= 5 else image.size
        shrink, window, boxes = plan(width, height, cuts, can_shrink=image.format in _JPEGS)
        if shrink > 1:
            image.draft(None, (image.width // shrink, image.height // shrink))
        image = _upright_rgb(image, orientation, bit_depth)
        rgb = (image if window == (0, 0, *image.size) else image.crop(window)).tobytes()
    for out, (_, crop, _), box in zip(outs, cuts, boxes, strict=True):
        resize(rgb, window[2] - window[0], window[3] - window[1], box, out, crop.interpolation)
    return height, width


def open_image(data: bytes | memoryview, bit_depth: int | None = None) -> Image.Image:
    """Return the image upright in 8-bit RGB, or raise BadImage. `info[DOUBT]` is set if it looks wrongly stored."""
    return _upright_rgb(*_open(bytes(data)), bit_depth)


def measure_depth(data: bytes | memoryview) -> pixels.Depth | None:
    """Return the range of an image with more than 8 bits a value, or None for any other. Raises BadImage."""
    data = bytes(data)
    if not may_be_doubtful(data):
        return None
    image, _ = _open(data)
    with _as_bad_image():
        return pixels.measure_depth(image)


def may_be_doubtful(data: bytes) -> bool:
    """Return whether a file may have transparency or more than 8 bits a value, going by its first bytes."""
    if data.startswith(metadata.PNG):
        return data[24:25] == b"\x10" or data[25:26] in (b"\4", b"\6")
    return data.startswith((b"II*", b"II+", b"MM\0", b"P5", b"Pf", b"BM", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP"))


def doubt_about(data: bytes) -> str | None:
    """Return words to follow the name of an image that is bad or comes out plain white. Deep images are not judged."""
    try:
        return None if measure_depth(data) else open_image(data).info.get(DOUBT)
    except BadImage as error:
        return f"is a bad sample: {error}"


def _plan(width: int, height: int, cuts: tuple[Cut, ...], can_shrink: bool) -> tuple[int, jpeg.Window, list[Box]]:
    """Return how many times smaller to decode, the window of that smaller image to decode, and the crops inside it."""
    boxes, room = [], math.inf  # room: how many times smaller every crop could be, and still fill its size
    for size, crop, draws in cuts:
        left, top, right, bottom = box = crop.box(width, height, size, draws)
        boxes.append(box)
        # Shrinking in the decoder filters differently. Whole images are scored against published figures, so they
        # leave the resize a factor of two, which hides the difference. Random crops take all the speed that there is.
        spare = 1 if crop.mode == "inception" else 2
        room = min(room, (right - left) / (spare * size[1]), (bottom - top) / (spare * size[0]))
    shrink = 1 if room < 2 or not can_shrink else 2 if room < 4 else 4 if room < 8 else 8
    if shrink > 1:
        width, height = math.ceil(width / shrink), math.ceil(height / shrink)
        boxes = [(left / shrink, top / shrink, right / shrink, bottom / shrink) for left, top, right, bottom in boxes]
    x0, y0, x1, y1 = width, height, 0, 0
    for ((high, wide), crop, _), (left, top, right, bottom) in zip(cuts, boxes, strict=True):
        radius = RADII[crop.interpolation]
        across, down = _reach(left, right, width, wide, radius), _reach(top, bottom, height, high, radius)
        x0, y0, x1, y1 = min(x0, across[0]), min(y0, down[0]), max(x1, across[1]), max(y1, down[1])
    x0 -= x0 % jpeg.ALIGNMENT
    inside = [(left - x0, top - y0, right - x0, bottom - y0) for left, top, right, bottom in boxes]
    return shrink, (x0, y0, x1, y1), inside


_fixed_plan = functools.lru_cache(maxsize=64)(_plan)  # tiny images, for which a plan's time counts, share one size


def _reach(start: float, stop: float, size: int, side: int, radius: float) -> tuple[int, int]:
    """Return the pixels that the filter touches and a few more, since chroma decodes otherwise at a window's edge."""
    margin = (stop - start) / side * (radius - 0.5) + 4
    return max(0, int(start - margin)), min(size, math.ceil(stop + margin))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS or max(width, height) > MAX_SIDE:
        raise BadImage(f"{width} x {height} is {_TOO_LARGE}")


def _open(data: bytes) -> tuple[Image.Image, int]:
    """Return the image, with only its header read, and its EXIF orientation."""
    if not data:
        raise BadImage("the file is empty")
    if remedy := next((its for start, its in _UNDECODED.items() if start in data[:12]), None):
        raise BadImage(remedy)
    if data[4:8] == b"ftyp" and data[8:12] in _HEIF_BRANDS and b"avif" not in data[16:32]:
        return _open_heif(data), 1
    data, orientation = metadata.bare_png(data) if data.startswith(metadata.PNG) else (data, None)
    with _as_bad_image():
        try:
            image = Image.open(io.BytesIO(data), formats=_FORMATS)
        except UnidentifiedImageError:  # Pillow gives up on a JPEG for a fault in any segment
            image = Image.open(io.BytesIO(metadata.bare_jpeg(data)), formats=("JPEG",))
            orientation = metadata.jpeg_orientation(data)
    _check_size(*image.size)
    if image.format in _JPEGS and _scans(data) > MAX_SCANS:
        raise BadImage(f"over the limit of {MAX_SCANS} JPEG scans")
    return image, orientation or metadata.orientation(image)


def _open_heif(data: bytes) -> Image.Image:
    """Return a HEIC image with only its header read. The library turns it upright."""
    try:
        from pillow_heif import HeifImageFile
    except ImportError:  # not a BadImage, since another machine must not get a different batch
        raise UserError("HEIC images need the package pillow-heif. Install it on every node.") from None
    with _as_bad_image():
        image = HeifImageFile(io.BytesIO(data))  # type: ignore[no-untyped-call]
    _check_size(*image.size)
    return image


def _scans(data: bytes) -> int:
    return sum(data.count(b"\xff\xda\0" + bytes([6 + 2 * components, components])) for components in (1, 2, 3, 4))


def _upright_rgb(image: Image.Image, orientation: int, bit_depth: int | None) -> Image.Image:
    with _as_bad_image():
        image = pixels.to_rgb(image, bit_depth)
    return image if orientation == 1 else image.transpose(_TURNS[orientation])


@contextmanager
def _as_bad_image() -> Iterator[None]:
    """Turn any error into BadImage, since Pillow's decoders raise nearly any type on damaged bytes."""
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
