"""Random erasing: some images have a box painted in the mean colour, which is zero once they are normalised."""

import numpy as np
import torch
from numpy.typing import NDArray

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting

AREA = 0.02, 0.33
ASPECT = 0.3, 3.3  # height over width
ATTEMPTS = 10


def apply(batch: Augmenting, probability: float) -> None:
    """Paint a box in this share of the images."""
    images, draws = batch.images, batch.draws("erasing", 2 * ATTEMPTS + 3)
    erased = boxes(images.shape[2], images.shape[3], draws[:, 1:]) * (draws[:, :1] < probability)
    colour = np.rint(255 * np.clip(batch.settings.mean, 0, 1)).astype(np.uint8)
    torch.where(batch.inside(erased), send(colour[:, None, None], images.device), images, out=images)


def boxes(height: int, width: int, draws: NDArray[np.float64]) -> NDArray[np.int64]:
    """[n, 4]: the first of some attempts at a size that fits, anywhere in the image. If none does, an empty box."""
    area = height * width * np.interp(draws[:, :ATTEMPTS], (0, 1), AREA)
    aspect = np.exp(np.interp(draws[:, ATTEMPTS:-2], (0, 1), np.log(ASPECT)))
    sizes = np.rint(np.sqrt(np.stack([area / aspect, area * aspect], 2))).astype(np.int64)  # [n, attempts, 2]
    sides = np.array([width, height])
    fits = np.asarray((sizes < sides).all(2))
    size = sizes[np.arange(len(draws)), fits.argmax(1)] * fits.any(1, keepdims=True)
    corner = (draws[:, -2:] * (sides - size + 1)).astype(np.int64)
    return np.hstack([corner, corner + size])
