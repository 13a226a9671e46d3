"""DeiT III's 3-Augment: each image is made grey, solarised or blurred."""

import numpy as np

from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.blur import blur
from vitrail.pipeline.transforms.randaugment import color, solarize

SIGMA = 0.1, 2.0  # of the blur, in pixels
REACH = 6  # three times the widest


def apply(batch: Augmenting, _: bool) -> None:
    """Give each image one of the three, all equally likely."""
    which, amounts = batch.draws("three_augment", 2).T
    for pick, places, group in batch.grouped((3 * which).astype(np.int64)):
        if pick == 2:
            group.copy_(blur(group, np.interp(amounts[places], (0, 1), SIGMA), REACH))
        else:
            group.copy_(solarize(group, 128) if pick else color(group, 0))
