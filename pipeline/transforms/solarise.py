"""Some of the images have their bright values inverted."""

from vitrail.pipeline.transforms.augment import Augmenting
from vitrail.pipeline.transforms.randaugment import solarize

THRESHOLD = 128


def apply(batch: Augmenting, chance: float) -> None:
    """Solarise this share of the images."""
    batch.apply_where(batch.draws("solarise", 1)[:, 0] < chance, lambda images, _: solarize(images, THRESHOLD))
