"""Decode only some rows and columns of a plain JPEG, which libjpeg-turbo can do and Pillow cannot.

The pixels are exactly Pillow's. This is only a short cut: what it declines, Pillow decodes or refuses.
"""

import ctypes
import importlib.util
import struct
from typing import NamedTuple

ALIGNMENT = 16  # a window's left edge must lie on a block, and the blocks of a plain JPEG are 8 or 16 wide

Window = tuple[int, int, int, int]  # left, top, right, bottom

_START, _END = b"\xff\xd8", b"\xff\xd9"
_BASELINE_FRAME, _APP1, _SCAN = 0xC0, 0xE1, 0xDA
# Those and tables, applications' data and comments. The library takes some other markers to have no length, so it
# could find a frame where we see none, and it is too old to be given any but a baseline one.
_PLAIN_MARKERS = frozenset((_BASELINE_FRAME, _SCAN, 0xC4, 0xDB, 0xDD, *range(0xE0, 0xF0), 0xFE))
_MOST_SEGMENTS = 256
_SEGMENT, _FRAME = struct.Struct(">BBH"), struct.Struct(">BHH")
_PLAIN_SAMPLING = (b"\x11", b"\x22", b"\x11\x11\x11", b"\x21\x11\x11", b"\x22\x11\x11")  # grey, 4:4:4, 4:2:2, 4:2:0
_DECOMPRESSOR, _RGB = 1, 0  # TJINIT_DECOMPRESS, TJPF_RGB


class JpegHeader(NamedTuple):
    """A JPEG's size, and the segments that may say how it is turned."""

    width: int
    height: int
    exif: bytes
    xmp: bytes


class _Region(ctypes.Structure):
    _fields_ = tuple((name, ctypes.c_int) for name in ("x", "y", "w", "h"))


class _Fraction(ctypes.Structure):
    _fields_ = (("num", ctypes.c_int), ("denom", ctypes.c_int))


def _load() -> ctypes.CDLL | None:
    """Load the TurboJPEG 3 library from the `turbojpeg` wheel, if there is one. Its Python functions cannot crop."""
    spec = importlib.util.find_spec("turbojpeg")
    if spec is None or spec.origin is None or not spec.origin.endswith(".so"):  # PyTurboJPEG takes the same name
        return None
    library = ctypes.CDLL(spec.origin)
    handle, source = ctypes.c_void_p, (ctypes.c_char_p, ctypes.c_size_t)
    library.tj3Init.restype = handle
    library.tj3DecompressHeader.argtypes = (handle, *source)
    library.tj3SetScalingFactor.argtypes = (handle, _Fraction)
    library.tj3SetCroppingRegion.argtypes = (handle, _Region)
    library.tj3Decompress8.argtypes = (handle, *source, ctypes.c_char_p, ctypes.c_int, ctypes.c_int)
    library.tj3Destroy.argtypes = (handle,)
    return library


_TURBO = _load()


def plain_header(data: bytes) -> JpegHeader | None:
    """Return the header of an 8-bit baseline JPEG with one scan and a common subsampling, or else None."""
    # Decoding stops at the window's last row, so it would not notice that a file is cut below it.
    if _TURBO is None or not data.startswith(_START) or not data.endswith(_END):
        return None
    place, size, sampling, exif, xmp = len(_START), None, b"", b"", b""
    try:
        for _ in range(_MOST_SEGMENTS):
            lead, marker, length = _SEGMENT.unpack_from(data, place)
            body, place = place + 4, place + 2 + length
            if lead != 0xFF or marker not in _PLAIN_MARKERS or length < 2:
                break
            if marker == _SCAN:
                only_scan = data[body] == len(sampling)  # it holds every component
                return JpegHeader(*size, exif, xmp) if size and only_scan else None
            if marker == _BASELINE_FRAME:
                bits, height, width = _FRAME.unpack_from(data, body)
                sampling = data[body + 7 : place : 3]
                if bits != 8 or not width * height or sampling not in _PLAIN_SAMPLING:
                    break
                size = width, height
            elif marker == _APP1 and not exif and data.startswith(b"Exif\0\0", body):
                exif = data[body:place]
            elif marker == _APP1 and data.startswith(b"http://ns.adobe.com/xap/", body):
                xmp = data[body:place]
    except (struct.error, IndexError):
        pass
    return None


def read_window(data: bytes, shrink: int, window: Window) -> bytes | None:
    """Return a window of the image at 1 / `shrink` of its size as RGB, or None if libjpeg-turbo complains."""
    assert _TURBO is not None
    left, top, right, bottom = window
    width, height = right - left, bottom - top
    pixels = bytes(3 * width * height)  # the decoder fills it in place: the resizer takes no other type
    handle = _TURBO.tj3Init(_DECOMPRESSOR)  # a new one each time, since a handle remembers the last image's tables
    try:
        failed = (
            _TURBO.tj3DecompressHeader(handle, data, len(data))
            or (shrink > 1 and _TURBO.tj3SetScalingFactor(handle, _Fraction(1, shrink)))
            or _TURBO.tj3SetCroppingRegion(handle, _Region(left, top, width, height))
            or _TURBO.tj3Decompress8(handle, data, len(data), pixels, 3 * width, _RGB)
        )
    finally:
        _TURBO.tj3Destroy(handle)
    return None if failed else pixels
