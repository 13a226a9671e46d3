"""Colour jitter: brightness, contrast, saturation and hue, each by a random amount, in a random order."""

import numpy as np
import torch
from torch import Tensor

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.randaugment import Factor, brightness, color, contrast
from vitrail.pipeline.transforms.settings import ColorJitter

_UNCHANGED = -1


def apply(batch: Augmenting, settings: ColorJitter) -> None:
    """Jitter the share of the images that `chance` gives."""
    strengths = {brightness: settings.brightness, contrast: settings.contrast, color: settings.saturation}
    ranges = {operation: (max(0, 1 - strength), 1 + strength) for operation, strength in strengths.items() if strength}
    if settings.hue:
        ranges[shift_hue] = (-settings.hue, settings.hue)
    operations = list(ranges)
    draws, priorities = np.hsplit(batch.draws("color_jitter", 2 * len(operations)), 2)
    amounts = [np.interp(draws[:, i], (0, 1), bounds).astype(np.float32) for i, bounds in enumerate(ranges.values())]
    is_chosen = batch.draws("color_jitter chance", 1) < settings.chance
    for picks in np.where(is_chosen, priorities.argsort(1), _UNCHANGED).T:
        for pick, places, group in batch.grouped(picks):
            if pick != _UNCHANGED:
                group.copy_(operations[pick](group, send(amounts[pick][places], group.device).view(-1, 1, 1, 1)))


def shift_hue(images: Tensor, factor: Factor) -> Tensor:
    """Turn each colour by this share of the circle. Its largest and smallest channel values stay, as in HSV."""
    values = images.float()
    red, green, blue = values.chunk(3, dim=1)
    largest = torch.maximum(torch.maximum(red, green), blue)
    chroma = largest - torch.minimum(torch.minimum(red, green), blue)
    not_red = torch.where(largest == green, (blue - red).add_(2 * chroma), (red - green).add_(4 * chroma))
    hue = torch.where(largest == red, green - blue, not_red).div_(chroma.clamp(min=1))  # in sixths of the circle
    # A channel is largest within one sixth of its own hue, and smallest from two sixths away.
    own_hues = torch.arange(0, 6, 2, device=images.device).view(3, 1, 1)
    distance = (hue.add_(6 * factor) - own_hues).add_(3).remainder_(6).sub_(3).abs_()
    return (largest - distance.sub_(1).clamp_(0, 1).mul_(chroma)).mul_(255.999 / 255).byte()  # torchvision's rounding
