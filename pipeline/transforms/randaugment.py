"""RandAugment. Each operation maps uint8 images [n, 3, H, W] to new ones, on any device.

An image's result does not depend on the others, to the bit. So sums are of integers, and floats are multiplied and
added in separate calls: a fused multiply-add rounds differently in a kernel's vector body and in its scalar tail.
"""

import functools
import math

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting, Choice
from vitrail.pipeline.transforms.settings import RandAugment

FILL = 128  # the grey of pixels that come from outside the image

Factor = float | Tensor  # for all images, or [n, 1, 1, 1]
Affine = tuple[float, float, float, float, float, float]  # (x, y) is taken from (ax + by + c, dx + ey + f)


def apply(batch: Augmenting, settings: RandAugment) -> None:
    """Give each image `ops` operations in turn."""
    for draws in batch.draws("randaugment", settings.ops).T:
        batch.apply_one_of(choices(settings.magnitude), draws)


def choices(magnitude: float) -> list[Choice]:
    """Fourteen operations in two directions each, all equally likely. Some are the same in both directions."""
    strength = magnitude / 10
    listed: list[Choice] = []
    for signed in (strength, -strength):
        factor = max(0.1, 1 + 0.9 * signed)
        listed += [
            None,
            (shear_x, 0.3 * signed),
            (shear_y, 0.3 * signed),
            (translate_x, 0.45 * signed),
            (translate_y, 0.45 * signed),
            (rotate, 30 * signed),
            (brightness, factor),
            (color, factor),
            (contrast, factor),
            (sharpness, factor),
            (posterize, max(1, round(8 - 4 * strength))),
            (solarize, max(0, 256 * (1 - strength))),
            (autocontrast, 0),
            (equalize, 0),
        ]
    return listed


def shear_x(images: Tensor, slope: float) -> Tensor:
    """Shear along the rows."""
    return _warp(images, (1, slope, 0, 0, 1, 0))


def shear_y(images: Tensor, slope: float) -> Tensor:
    """Shear along the columns."""
    return _warp(images, (1, 0, 0, slope, 1, 0))


def translate_x(images: Tensor, share: float) -> Tensor:
    """Move right by this share of the width."""
    return _warp(images, (1, 0, -int(share * images.shape[3]), 0, 1, 0))


def translate_y(images: Tensor, share: float) -> Tensor:
    """Move down by this share of the height."""
    return _warp(images, (1, 0, 0, 0, 1, -int(share * images.shape[2])))


def rotate(images: Tensor, degrees: float) -> Tensor:
    """Anticlockwise, about the centre."""
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = images.shape[3] / 2, images.shape[2] / 2
    return _warp(images, (cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y))


def brightness(images: Tensor, factor: Factor) -> Tensor:
    """Multiply every value."""
    return _pixels(images.float().mul_(factor))


def color(images: Tensor, factor: Factor) -> Tensor:
    """Scale the saturation: 0 gives grey."""
    values = images.float()
    return _blend(values, _grey(values), factor)


def contrast(images: Tensor, factor: Factor) -> Tensor:
    """Scale each value's distance from the image's mean grey."""
    values = images.float()
    total = _grey(values).int().sum((1, 2, 3), keepdim=True)
    return _blend(values, total.float().mul_(1 / (images.shape[2] * images.shape[3])), factor)


def sharpness(images: Tensor, factor: float) -> Tensor:
    """Towards or away from a 3 x 3 blur in which the centre counts 5 times. The border is left alone."""
    result = images.clone()
    if min(images.shape[2:]) > 2:
        values = images.short()
        rows = (values[:, :, :-2] + values[:, :, 1:-1]).add_(values[:, :, 2:])
        inner = values[:, :, 1:-1, 1:-1]
        total = (rows[..., :-2] + rows[..., 1:-1]).add_(rows[..., 2:]).add_(inner, alpha=4)
        result[:, :, 1:-1, 1:-1] = _blend(inner.float(), total.float().mul_(1 / 13).round_(), factor)
    return result


def posterize(images: Tensor, bits: float) -> Tensor:
    """Keep so many of each value's highest bits."""
    return images & (256 - (256 >> int(bits)))


def solarize(images: Tensor, threshold: float) -> Tensor:
    """Invert the values from `threshold` up."""
    if threshold > 255:
        return images
    return images ^ (images >= math.ceil(threshold)).view(torch.uint8).mul_(255)


def autocontrast(images: Tensor, _: float = 0) -> Tensor:
    """Stretch each channel to the full range, unless it is flat."""
    low, high = images.amin((2, 3), keepdim=True), images.amax((2, 3), keepdim=True)
    flat = low == high
    span = (high - low).masked_fill_(flat, 255).float()
    return _pixels((images - low.masked_fill_(flat, 0)).float().mul_(255).div_(span))


def equalize(images: Tensor, _: float = 0) -> Tensor:
    """Flatten each channel's histogram, by Pillow's rule."""
    channels = images.flatten(2)
    values = channels.long()
    counts = values.new_zeros((*values.shape[:2], 256))
    counts.scatter_add_(2, values, values.new_ones(()).expand_as(values))  # bincount would synchronise
    brightest = counts.gather(2, channels.amax(2, keepdim=True).long())
    step = (values.shape[2] - brightest) // 255
    darker = counts.cumsum(2) - counts
    table = ((darker + step // 2) // step.clamp(min=1)).clamp_(max=255)
    table = torch.where(step > 0, table, torch.arange(256, device=images.device))
    return table.to(torch.uint8).gather(2, values).view_as(images)


def _warp(images: Tensor, affine: Affine) -> Tensor:
    count, channels, height, width = images.shape
    sources = _nearest_sources(affine, height, width, images.device)
    padded = functional.pad(images.flatten(2), (0, 1), value=FILL)
    return padded.gather(2, sources.expand(count, channels, -1)).view_as(images)


@functools.lru_cache(maxsize=32)  # a stage has ten warps: five kinds, in two directions
def _nearest_sources(affine: Affine, height: int, width: int, device: torch.device) -> Tensor:
    """[H x W]: the flat position that each pixel is taken from, or H x W for the fill."""
    a, b, c, d, e, f = affine
    y, x = np.indices((height, width)) + 0.5
    column, row = np.floor(a * x + b * y + c), np.floor(d * x + e * y + f)
    inside = (column >= 0) & (column < width) & (row >= 0) & (row < height)
    return send(np.where(inside, row * width + column, height * width).astype(np.int64).ravel(), device)


def _grey(values: Tensor) -> Tensor:
    red, green, blue = values.chunk(3, dim=1)
    return (red * 0.2989).add_(green * 0.587).add_(blue * 0.114).floor_()


def _blend(values: Tensor, plain: Tensor, factor: Factor) -> Tensor:
    """`plain` at factor 0, `values` at 1, and beyond them above 1. Both arguments are overwritten."""
    return _pixels(values.mul_(factor).add_(plain.mul_(1 - factor)))


def _pixels(values: Tensor) -> Tensor:
    return values.clamp_(0, 255).to(torch.uint8)
