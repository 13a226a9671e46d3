"""Decode a small, plain PNG without opening it as a file, which takes Pillow longer than the pixels do.

The decoder is Pillow's own. This is only a short cut: what it declines, Pillow opens or refuses.
"""

import struct
import zlib

import numpy as np
from PIL import Image

from vitrail.pipeline.decoding import metadata

_MOST_PIXELS = 2**15
_START = metadata.PNG + b"\0\0\0\x0dIHDR"
_END = b"\0\0\0\0IEND\xae\x42\x60\x82"
_HEAD = struct.Struct(">16xII5sII4s")  # IHDR's size, kind and checksum, then the next chunk's length and name
_MODES = {b"\x08\0\0\0\0": "L", b"\x08\2\0\0\0": "RGB"}  # 8 bits, and not interlaced


def read_plain(data: bytes) -> tuple[bytes, int, int] | None:
    """The RGB pixels, width and height of an upright, opaque PNG with one chunk of data. None for anything else."""
    if len(data) < _HEAD.size or not data.startswith(_START) or not data.endswith(_END):
        return None
    width, height, kind, checksum, length, name = _HEAD.unpack_from(data)
    if kind not in _MODES or not 0 < width * height <= _MOST_PIXELS or checksum != zlib.crc32(data[12:29]):
        return None
    if _HEAD.size + length + 4 + len(_END) != len(data):
        bare, orientation = metadata.bare_png(data)
        return read_plain(bare) if orientation == 1 and len(bare) < len(data) else None
    if name != b"IDAT":
        return None
    mode = _MODES[kind]
    try:
        pixels = Image.frombytes(mode, (width, height), data[_HEAD.size : _HEAD.size + length], "zip", mode).tobytes()
    except ValueError:
        return None
    return np.frombuffer(pixels, np.uint8).repeat(3).tobytes() if mode == "L" else pixels, width, height
