"""Many images as one picture."""

import io
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_SMALLEST_CELL = 96
_GAP = 4
_CAPTION_HEIGHT = 16


def contact_sheet(images: Sequence[NDArray[np.uint8]], captions: Sequence[str] | None = None) -> bytes:
    """A PNG grid of [H, W, 3] images. Small ones are enlarged by a whole factor, so that their pixels stay visible."""
    side = max((max(image.shape[:2]) for image in images), default=1)
    zoom = math.ceil(_SMALLEST_CELL / side)
    cell = side * zoom
    across, down = cell + _GAP, cell + _GAP + (_CAPTION_HEIGHT if captions else 0)
    columns = max(1, math.ceil(math.sqrt(len(images))))
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white")
    font = ImageFont.load_default(12)
    for place, image in enumerate(images):
        left, top = _GAP + place % columns * across, _GAP + place // columns * down
        sheet.paste(Image.fromarray(image.repeat(zoom, 0).repeat(zoom, 1)), (left, top))
        if captions:
            strip = Image.new("RGB", (cell, _CAPTION_HEIGHT), "white")  # cuts off a long caption
            ImageDraw.Draw(strip).text((0, 0), captions[place][:200], fill="black", font=font)
            sheet.paste(strip, (left, top + cell))
    file = io.BytesIO()
    sheet.save(file, "PNG", compress_level=1)
    return file.getvalue()
