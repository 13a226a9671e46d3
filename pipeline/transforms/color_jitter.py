"""Colour jitter: brightness, contrast and saturation, each by a random factor, in a random order."""

import numpy as np

from vitrail.pipeline.loading.transfer import send
from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.randaugment import brightness, color, contrast

OPERATIONS = brightness, contrast, color


def apply(batch: Augmenting, strength: float) -> None:
    amounts, priorities = np.hsplit(batch.draws("color_jitter", 2 * len(OPERATIONS)), 2)
    factors = np.interp(amounts, (0, 1), (max(0, 1 - strength), 1 + strength)).astype(np.float32)
    for picks in priorities.argsort(1).T:
        for pick, places, group in batch.grouped(picks):
            group.copy_(OPERATIONS[pick](group, send(factors[places, pick], group.device).view(-1, 1, 1, 1)))
