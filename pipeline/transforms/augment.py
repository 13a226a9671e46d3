"""Flip, RandAugment, mixup and normalisation of a whole batch on its device.

Every choice is drawn on the host from (seed, step, slot). The host therefore knows which images share an operation,
and runs it once on that group with nothing to read back from the device.
"""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster.errors import UserError
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.loading.transfer import empty, send
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.transforms import operations
from vitrail.pipeline.transforms.settings import Augmentation

Choice = tuple[Callable[[Tensor, float], Tensor], float] | None  # an operation and its amount; None changes nothing

_CACHED_VALUES = 2**19  # floats that stay in a CPU core's cache from one pass to the next
_FLIPS: Sequence[Choice] = (None, (lambda images, _: images.flip(3), 0))


def augment(batch: Batch, pixels: Tensor, settings: Augmentation, classes: int) -> tuple[Tensor, Tensor]:
    """Images [n, 3, H, W] and targets [n, classes] in float32, from `pixels`, which is batch.images on a device."""
    device, planar = pixels.device, pixels.permute(0, 3, 1, 2)
    images = empty(planar.shape, torch.uint8, device).copy_(planar)
    if settings.flip:
        _apply_one_of(_FLIPS, images, uniform(settings.seed, "flip", batch.step, batch.slots, 1)[:, 0])
    if settings.randaugment_ops:
        choices = randaugment_choices(settings.randaugment_magnitude)
        for draws in uniform(settings.seed, "randaugment", batch.step, batch.slots, settings.randaugment_ops).T:
            _apply_one_of(choices, images, draws)

    targets = _multi_hot(batch.labels, classes, device)
    if not settings.mixup:
        return _normalise(images, settings), targets
    partners, shares = (send(array, device) for array in mixup_pairs(batch, settings))
    targets = (targets * (1 - shares[:, None])).add_(targets.index_select(0, partners).mul_(shares[:, None]))
    return _normalise(images, settings, (partners, shares)), targets


def randaugment_choices(magnitude: float) -> list[Choice]:
    """Fourteen operations in two directions each, all equally likely. Some are the same in both directions."""
    strength = magnitude / 10
    choices: list[Choice] = []
    for signed in (strength, -strength):
        factor = max(0.1, 1 + 0.9 * signed)
        choices += [
            None,
            (operations.shear_x, 0.3 * signed),
            (operations.shear_y, 0.3 * signed),
            (operations.translate_x, 0.45 * signed),
            (operations.translate_y, 0.45 * signed),
            (operations.rotate, 30 * signed),
            (operations.brightness, factor),
            (operations.color, factor),
            (operations.contrast, factor),
            (operations.sharpness, factor),
            (operations.posterize, max(1, round(8 - 4 * strength))),
            (operations.solarize, max(0, 256 * (1 - strength))),
            (operations.autocontrast, 0),
            (operations.equalize, 0),
        ]
    return choices


def mixup_pairs(batch: Batch, settings: Augmentation) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each sample's partner in the batch, and the partner's share: the smaller side of a Beta(alpha, alpha) draw."""
    places = np.arange(len(batch.slots))
    partners = np.minimum(places ^ 1, len(places) - 1)
    mixed = (partners != places) & (batch.weights > 0) & (batch.weights[partners] > 0)
    # Beta(a, a) is 1/2 + t / (2 sqrt(2a + t^2)) for Student's t with 2a degrees of freedom, and the polar method gives
    # t^2 = 2a (u^(-1/a) - 1) cos^2(2 pi v). So two draws are enough, with no rejection loop.
    u, v = uniform(settings.seed, "mixup", batch.step, batch.slots, 2).T
    power = u ** (1 / settings.mixup)
    spread = (1 - power) * np.cos(2 * np.pi * v) ** 2
    shares = 0.5 - 0.5 * np.sqrt(spread / (power + spread))
    return partners, np.where(mixed, shares, 0).astype(np.float32)


def _apply_one_of(choices: Sequence[Choice], images: Tensor, draws: NDArray[np.float64]) -> None:
    """Change each image, in place, by the choice that its draw picks."""
    first_equal = np.array([choices.index(choice) for choice in choices])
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
