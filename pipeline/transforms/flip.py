"""Half of the images are mirrored, left to right."""

from vitrail.pipeline.transforms.augment import Augmenting


def apply(batch: Augmenting, _: bool) -> None:
    batch.apply_one_of((None, (lambda images, _: images.flip(3), 0)), batch.draws("flip", 1)[:, 0])
