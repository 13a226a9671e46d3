"""Which part of an image is kept. Only its size is needed, so the choice is made before any pixel is decoded."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

Box = tuple[float, float, float, float]  # left, top, right, bottom, in pixels
Size = tuple[int, int]  # height and width, in pixels

Resolution = int | Size  # a square is always its side alone

_ATTEMPTS = 10
CROP_DRAWS = 2 * _ATTEMPTS + 2  # an area and an aspect ratio for each attempt, then the position

_WIDEST = 4 / 3
_CENTER_SHARE = 0.875


def as_size(resolution: Resolution) -> Size:
    """Return the height and the width of a resolution."""
    return (resolution, resolution) if isinstance(resolution, int) else resolution


def as_resolution(size: int | Sequence[int]) -> Resolution:
    """Return one number, or a height and a width, in the one form that a resolution has."""
    if not isinstance(size, list | tuple) or len(size) != 2:
        return size  # type: ignore[return-value]
    return size[0] if size[0] == size[1] else (size[0], size[1])


def in_pixels(resolution: int | Sequence[int]) -> str:
    """Return `224 px`, or the height and the width as `64 x 256 px`."""
    return f"{resolution} px" if isinstance(resolution, int) else f"{resolution[0]} x {resolution[1]} px"


@dataclass(frozen=True)
class Crop:
    """Which part of an image is kept, and how it is resized."""

    mode: str  # none | squash: the whole image; center; inception: a random crop
    share: float | None = None  # of the short side for center (0.875), and of both sides for squash (1)
    interpolation: str = "bilinear"  # or bicubic, lanczos, nearest
    area: tuple[float, float] = (0.05, 1)  # the least and the most of the image that a random crop covers

    @property
    def is_random(self) -> bool:
        """Whether it takes random draws."""
        return self.mode == "inception"

    def box(self, width: int, height: int, size: Size, draws: Sequence[float] | None = None) -> Box:
        """Return the part of a width x height image that is resized to `size`."""
        if self.mode in ("none", "squash"):
            high, wide = (int(side / (self.share or 1)) for side in size)
            return _middle(width, height, wide, high, size)
        if self.mode == "center":
            # The image keeps its shape, and is resized until it just covers high x wide.
            high, wide = (int(side / (self.share or _CENTER_SHARE)) for side in size)
            whole = int if size[0] == size[1] else round  # as timm does
            if width * high >= height * wide:
                wide = whole(high * width / height)
            else:
                high = whole(wide * height / width)
            return _middle(width, height, wide, high, size)
        if self.mode == "inception" and draws is not None:
            return _inception(width, height, *self.area, size[1] / size[0], draws)
        raise ValueError(f"the crop must be none, squash, center, or inception with its draws, not {self.mode!r}")


def _middle(width: int, height: int, wide: int, high: int, size: Size) -> Box:
    """Return what is left by resizing to wide x high and keeping the middle, rounded as timm does."""
    left, top = round((wide - size[1]) / 2), round((high - size[0]) / 2)
    right, bottom = left + size[1], top + size[0]
    return left * width / wide, top * height / high, right * width / wide, bottom * height / high


def _inception(width: int, height: int, least: float, most: float, shape: float, draws: Sequence[float]) -> Box:
    """Return a box with a random share of the area and an aspect ratio from 3/4 to 4/3 of `shape`."""
    for attempt in range(_ATTEMPTS):
        area = width * height * (least + (most - least) * draws[2 * attempt])
        aspect = shape * _WIDEST ** (2 * draws[2 * attempt + 1] - 1)
        wide, high = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < wide <= width and 0 < high <= height:
            break
    else:  # a long, thin image: the largest crop of an allowed shape
        wide, high = min(width, round(height * shape * _WIDEST)), min(height, round(width / shape * _WIDEST))
        wide, high = max(1, wide), max(1, high)
    left, top = int(draws[-2] * (width - wide + 1)), int(draws[-1] * (height - high + 1))
    return left, top, left + wide, top + high
