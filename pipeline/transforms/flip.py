"""Half of the images are mirrored, left to right."""

from vitrail.pipeline.transforms.augment import Augmenting

_LARGE = 96  # pixels. On a CPU, a call for each such image costs less than sorting the batch into groups and back


def apply(batch: Augmenting, _: bool) -> None:
    """Mirror the images whose draw is in the upper half."""
    draws = batch.draws("flip", 1)[:, 0]
    if batch.images.is_cpu and batch.images.shape[-1] >= _LARGE:
        for place in (draws >= 0.5).nonzero()[0].tolist():
            batch.images[place] = batch.images[place].flip(2)
    else:
        batch.apply_one_of((None, (lambda images, _: images.flip(3), 0)), draws)
