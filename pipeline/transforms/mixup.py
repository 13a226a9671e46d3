"""Mixup: the two images of a pair of slots are blended, and so are their targets."""

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting


def apply(batch: Augmenting, alpha: float) -> None:
    partners, shares = (send(array, batch.images.device) for array in pairs(batch, alpha))
    own = batch.targets * (1 - shares[:, None])
    batch.targets = own.add_(batch.targets.index_select(0, partners).mul_(shares[:, None]))
    batch.blend = partners, shares


def pairs(batch: Augmenting, alpha: float) -> tuple[NDArray[np.int64], NDArray[np.float32]]:
    """Each sample's partner in the batch, and the partner's share: the smaller side of a Beta(alpha, alpha) draw."""
    weights, places = batch.source.weights, np.arange(len(batch.source.slots))
    partners = np.minimum(places ^ 1, len(places) - 1)
    mixed = (partners != places) & (weights > 0) & (weights[partners] > 0)
    # Beta(a, a) is 1/2 + t / (2 sqrt(2a + t^2)) for Student's t with 2a degrees of freedom, and the polar method gives
    # t^2 = 2a (u^(-1/a) - 1) cos^2(2 pi v). So two draws are enough, with no rejection loop.
    u, v = batch.draws("mixup", 2).T
    power = u ** (1 / alpha)
    spread = (1 - power) * np.cos(2 * np.pi * v) ** 2
    shares = 0.5 - 0.5 * np.sqrt(spread / (power + spread))
    return partners, np.where(mixed, shares, 0).astype(np.float32)
