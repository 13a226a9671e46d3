"""Which part of an image is kept. Only its size is needed, so the choice is made before any pixel is decoded."""

import math
from collections.abc import Sequence

Box = tuple[float, float, float, float]  # left, top, right, bottom, in pixels

_ATTEMPTS = 10
CROP_DRAWS = 2 * _ATTEMPTS + 2  # an area and an aspect ratio for each attempt, then the position

_SMALLEST_AREA = 0.05
_WIDEST = 4 / 3
_CENTER_SHARE = 0.875


def crop_box(width: int, height: int, resolution: int, mode: str, draws: Sequence[float] | None = None) -> Box:
    """The part of a width x height image that is resized to a square of `resolution`."""
    if mode in ("none", "squash"):
        return 0, 0, width, height
    if mode == "center":
        return _center(width, height, resolution)
    if mode == "inception" and draws is not None:
        return _inception(width, height, draws)
    raise ValueError(f"the crop must be none, squash, center, or inception with its draws, not {mode!r}")


def _center(width: int, height: int, resolution: int) -> Box:
    """What is left by resizing the short side to resolution / 0.875 and keeping the middle, rounded as timm does."""
    short = int(resolution / _CENTER_SHARE)
    wide, high = (int(short * side / min(width, height)) for side in (width, height))
    left, top = round((wide - resolution) / 2), round((high - resolution) / 2)
    right, bottom = left + resolution, top + resolution
    return left * width / wide, top * height / high, right * width / wide, bottom * height / high


def _inception(width: int, height: int, draws: Sequence[float]) -> Box:
    """5% to 100% of the area, with a log-uniform aspect ratio between 3/4 and 4/3, anywhere that it fits."""
    for attempt in range(_ATTEMPTS):
        area = width * height * (_SMALLEST_AREA + (1 - _SMALLEST_AREA) * draws[2 * attempt])
        aspect = _WIDEST ** (2 * draws[2 * attempt + 1] - 1)
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            break
    else:  # a long, thin image: the largest crop of an allowed shape
        wide, high = min(width, round(height * _WIDEST)), min(height, round(width * _WIDEST))
    left, top = int(draws[-2] * (width - wide + 1)), int(draws[-1] * (height - high + 1))
    return left, top, left + wide, top + high
