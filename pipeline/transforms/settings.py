"""What is done to a batch on the device. Settings only, so that reading a job does not import torch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Augmentation:
    """The defaults are evaluation's: normalise only."""

    seed: int = 0
    flip: bool = False
    randaugment_ops: int = 0
    randaugment_magnitude: float = 0  # as in big_vision and timm: 10 turns by 30 degrees
    mixup: float = 0  # alpha of Beta(alpha, alpha)
    mean: tuple[float, float, float] = (0.5, 0.5, 0.5)
    std: tuple[float, float, float] = (0.5, 0.5, 0.5)
