"""CutMix: each image of a pair of slots takes a box of the other's pixels, and that share of its target."""

import numpy as np
import torch
from numpy.typing import NDArray

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.mixup import smaller_side


def apply(batch: Augmenting, alpha: float) -> None:
    """Swap a box within each pair. With mixup too, half of the pairs are left for that."""
    partners, chosen = batch.partners()
    if batch.settings.mixup:  # the pair's first slot decides which of the two it takes
        chosen &= batch.draws("cutmix or mixup", 1)[np.arange(len(partners)) & ~1, 0] < 0.5
    images, (height, width) = batch.images, batch.images.shape[2:]
    pasted = boxes(alpha, height, width, batch.draws("cutmix", 5)) * chosen[:, None]
    shares = (pasted[:, 2:] - pasted[:, :2]).prod(1) / (height * width)
    others = send(partners, images.device)
    torch.where(batch.inside(pasted), images.index_select(0, others), images, out=images)
    batch.mix_targets(others, send(shares.astype(np.float32), images.device))
    batch.mixed |= chosen


def boxes(alpha: float, height: int, width: int, draws: NDArray[np.float64]) -> NDArray[np.int64]:
    """[n, 4]: the image's shape at a Beta(alpha, alpha) share of its area, about any pixel, cut off at the edges."""
    smaller, sides = smaller_side(alpha, draws[:, 0], draws[:, 1]), np.array([width, height])
    share = np.where(draws[:, 2] < 0.5, smaller, 1 - smaller)
    centre, half = (draws[:, 3:] * sides).astype(np.int64), (np.sqrt(share)[:, None] * sides / 2).astype(np.int64)
    return np.hstack([np.maximum(centre - half, 0), np.minimum(centre + half, sides)])
