"""Class probabilities for images that are already decoded and resized."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from vitrail.model.weights.card import Card


def normalised(card: Card, images: NDArray[np.uint8], device: torch.device | str = "cpu") -> Tensor:
    """Return uint8 images [n, H, W, 3] as the network takes them: normalised, and [n, 3, H, W]."""
    pixels = torch.tensor(images, device=device) / 255
    return ((pixels - pixels.new_tensor(card.mean)) / pixels.new_tensor(card.std)).permute(0, 3, 1, 2).contiguous()


@torch.inference_mode()
def predict(network: nn.Module, card: Card, images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """Return the probabilities [n, classes] of images [n, H, W, 3], or their features if there is no head.

    A row of probabilities sums to 1, unless the network was trained with the sigmoid loss.
    """
    logits = network.eval()(normalised(card, images, next(network.parameters()).device))
    return np.asarray(probabilities(card, logits).cpu())


def probabilities(card: Card, logits: Tensor) -> Tensor:
    """Return the probabilities of logits [n, classes]. Features and a regression's outputs stay as they are."""
    if not card.architecture.classes or card.regresses:
        return logits
    return logits.sigmoid() if card.loss == "sigmoid" else logits.softmax(1)
