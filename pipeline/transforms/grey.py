"""Some of the images are made grey."""

from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.randaugment import color


def apply(batch: Augmenting, chance: float) -> None:
    """Give all three channels the luminance, in this share of the images."""
    batch.apply_where(batch.draws("grey", 1)[:, 0] < chance, lambda images, _: color(images, 0))
