"""Antialiased resizing: Pillow's filters, in SIMD where `cykooz.resizer` has a wheel."""

import importlib.util
import threading

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from vitrail.pipeline.decoding.crop import Box

RADII = {"nearest": 0.5, "bilinear": 1, "bicubic": 2, "lanczos": 3}  # of each filter, in pixels of the result
_SIMD_FILTERS = {"bilinear": "bilinear", "bicubic": "catmull_rom", "lanczos": "lanczos3"}  # by the resizer's names
_SIMD = importlib.util.find_spec("cykooz_resizer") is not None
if _SIMD:
    # The layer under its Python classes, which would add half again to the time for a 32 px image.
    from cykooz_resizer import Algorithm, FilterType, PixelType, rust_lib

    _RGB = PixelType.U8x3.value


class _Resizer(threading.local):
    """One for each thread, since it keeps its buffers from image to image."""

    def __init__(self) -> None:
        self.rust = rust_lib.RustResizer()
        self.options = {
            name: rust_lib.RustResizeOptions().set_resize_alg(Algorithm.convolution.value, FilterType[kind].value, 2)
            for name, kind in _SIMD_FILTERS.items()
        }
        self.target = rust_lib.Image(1, 1, _RGB, None)

    def __call__(self, pixels: bytes, width: int, height: int, box: Box, side: int, interpolation: str) -> bytes:
        left, top, right, bottom = box
        source, target, options = rust_lib.Image(width, height, _RGB, pixels), self.target, self.options[interpolation]
        if target.width() != side:
            target = self.target = rust_lib.Image(side, side, _RGB, None)
        if _is_across_first(height, side):
            rows = rust_lib.Image(side, height, _RGB, None)
            self.rust.resize(source, rows, options.set_crop_box(left, 0, right - left, height))
            source, left, right = rows, 0, side
        self.rust.resize(source, target, options.set_crop_box(left, top, right - left, bottom - top))
        resized: bytes = target.buffer()
        return resized


_RESIZER = _Resizer() if _SIMD else None


def _is_across_first(height: int, side: int) -> bool:
    return height + 16 < side  # the pass along the rows is the slow one, so do it while they are few


def resize(pixels: bytes, width: int, height: int, box: Box, out: NDArray[np.uint8], interpolation: str) -> None:
    """Fill `out`, which is [side, side, 3] and contiguous, with that box of an RGB image."""
    side = len(out)
    if width == height == side and box == (0, 0, side, side):
        resized = pixels
    elif _RESIZER is None or interpolation not in _SIMD_FILTERS:
        image, kind = Image.frombytes("RGB", (width, height), pixels), Image.Resampling[interpolation.upper()]
        # Values are rounded and clipped between the passes, so keep the other resizer's order. Pillow starts across.
        if interpolation in _SIMD_FILTERS and not _is_across_first(height, side):
            left, top, right, bottom = box
            image, box = image.resize((width, side), kind, (0, top, width, bottom)), (left, 0, right, side)
        resized = image.resize((side, side), kind, box).tobytes()
    else:
        resized = _RESIZER(pixels, width, height, box, side, interpolation)
    out.data.cast("B")[:] = resized
