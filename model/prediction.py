"""Class probabilities for images that are already decoded and resized."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import nn

from vitrail.model.card import Card


@torch.inference_mode()
def predict(network: nn.Module, card: Card, images: NDArray[np.uint8]) -> NDArray[np.float32]:
    """[n, classes] for images [n, H, W, 3]. A row sums to 1, unless the network was trained with the sigmoid loss."""
    pixels = torch.tensor(images, device=next(network.parameters()).device) / 255
    pixels = (pixels - pixels.new_tensor(card.mean)) / pixels.new_tensor(card.std)
    logits = network.eval()(pixels.permute(0, 3, 1, 2).contiguous())
    probabilities: NDArray[np.float32] = (
        (logits.sigmoid() if card.loss == "sigmoid" else logits.softmax(1)).cpu().numpy()
    )
    return probabilities
