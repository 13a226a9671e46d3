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
from vitrail.pipeline import operations
from vitrail.pipeline.augmentation import Augmentation
from vitrail.pipeline.batch import Batch
from vitrail.pipeline.draws import uniform
from vitrail.pipeline.transfer import send

Choice = tuple[Callable[[Tensor, float], Tensor], float] | None  # an operation and its amount; None changes nothing

_FLIPS: Sequence[Choice] = (None, (lambda images, _: images.flip(3), 0))


def augment(batch: Batch, pixels: Tensor, settings: Augmentation, classes: int) -> tuple[Tensor, Tensor]:
    """Images [n, 3, H, W] and targets [n, classes] in float32, from `pixels`, which is batch.images on a device."""
    images = pixels.permute(0, 3, 1, 2).clone(memory_format=torch.contiguous_format)
    if settings.flip:
        _apply_one_of(_FLIPS, images, uniform(settings.seed, "flip", batch.step, batch.slots, 1)[:, 0])
    if settings.randaugment_ops:
        choices = randaugment_choices(settings.randaugment_magnitude)
        for draws in uniform(settings.seed, "randaugment", batch.step, batch.slots, settings.randaugment_ops).T:
            _apply_one_of(choices, images, draws)

    device = images.device
    targets = _multi_hot(batch.labels, classes, device)
    mean, std = np.array([settings.mean, settings.std])[:, :, None, None]
    scale, shift = send(np.array([1 / (255 * std), -mean / std], np.float32), device)
    if not settings.mixup:
        return images.float().mul_(scale).add_(shift), targets

    partners, shares = (send(array, device) for array in mixup_pairs(batch, settings))
    targets = (targets * (1 - shares[:, None])).add_(targets.index_select(0, partners).mul_(shares[:, None]))
    shares = shares[:, None, None, None]
    theirs = images.index_select(0, partners).float().mul_(shares * scale)
    return images.float().mul_((1 - shares) * scale).add_(theirs).add_(shift), targets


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
    groups = send(np.argsort(picks, kind="stable"), images.device).split(sizes)
    for choice, group in zip(choices, groups, strict=True):
        if choice and len(group):
            operation, amount = choice
            images.index_copy_(0, group, operation(images.index_select(0, group), amount))


def _multi_hot(labels: NDArray[np.int32], classes: int, device: torch.device) -> Tensor:
    if labels.max(initial=-1) >= classes:  # on CUDA this would be an assertion that names nothing
        raise UserError(f"label {labels.max()} does not fit a model of {classes} classes")
    columns = send(labels.astype(np.int64), device)
    targets = torch.zeros(len(labels), classes, device=device)
    return targets.scatter_add_(1, columns.clamp(min=0), (columns >= 0).float()).clamp_(max=1)
