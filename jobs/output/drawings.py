"""The PNG file that a command's `--png` names. It may replace an earlier drawing, and nothing else."""

import io
import os

from PIL import Image, PngImagePlugin

from vitrail.cluster import storage
from vitrail.errors import UserError

_KEY, _MAKER = "Software", "Vitrail"
_GAP = 4  # the white margin of a contact sheet, in pixels
_FASTEST_ZLIB = b"IDATx\x01"


def check_free(location: str) -> None:
    """Raise a `UserError` if a file is there that Vitrail did not draw."""
    if storage.exists(location) and not _is_ours(location):
        raise UserError(f"--png: {storage.redact(location)} exists, and Vitrail did not draw it. Give another name.")


def save(location: str, png: bytes, readers: storage.Readers) -> None:
    """Write a picture, marked so that a later command knows that it may replace it."""
    check_free(location)
    text, marked = PngImagePlugin.PngInfo(), io.BytesIO()
    text.add_text(_KEY, _MAKER)
    Image.open(io.BytesIO(png)).save(marked, "PNG", pnginfo=text, compress_level=1)
    try:
        storage.write(location, marked.getvalue(), readers)
    except OSError as error:
        raise UserError(storage.redact(f"--png: cannot write {location}: {error.strerror or error}.")) from None


def _is_ours(location: str) -> bool:
    if not (storage.is_remote(location) or os.path.isfile(location)):  # a pipe or a device must not be read
        return False
    try:
        with storage.open_file(location) as file:
            start = file.read(64)
            image = Image.open(file, formats=("PNG",))
            return image.info.get(_KEY) == _MAKER or _is_unmarked_sheet(image, start)
    except (OSError, Image.DecompressionBombError):
        return False


def _is_unmarked_sheet(image: Image.Image, start: bytes) -> bool:
    """Return whether this is a contact sheet with no mark, such as a trial's `batch.png` or an earlier release's.

    It has no metadata, the fastest compression, and a white margin that the first row of images ends.
    """
    if image.mode != "RGB" or image.info or _FASTEST_ZLIB not in start:
        return False
    box = image.convert("L").point(lambda value: 255 - value).getbbox()
    return box is not None and min(box[:2]) == _GAP and box[2] <= image.width - _GAP
