"""Some of the images are blurred, each by a Gaussian of its own width."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.settings import Blur

REACH = 4  # pixels on each side, for DINO's kernel of 9


def apply(batch: Augmenting, settings: Blur) -> None:
    """Blur the share of the images that `chance` gives."""
    chances, amounts = batch.draws("blur", 2).T
    sigmas = np.interp(amounts, (0, 1), settings.sigma)
    batch.apply_where(chances < settings.chance, lambda images, places: blur(images, sigmas[places], REACH))


def blur(images: Tensor, sigmas: NDArray[np.float64], reach: int) -> Tensor:
    """Return uint8 images [n, 3, H, W], blurred by kernels of 2 x reach + 1 pixels, and mirrored at the edges.

    A convolution would order its sums by the batch's size, so the taps are added one by one.
    """
    kernels = np.exp(-0.5 * (np.arange(-reach, reach + 1) / sigmas[:, None]) ** 2)
    kernels /= kernels.sum(1, keepdims=True)
    taps = send(kernels.T[reach:, :, None, None, None].astype(np.float32), images.device)  # from the middle outwards
    values = images.float()
    for _ in range(2):  # down the columns, then down the rows
        size = values.shape[2]
        padded = values.index_select(2, send(np.pad(np.arange(size), reach, "reflect"), images.device))
        values = padded.narrow(2, reach, size) * taps[0]
        for far in range(1, reach + 1):
            values.add_((padded.narrow(2, reach - far, size) + padded.narrow(2, reach + far, size)).mul_(taps[far]))
        values = values.mT.contiguous()
    return values.round_().byte()
