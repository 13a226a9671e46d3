"""DeiT III's 3-Augment: each image is made grey, solarised or blurred."""

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.randaugment import color, solarize

SIGMA = 0.1, 2.0  # of the blur, in pixels
REACH = 6  # three times the widest


def apply(batch: Augmenting, _: bool) -> None:
    which, amounts = batch.draws("three_augment", 2).T
    for pick, places, group in batch.grouped((3 * which).astype(np.int64)):
        if pick == 2:
            group.copy_(blur(group, np.interp(amounts[places], (0, 1), SIGMA)))
        else:
            group.copy_(solarize(group, 128) if pick else color(group, 0))


def blur(images: Tensor, sigmas: NDArray[np.float64]) -> Tensor:
    """A Gaussian for each image, mirrored at the edges. A convolution would order its sums by the batch's size."""
    kernels = np.exp(-0.5 * (np.arange(-REACH, REACH + 1) / sigmas[:, None]) ** 2)
    kernels /= kernels.sum(1, keepdims=True)
    taps = send(kernels.T[REACH:, :, None, None, None].astype(np.float32), images.device)  # from the middle outwards
    values = images.float()
    for _ in range(2):  # down the columns, then down the rows
        size = values.shape[2]
        padded = values.index_select(2, send(np.pad(np.arange(size), REACH, "reflect"), images.device))
        values = padded.narrow(2, REACH, size) * taps[0]
        for far in range(1, REACH + 1):
            values.add_((padded.narrow(2, REACH - far, size) + padded.narrow(2, REACH + far, size)).mul_(taps[far]))
        values = values.mT.contiguous()
    return values.round_().byte()
