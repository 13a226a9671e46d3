"""Many images as one picture."""

import importlib.util
import io
import math
import textwrap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageFont

_SMALLEST_CELL = 96
_GAP = 4
_LINE_HEIGHT = 16
_MOST_LINES = 3
_FONT_SIZE = 11

Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


def contact_sheet(
    images: Sequence[NDArray[np.uint8]], captions: Sequence[str] = (), columns: int = 0, wrap: bool = False
) -> bytes:
    """Return a PNG grid of [H, W, 3] images. Small ones are enlarged by a whole factor, to keep pixels visible.

    A caption's lines are cut to the images' width, or with `wrap` are broken between words.
    """
    side = max((max(image.shape[:2]) for image in images), default=1)
    cell = side * math.ceil(_SMALLEST_CELL / side)
    if wrap:
        captions = [textwrap.fill(text, cell // 6, max_lines=_MOST_LINES, placeholder="...") for text in captions]
    texts = [caption.splitlines()[:_MOST_LINES] for caption in captions]
    across, down = cell + _GAP, cell + _GAP + _LINE_HEIGHT * max(map(len, texts), default=0)
    columns = columns or max(1, math.ceil(math.sqrt(len(images))))
    sheet = Image.new("RGB", (columns * across + _GAP, math.ceil(len(images) / columns) * down + _GAP), "white")
    pen, font = ImageDraw.Draw(sheet), _font()
    for place, image in enumerate(images):
        left, top = _GAP + place % columns * across, _GAP + place // columns * down
        zoom = cell // max(image.shape[:2])
        enlarged = Image.fromarray(image.repeat(zoom, 0).repeat(zoom, 1))
        sheet.paste(enlarged, (left + (cell - enlarged.width) // 2, top + cell - enlarged.height))
        for row, line in enumerate(texts[place] if texts else ()):
            pen.text((left, top + cell + 1 + row * _LINE_HEIGHT), _fitted(line, font, cell), "black", font)
    file = io.BytesIO()
    sheet.save(file, "PNG", compress_level=1)
    return file.getvalue()


def _font() -> Font:
    """Return matplotlib's font, which has accents, Greek, Cyrillic and more, or on a bare worker Pillow's own."""
    if (matplotlib := importlib.util.find_spec("matplotlib")) and matplotlib.origin:
        return ImageFont.truetype(Path(matplotlib.origin).parent / "mpl-data/fonts/ttf/DejaVuSans.ttf", _FONT_SIZE)
    return ImageFont.load_default(_FONT_SIZE)


def _fitted(line: str, font: Font, width: int) -> str:
    """Return a line cut to `width` pixels.

    A letter that the font lacks is written as its code, since two rows of empty boxes would look alike.
    """
    blank = bytes(font.getmask("\uffff"))
    drawn = {letter: letter.isascii() or bytes(font.getmask(letter)) != blank for letter in set(line[: width // 3])}
    prefix = shown = "".join(letter if drawn[letter] else ascii(letter)[1:-1] for letter in line[: width // 3])
    while font.getlength(shown) > width:
        prefix = prefix[: min(len(prefix) - 1, int(len(prefix) * width / font.getlength(shown)))]
        shown = prefix + "\N{HORIZONTAL ELLIPSIS}"
    return shown
