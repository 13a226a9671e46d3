"""A picture of what the network is given."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from vitrail.pipeline.batch import BatchSpec
from vitrail.pipeline.fields.tokens import TOKENS
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.preview import contact_sheet
from vitrail.pipeline.transforms.settings import Augmentation

MOST_IMAGES = 64
_ACROSS = 8  # about so many crops in a row, where an image has several


def picture(
    inputs: Inputs, spec: BatchSpec, class_names: Sequence[str] | None = None, most: int | None = MOST_IMAGES
) -> bytes:
    """Return a PNG grid of the first `most` augmented images, in slot order, with the normalisation undone.

    An image's views stand side by side, at the size of the first.
    Each is captioned with its own labels, whatever was mixed into it, unless training ignores them. A batch
    with captions shows what its tokens stand for.
    """
    labels = inputs.batch.labels[:most, : None if inputs.targets.shape[1] else 0]
    captions = [
        ", ".join(class_names[n] if class_names else str(n) for n in own if n >= 0) if weight else "(bad image)"
        for own, weight in zip(labels.tolist(), inputs.batch.weights, strict=False)
    ]
    if spec.tokenizer:
        texts = zip(spec.tokenizer.decode(inputs.batch[TOKENS][:most]), inputs.batch.weights, strict=False)
        captions = [text if weight else "(bad sample)" for text, weight in texts]
    if spec.crops == 1:
        pixels = as_pixels(inputs.tensors[next(iter(spec.views))][:most], spec.first_view.transforms)
        return contact_sheet(pixels, captions, wrap=spec.tokenizer is not None)
    captions = captions[: most and max(1, most // spec.crops)]
    tiles, titles = [], []
    for row, caption in enumerate(captions):
        for name, view in spec.views.items():
            crops = inputs.tensors[name][row].reshape(view.count, 3, *view.size)
            tiles += as_pixels(torch.nn.functional.interpolate(crops, spec.first_view.size), view.transforms)
            titles += [caption or name] * view.count
    return contact_sheet(tiles, titles, spec.crops * max(1, _ACROSS // spec.crops))


def as_pixels(images: torch.Tensor, augmentation: Augmentation) -> list[NDArray[np.uint8]]:
    """Each image as [H, W, 3], with the normalisation undone."""
    pixels = images.cpu().permute(0, 2, 3, 1) * torch.tensor(augmentation.std)
    return list(pixels.add_(torch.tensor(augmentation.mean)).mul_(255).round_().clamp_(0, 255).to(torch.uint8).numpy())
