"""Any depth, sign, polarity and transparency to 8-bit RGB. Pillow's `convert` clips the first and drops the last."""

from typing import Any

import numpy as np
from PIL import Image

DOUBT = "vitrail.doubt"  # a key of `Image.info`
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339  # TIFF's tags
_SIGNED, _WHITE_IS_ZERO = 2, 0
_DARK = 1 / 16  # of the range: the most that 12 bits kept in 16 can reach
_REMEDY = "Scale it to 8 bits, with the same range for every image"


def to_rgb(image: Image.Image) -> Image.Image:
    """Loads an image that has just been opened. Raises ValueError where its values have no known range."""
    tags: Any = getattr(image, "tag_v2", {})
    signed = _SIGNED in tags.get(_SAMPLE_FORMAT, ())
    # Pillow itself keeps the high byte of 16-bit colour.
    deep_colour = image.format in ("PNG", "TIFF") and ";16" in str(getattr(image, "tile", ""))
    image.load()
    brightest, doubt = 1.0, None
    if image.mode[0] in "IF" or signed:
        image, brightest = _eight_bits(image, tags, signed)
    elif deep_colour:
        brightest = np.asarray(image)[..., :3].max() / 256
    if 0 < brightest < _DARK:
        doubt = f"uses a small part of its range, as 12 bits kept in 16 do, and is nearly black. {_REMEDY}"
    if image.has_transparency_data:
        image = image.convert("RGBA")
        if image.getchannel("A").getbbox() is None:
            doubt = "is wholly transparent, and so is plain white"
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    image = image if image.mode == "RGB" else image.convert("RGB")
    if doubt:
        image.info[DOUBT] = doubt
    return image


def _eight_bits(image: Image.Image, tags: Any, signed: bool) -> tuple[Image.Image, float]:
    """A grey image, and the share of its range that its largest value reaches."""
    values = np.asarray(image)
    if image.mode == "F":
        if not 0 <= values.min() <= values.max() <= 1:
            raise ValueError(f"its values run from {values.min():g} to {values.max():g}, not within 0 to 1. {_REMEDY}")
        grey, brightest = np.rint(values * 255), float(values.max())
    else:
        bits = tags.get(_BITS, (16,))[0]  # Pillow scales other formats to 16 bits
        values = values.view(np.int8) if signed and bits == 8 else values
        if bits > 16:
            raise ValueError(f"it holds {bits}-bit integers, which have no agreed range. {_REMEDY}")
        if values.min() < 0:
            raise ValueError(f"it holds negative values, down to {values.min()}, so black is not known. {_REMEDY}")
        bits -= signed
        grey, brightest = (values.astype(np.uint32) << 8) >> bits, int(values.max()) / 2**bits
    if tags.get(_PHOTOMETRIC) == _WHITE_IS_ZERO:  # Pillow inverts only up to 8 bits
        grey = 255 - grey
    if (clear := image.info.get("transparency")) is not None:
        grey[values == clear] = 255
    return Image.fromarray(grey.astype(np.uint8)), brightest
