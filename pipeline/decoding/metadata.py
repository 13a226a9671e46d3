"""An image's orientation, and keeping the rest of its metadata from the decoder. Damaged metadata count as upright."""

import io
import re
import struct
import zlib
from collections.abc import Iterator

from PIL import Image

PNG = b"\x89PNG\r\n\x1a\n"
_ORIENTATION, _LONG = 0x0112, 4
_PIXEL_CHUNKS = (b"IHDR", b"PLTE", b"tRNS", b"IDAT", b"IEND")
_ORIENTING_TEXTS = (b"exif\0", b"Raw profile type exif\0", b"XML:com.adobe.xmp\0")  # the first choice first
_XMP_ORIENTATION = re.compile(rb'tiff:Orientation(?:="|>)([0-9])')
_SEGMENT = struct.Struct(">BBH")
_MOST_CHUNKS_TRIED = 4


def _chunk(kind: bytes, body: bytes) -> bytes:
    return struct.pack(">I", len(body)) + kind + body + struct.pack(">I", zlib.crc32(kind + body))


_DOT_START = PNG + _chunk(b"IHDR", struct.pack(">IIB4x", 1, 1, 8))
_DOT_END = _chunk(b"IDAT", zlib.compress(bytes(2))) + _chunk(b"IEND", b"")


def orientation(image: Image.Image) -> int:
    """1 to 8, from EXIF or XMP. Pillow turns a TIFF itself."""
    if image.format != "TIFF":
        return _stated(image) or 1
    if not isinstance(xmp := image.info.get("xmp", b""), bytes):  # stored as text or numbers, on which that fails
        image.info["xmp"] = str(xmp).encode(errors="replace")
    return 1


def _stated(image: Image.Image) -> int | None:
    if not image.info.keys() & {"exif", "xmp", "Raw profile type exif", "XML:com.adobe.xmp"}:
        return None
    try:
        value = image.getexif().get(_ORIENTATION, 0)
    except Exception:  # Pillow's parsers raise nearly any type
        return None
    return int(value) if value in range(1, 9) else None


def is_upright(exif: bytes, xmp: bytes) -> bool:
    """Return whether a JPEG's segments surely ask for no turn. Pillow, which is slower, settles the other cases."""
    return _exif_orientation(exif) == 1 and not (xmp and (match := _XMP_ORIENTATION.search(xmp)) and match[1] != b"1")


def _exif_orientation(exif: bytes) -> int:
    tiff = exif.removeprefix(b"Exif\0\0")
    if not tiff:
        return 1
    order = "<" if tiff.startswith(b"II") else ">"
    try:
        (directory,) = struct.unpack_from(order + "I", tiff, 4)
        (entries,) = struct.unpack_from(order + "H", tiff, directory)
        for at in range(directory + 2, directory + 2 + 12 * entries, 12):
            tag, kind = struct.unpack_from(order + "HH", tiff, at)
            if tag == _ORIENTATION:
                (value,) = struct.unpack_from(order + ("I" if kind == _LONG else "H"), tiff, at + 8)
                return int(value) if 1 <= value <= 8 else 1
    except struct.error:
        pass
    return 1


def bare_png(data: bytes) -> tuple[bytes, int]:
    """Return a PNG with only the chunks that make its pixels, and its orientation.

    Pillow refuses a whole file for a long or damaged text, and takes a text named `interlace` for its own setting.
    """
    kept, start, place = [], 0, len(PNG)
    orienting: list[tuple[int, bytes]] = []
    while place + 12 <= len(data):
        end, kind = place + 12 + int.from_bytes(data[place : place + 4]), data[place + 4 : place + 8]
        if kind == b"IEND" or not kind.isalpha():
            break
        if kind not in _PIXEL_CHUNKS:
            kept.append(data[start:place])
            start = end
            texts = (rank for rank, text in enumerate(_ORIENTING_TEXTS) if data.startswith(text, place + 8))
            if (rank := -1 if kind == b"eXIf" else next(texts, None)) is not None:
                orienting.append((rank, data[place:end]))
        place = end
    stated = (_png_orientation(chunk) for _, chunk in sorted(orienting)[:_MOST_CHUNKS_TRIED])
    return b"".join([*kept, data[start:]]), next(filter(None, stated), 1)


def _png_orientation(chunk: bytes) -> int | None:
    """Return the orientation that Pillow reads in one chunk, by setting it in a picture of one pixel."""
    try:
        return _stated(Image.open(io.BytesIO(_DOT_START + chunk + _DOT_END), formats=("PNG",)))
    except Exception:
        return None


def _segments(data: bytes) -> Iterator[tuple[int, int, int]]:
    """Yield the marker, start and end of each segment of a JPEG before its first scan."""
    place = 2
    while place + _SEGMENT.size <= len(data):
        lead, marker, length = _SEGMENT.unpack_from(data, place)
        if lead != 0xFF or marker == 0xDA:
            return
        yield marker, place, place + 2 + length
        place += 2 + length


def bare_jpeg(data: bytes) -> bytes:
    """Return a JPEG without its application segments. A whole one of Adobe's stays, as it names the colours."""
    kept, start = [], 0
    for marker, place, end in _segments(data):
        if 0xE0 <= marker <= 0xEF and not (marker == 0xEE and end - place >= 16):
            kept.append(data[start:place])
            start = end
    return b"".join([*kept, data[start:]])


def jpeg_orientation(data: bytes) -> int:
    """Return a JPEG's EXIF orientation, from 1 to 8."""
    bodies = (data[start + 4 : end] for marker, start, end in _segments(data) if marker == 0xE1)
    return _exif_orientation(next((body for body in bodies if body.startswith(b"Exif\0\0")), b""))
