"""Antialiased resizing: Pillow's filters, in SIMD where `cykooz.resizer` has a wheel."""

import importlib.util
import threading

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitrail.pipeline.decoding.crop import Box, Size

RADII = {"nearest": 0.5, "bilinear": 1, "bicubic": 2, "lanczos": 3}  # of each filter, in pixels of the result
_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}  # by the resizer's names
_SIMD = importlib.util.find_spec("cykooz_resizer") is not None
if _SIMD:
    # The layer under its Python classes, which would add half again to the time for a 32 px image.
    from cykooz_resizer import Algorithm, FilterType, PixelType, rust_lib

    _RGB = PixelType.U8x3.value


class _Resizer(threading.local):
    """A resizer for each thread, since it keeps its buffers from image to image."""

    def __init__(self) -> None:
        self.rust = rust_lib.RustResizer()
        self.options = {
            name: rust_lib.RustResizeOptions().set_resize_alg(Algorithm.convolution.value, FilterType[kind].value, 2)
            for name, kind in _SIMD_FILTERS.items()
        }
        self.target = rust_lib.Image(1, 1, _RGB, None)

    def __call__(self, pixels: bytes, width: int, height: int, box: Box, size: Size, interpolation: str) -> bytes:
        (left, top, right, bottom), (high, wide) = box, size
        source, target, options = rust_lib.Image(width, height, _RGB, pixels), self.target, self.options[interpolation]
        if target.width() != wide or target.height() != high:
            target = self.target = rust_lib.Image(wide, high, _RGB, None)
        if _is_across_first(height, high):
            rows = rust_lib.Image(wide, height, _RGB, None)
            self.rust.resize(source, rows, options.set_crop_box(left, 0, right - left, height))
            source, left, right = rows, 0, wide
        self.rust.resize(source, target, options.set_crop_box(left, top, right - left, bottom - top))
        resized: bytes = target.buffer()
        return resized


_RESIZER = _Resizer() if _SIMD else None


def _is_across_first(height: int, new_height: int) -> bool:
    return height + 16 < new_height  # the pass along the rows is the slow one, so do it while they are few


def resize(pixels: bytes, width: int, height: int, box: Box, out: NDArray[np.uint8], interpolation: str) -> None:
    """Fill `out`, which is [H, W, 3] and contiguous, with that box of an RGB image."""
    high, wide, _ = out.shape
    if (height, width) == (high, wide) and box == (0, 0, wide, high):
        resized = pixels
    elif _RESIZER is None or interpolation not in _SIMD_FILTERS:
        image, kind = Image.frombytes("RGB", (width, height), pixels), Image.Resampling[interpolation.upper()]
        # Values are rounded and clipped between the passes, so keep the other resizer's order. Pillow starts across.
        if interpolation in _SIMD_FILTERS and not _is_across_first(height, high):
            left, top, right, bottom = box
            image, box = image.resize((width, high), kind, (0, top, width, bottom)), (left, 0, right, high)
        resized = image.resize((wide, high), kind, box).tobytes()
    else:
        resized = _RESIZER(pixels, width, height, box, (high, wide), interpolation)
    out.data.cast("B")[:] = resized
