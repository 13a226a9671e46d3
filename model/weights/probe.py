"""Compare our reading of outside weights with their library's own processor and model, on made-up pictures."""

import itertools
from collections.abc import Iterable
from typing import Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from vitrail.model.families.networks import adapt_tensors, assemble
from vitrail.model.weights import preprocess
from vitrail.model.weights.card import Card
from vitrail.model.weights.prediction import probabilities
from vitrail.pipeline.decoding.crop import as_resolution, in_pixels

PIXEL_TOLERANCE = 2.5 / 255  # of the mean difference. Two resizers differ by about 0.5 / 255.
OUTPUT_TOLERANCE = 1e-3  # as a share of the largest output, or of 1 if that is more


class Reference(Protocol):
    """The library's own processor and model, as a user of the library would run them."""

    interpolation: str | None  # the processor's, if it names one
    preprocessing_remedy: str  # how to give these weights a preprocessing that Vitrail can follow

    def pixels(self, picture: Image.Image) -> Tensor:
        """Return the model's input [channels, height, width]."""

    def outputs(self, card: Card, pixels: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the logits, or without a head the features; and the sorted probabilities, if the library has any."""


def unsupported_preprocessing(reference: Reference) -> str | None:
    """Return what the library's preprocessing does that a `Card` cannot describe, if anything."""
    shapes = []
    for size in ((640, 320), (320, 640)):
        black, white = (reference.pixels(Image.new("RGB", size, colour)) for colour in ("black", "white"))
        if white.ndim != 3 or len(white) not in (1, 3):
            return f"gives an array {list(white.shape)}, and Vitrail reads only whole RGB or grey images"
        shapes.append(in_pixels(white.shape[1:]))
        if shapes[-1] != shapes[0]:
            return f"makes {shapes[0]} of a wide image and {shapes[-1]} of a tall one, and Vitrail needs one size"
        if (black == white).all(0).any():
            return "pads the image, as a crop that is larger than the resized image does, and Vitrail never pads"
    return None


def pixel_difference(card: Card, reference: Reference) -> str | None:
    """Return how our pixels differ from the library's, if by more than the rounding of a resize."""
    if reference.interpolation not in (None, card.interpolation):
        return f"resizes by {reference.interpolation} interpolation, which Vitrail lacks"
    a = card.architecture
    for picture in probe_pictures(max(a.size)):
        picture = picture.convert("L").convert("RGB") if a.grey else picture
        theirs = _as_rgb(card, reference.pixels(picture))
        their_size = (theirs.shape[1], theirs.shape[2])
        if their_size != a.size:
            return f"makes images of {in_pixels(as_resolution(their_size))}, and the network takes {a.pixels}"
        theirs = theirs * torch.tensor(card.std)[:, None, None] + torch.tensor(card.mean)[:, None, None]
        box = preprocess.crop_box(*picture.size, a.size, card.resize, card.share)
        ours = torch.from_numpy(preprocess.to_array(preprocess.resize(picture, box, a.size, card.interpolation)))
        # Libraries round an odd margin differently, which moves the crop by a pixel.
        distance = min(
            (ours.roll(shift, (1, 2)) - theirs)[:, 1:-1, 1:-1].abs().mean().item()
            for shift in itertools.product((-1, 0, 1), repeat=2)
        )
        if distance > PIXEL_TOLERANCE:
            return f"does more than resize, crop and normalise: its pixels are {255 * distance:.0f} levels from ours"
    return None


@torch.no_grad()
def output_difference(card: Card, tensors: Iterable[tuple[str, Tensor]], reference: Reference, file: str) -> str | None:
    """Return how our network's outputs differ from the library's on the same pixels, if they do."""
    a = card.architecture
    pixels = reference.pixels(probe_pictures(max(a.size))[0])
    with torch.random.fork_rng(devices=[]):
        ours = assemble(a, adapt_tensors(tensors, a, a, False, file)).eval()(_as_rgb(card, pixels)[None])
        theirs, their_probabilities = reference.outputs(card, pixels[None])
    if difference := describe_difference(ours, theirs):
        return f"its {'logits' if a.classes else 'features'} {difference}"
    if their_probabilities is not None:
        our_probabilities = probabilities(card, theirs).sort(descending=True).values
        if difference := describe_difference(our_probabilities, their_probabilities):
            return f"its probabilities {difference}"
    return None


def describe_difference(ours: Tensor, theirs: Tensor, tolerance: float = OUTPUT_TOLERANCE) -> str | None:
    """Return words to follow "the logits" if they are not the same, within `tolerance` of the largest."""
    if ours.shape != theirs.shape:
        return f"have the shape {list(ours.shape)}, and the library's {list(theirs.shape)}"
    largest = theirs.nan_to_num().abs().max().item()
    if torch.allclose(ours, theirs, rtol=0, atol=tolerance * max(1, largest), equal_nan=True):
        return None
    return f"differ from the library's by {(ours - theirs).abs().max():.2g}, where the largest is {largest:.2g}"


def probe_pictures(resolution: int) -> tuple[Image.Image, Image.Image]:
    """Return a wide and a tall picture of random colours, which change over about 8 px once they are resized."""
    cells, short_side = max(2, resolution // 8), resolution + resolution // 2 + 37
    colours = np.random.default_rng(0).integers(0, 256, (cells, 2 * cells, 3), np.uint8)
    wide = Image.fromarray(colours).resize((2 * short_side, short_side), Image.Resampling.BICUBIC)
    return wide, wide.transpose(Image.Transpose.TRANSPOSE)


def _as_rgb(card: Card, pixels: Tensor) -> Tensor:
    return pixels.flip(0) if card.architecture.blue_first else pixels.expand(3, -1, -1)
