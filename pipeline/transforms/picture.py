"""A picture of what the network is given."""

import torch

from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.preview import contact_sheet
from vitrail.pipeline.transforms.settings import Augmentation


def picture(inputs: Inputs, augmentation: Augmentation, most: int | None = 64) -> bytes:
    """A PNG grid of the first `most` augmented images, in slot order, with the normalisation undone."""
    images = inputs.images[:most].cpu().permute(0, 2, 3, 1)
    pixels = (images * torch.tensor(augmentation.std)).add_(torch.tensor(augmentation.mean)).mul_(255)
    return contact_sheet(list(pixels.round_().clamp_(0, 255).to(torch.uint8).numpy()))
