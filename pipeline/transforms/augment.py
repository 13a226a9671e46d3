"""The transforms and the normalisation of a whole batch on its device.

Every choice is drawn on the host from (seed, step, slot). The host therefore knows which images share an operation,
and runs it once on that group with nothing to read back from the device.
"""

import importlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster import fields
from vitrail.cluster.errors import UserError
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.loading.transfer import empty, send
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.transforms.settings import TRANSFORM, Augmentation

Choice = tuple[Callable[[Tensor, float], Tensor], float] | None  # an operation and its amount; None changes nothing

_CACHED_VALUES = 2**19  # floats that stay in a CPU core's cache from one pass to the next


@dataclass
class Augmenting:
    """A batch on its way through the transforms, which change it in place."""

    source: Batch
    seed: int
    images: Tensor  # uint8 [n, 3, H, W]
    targets: Tensor  # float32 [n, classes]
    blend: tuple[Tensor, Tensor] | None = None  # each image's partner and its share, mixed in while normalising

    def draws(self, purpose: str, count: int) -> NDArray[np.float64]:
        """[n, count] numbers in [0, 1)."""
        return uniform(self.seed, purpose, self.source.step, self.source.slots, count)

    def apply_one_of(self, choices: Sequence[Choice], draws: NDArray[np.float64]) -> None:
        """Change each image, in place, by the choice that its draw picks."""
        images, first_equal = self.images, np.array([choices.index(choice) for choice in choices])
        picks = first_equal[(draws * len(choices)).astype(np.int64)]
        sizes = np.bincount(picks, minlength=len(choices)).tolist()
        order = np.argsort(picks, kind="stable")
        forth, back = send(np.stack([order, np.argsort(order)]), images.device)
        grouped = torch.index_select(images, 0, forth, out=empty(images.shape, images.dtype, images.device))
        for choice, group in zip(choices, grouped.split(sizes), strict=True):
            if choice and len(group):
                operation, amount = choice
                group.copy_(operation(group, amount))
        torch.index_select(grouped, 0, back, out=images)


def augment(batch: Batch, pixels: Tensor, settings: Augmentation, classes: int) -> tuple[Tensor, Tensor]:
    """Images [n, 3, H, W] and targets [n, classes] in float32, from `pixels`, which is batch.images on a device."""
    device, planar = pixels.device, pixels.permute(0, 3, 1, 2)
    images = empty(planar.shape, torch.uint8, device).copy_(planar)
    work = Augmenting(batch, settings.seed, images, _multi_hot(batch.labels, classes, device))
    for key, _, marks in fields.keys(settings):
        if TRANSFORM in marks and (setting := getattr(settings, key)):
            importlib.import_module(f"{__package__}.{key}").apply(work, setting)
    return _normalise(work.images, settings, work.blend), work.targets


def _normalise(images: Tensor, settings: Augmentation, mixing: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """(pixels / 255 - mean) / std. `mixing` is each image's partner and that partner's share of the pixels."""
    mean, std = np.array([settings.mean, settings.std])[:, :, None, None]
    scale, shift = send(np.array([1 / (255 * std), -mean / std], np.float32), images.device)
    result = empty(images.shape, torch.float32, images.device)
    at_once = max(1, _CACHED_VALUES // images.shape[1:].numel() if images.is_cpu else len(images))
    for start in range(0, len(images), at_once):
        part = slice(start, start + at_once)
        values = result[part].copy_(images[part])
        if mixing is None:
            values.mul_(scale)
        else:
            partners, shares = mixing[0][part], mixing[1][part, None, None, None]
            values.mul_((1 - shares) * scale).add_(images.index_select(0, partners).float().mul_(shares * scale))
        values.add_(shift)
    return result


def _multi_hot(labels: NDArray[np.int32], classes: int, device: torch.device) -> Tensor:
    if labels.max(initial=-1) >= classes:  # on CUDA this would be an assertion that names nothing
        raise UserError(f"label {labels.max()} does not fit a model of {classes} classes")
    columns = send(labels.astype(np.int64), device)
    targets = torch.zeros(len(labels), classes, device=device)
    return targets.scatter_add_(1, columns.clamp(min=0), (columns >= 0).float()).clamp_(max=1)
