"""Mixup: the two images of a pair of slots are blended, and so are their targets."""

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting


def apply(batch: Augmenting, alpha: float) -> None:
    """Mix the targets, and leave the blend of the pixels for the normalisation to do."""
    partners, shares = (send(array, batch.images.device) for array in pairs(batch, alpha))
    batch.mix_targets(partners, shares)
    batch.blend = partners, shares


def pairs(batch: Augmenting, alpha: float) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each sample's partner in the batch, and the partner's share."""
    partners, free = batch.partners()
    return partners, np.where(free, smaller_side(alpha, *batch.draws("mixup", 2).T), 0).astype(np.float32)


def smaller_side(alpha: float, u: NDArray[np.float64], v: NDArray[np.float64]) -> NDArray[np.float64]:
    """min(λ, 1 - λ) for λ from Beta(alpha, alpha), given two uniform draws."""
    # Beta(a, a) is 1/2 + t / (2 sqrt(2a + t^2)) for Student's t with 2a degrees of freedom, and the polar method gives
    # t^2 = 2a (u^(-1/a) - 1) cos^2(2 pi v). So two draws are enough, with no rejection loop.
    power = u ** (1 / alpha)
    spread = (1 - power) * np.cos(2 * np.pi * v) ** 2
    return np.asarray(0.5 - 0.5 * np.sqrt(spread / (power + spread)))
