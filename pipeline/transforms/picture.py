"""A picture of what the network is given."""

from collections.abc import Sequence

import torch

from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.preview import contact_sheet
from vitrail.pipeline.transforms.settings import Augmentation


def picture(
    inputs: Inputs, augmentation: Augmentation, class_names: Sequence[str] | None = None, most: int | None = 64
) -> bytes:
    """A PNG grid of the first `most` augmented images, in slot order, with the normalisation undone.

    Each is captioned with its own labels, whatever was mixed into it.
    """
    images = inputs.images[:most].cpu().permute(0, 2, 3, 1)
    pixels = (images * torch.tensor(augmentation.std)).add_(torch.tensor(augmentation.mean)).mul_(255)
    captions = [
        ", ".join(class_names[n] if class_names else str(n) for n in labels if n >= 0) if weight else "(bad image)"
        for labels, weight in zip(inputs.batch.labels[:most].tolist(), inputs.batch.weights, strict=False)
    ]
    return contact_sheet(list(pixels.round_().clamp_(0, 255).to(torch.uint8).numpy()), captions)
