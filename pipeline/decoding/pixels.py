"""Any depth, sign, polarity and transparency to 8-bit RGB. Pillow's `convert` clips the first and drops the last."""

import io
import sys
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

DOUBT = "vitrail.doubt"  # a key of `Image.info`
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_SIGNED, _WHITE_IS_ZERO = 2, 0
_DARK = 1 / 16  # of the range: the most that 12 bits kept in 16 can reach
_RESCALE = "Scale it to 8 bits, with the same range for every image"
_GIVE_DEPTH = "Give the bits that it uses as `bit_depth` (--bit-depth)"
_OTHER_BYTE_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


class Depth(NamedTuple):
    """How much of its range an image with more than 8 bits a value uses."""

    stored: int | None  # the file's bits, or None where they give no range: 32-bit integers, and floats above 1
    used: int  # the bits of its largest value


def to_rgb(image: Image.Image, bit_depth: int | None = None) -> Image.Image:
    """Load an image that has just been opened. Raises ValueError where its values have no known range."""
    brightest, doubt = 1.0, None
    if _is_deep_grey(image):
        image, brightest = _grey_to_eight_bits(image, bit_depth)
    elif _is_deep_colour(image) and bit_depth:
        image = _colour_to_eight_bits(image, bit_depth)
    elif _is_deep_colour(image):  # Pillow itself keeps the high byte
        brightest = np.asarray(image)[..., :3].max() / 256
    image.load()
    if 0 < brightest < _DARK and not bit_depth:
        doubt = f"uses a small part of its range, as 12 bits kept in 16 do, and is nearly black. {_GIVE_DEPTH}"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox() is None:
            doubt = "is wholly transparent, and so is plain white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if doubt:
        image.info[DOUBT] = doubt
    return image


def measure_depth(image: Image.Image) -> Depth | None:
    """Return the range of an image that has just been opened. None if it has 8 bits, or floats from 0 to 1."""
    if _is_deep_colour(image):
        return Depth(16, int(_colour_values(image)[..., :3].max()).bit_length())
    if not _is_deep_grey(image):
        return None
    values, bits = _grey_values(image)
    largest = values.max()
    if image.mode == "F" and not 1 < largest < np.inf:
        return None
    if bits is not None and bits <= 8:
        return None
    return Depth(bits, max(0, int(largest)).bit_length())


def _tags(image: Image.Image) -> Any:
    return getattr(image, "tag_v2", {})


def _is_signed(image: Image.Image) -> bool:
    return _SIGNED in _tags(image).get(_SAMPLE_FORMAT, ())


def _is_deep_grey(image: Image.Image) -> bool:
    return image.mode[0] in "IF" or _is_signed(image)


def _is_deep_colour(image: Image.Image) -> bool:
    """Return whether it has 16-bit colour. That can be told only before the image is loaded."""
    return image.format in ("PNG", "TIFF") and not _is_deep_grey(image) and ";16" in str(getattr(image, "tile", ""))


def _grey_values(image: Image.Image) -> tuple[NDArray[Any], int | None]:
    """Return the values as stored, and how many bits reach from black to white, if the file says."""
    values, signed = np.asarray(image), _is_signed(image)
    bits = _tags(image).get(_BITS, (16,))[0]  # Pillow scales other formats to 16 bits
    if image.mode == "F" or bits > 16:
        return values, None
    if signed and bits == 8:
        values = values.view(np.int8)
    return values, bits - signed


def _grey_to_eight_bits(image: Image.Image, bit_depth: int | None) -> tuple[Image.Image, float]:
    """Return a grey image, and the share of its range that its largest value reaches."""
    values, bits = _grey_values(image)
    least, largest = values.min(), values.max()
    if not np.isfinite([least, largest]).all():
        raise ValueError(f"its values run from {least:g} to {largest:g}. {_RESCALE}")
    if least < 0:
        raise ValueError(f"it holds negative values, down to {least:g}, so black is not known. {_RESCALE}")
    if image.mode == "F" and largest <= 1:
        grey, brightest = np.rint(values * 255), float(largest)
    else:
        if bit_depth and (bits is None or bits > 8):
            bits = min(bit_depth, bits or bit_depth)
        if bits is None and image.mode == "F":
            raise ValueError(f"its values run from {least:g} to {largest:g}, not within 0 to 1. {_GIVE_DEPTH}")
        if bits is None:
            raise ValueError(f"it holds 32-bit integers, which have no agreed range. {_GIVE_DEPTH}")
        grey, brightest = _scaled(values, bits), float(largest) / 2**bits
    if _tags(image).get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        grey = 255 - grey
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey.astype(np.uint8)), brightest


def _scaled(values: NDArray[Any], bits: int) -> NDArray[np.uint8]:
    """Return the highest 8 of `bits` bits. Fewer than 7 are stretched, so that their largest value is white."""
    if values.max() >= 2**bits:
        raise ValueError(f"it holds values up to {values.max():g}, and `bit_depth: {bits}` ends at {2**bits - 1}")
    whole = values.astype(np.uint32)
    if bits < 7:
        return np.asarray(whole * 255 // (2**bits - 1), np.uint8)
    return (whole >> (bits - 8) if bits >= 8 else whole << 1).astype(np.uint8)


def _colour_to_eight_bits(image: Image.Image, bit_depth: int) -> Image.Image:
    values, bits = _colour_values(image), min(bit_depth, 16)
    channels = [_scaled(values[..., :3], bits)]
    if values.shape[2] == 4:  # opaque is 65535 in some files, and the largest value of `bits` in others
        fourth = values[..., 3:]
        channels.append(_scaled(fourth, 16 if fourth.max() >= 2**bits else bits))
    return Image.frombytes(image.mode, image.size, np.concatenate(channels, axis=2).tobytes())


def _colour_values(image: Any) -> NDArray[np.uint16]:
    """Return [H, W, 3 or 4] values of 16 bits.

    Pillow has no mode for them, and keeps each one's high byte. Told the other byte order, it keeps the low byte.
    """
    image.fp.seek(0)
    again: Any = Image.open(io.BytesIO(image.fp.read()), formats=(image.format,))
    grey_with_alpha = again.tile[0].args == "LA;16B"

    def swapped(raw_mode: str) -> str:
        return "RGBA" if grey_with_alpha else raw_mode[:-1] + _OTHER_BYTE_ORDER[raw_mode[-1]]

    again.tile = [
        tile._replace(args=swapped(tile.args) if image.format == "PNG" else (swapped(tile.args[0]), *tile.args[1:]))
        for tile in again.tile
    ]
    low = np.asarray(again)
    if grey_with_alpha:  # that reading gave all four bytes: grey high and low, then alpha high and low
        low = low[..., [1, 1, 1, 3]]
    return np.asarray(np.asarray(image).astype(np.uint16) << 8 | low)
