"""The decoder of a masked autoencoder. n is images, V the visible patches, M the hidden ones."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.architecture import Architecture
from vitrail.model.families.networks import initial_tensor
from vitrail.model.families.norms import LayerNorm
from vitrail.model.families.vit.network import Block, resize_positions, sincos_positions
from vitrail.model.weights.store import Weights


class Decoder(nn.Module):
    def __init__(self, a: Architecture, encoder_width: int) -> None:
        super().__init__()
        self.architecture = a
        self.embedding = nn.Linear(encoder_width, a.width)
        self.mask_token = nn.Parameter(torch.empty(1, 1, a.width))
        self.positions = nn.Parameter(torch.empty(1, a.tokens, a.width), requires_grad=False)
        self.blocks = nn.ModuleList(Block(a, class_token_only=False) for _ in range(a.depth))
        self.norm = LayerNorm(a.width, a.layer_norm_eps)
        self.pixels = nn.Linear(a.width, 3 * a.patch_size**2)

    def forward(self, encoded: Tensor, order: Tensor) -> Tensor:
        """The hidden patches' pixels, [n, M, values]. `order` [n, V + M] numbers the visible patches, then those.

        Attention does not mind the order of tokens, so they are never put back in the image's.
        """
        places = F.pad(order + 1, (1, 0)) if self.architecture.has_class_token else order
        z, hidden = self.embedding(encoded), places.shape[1] - encoded.shape[1]
        z = torch.cat([z, self.mask_token.expand(len(z), hidden, -1)], 1) + F.embedding(places, self.positions[0])
        z = self.norm.stream(z)
        for block in self.blocks:
            z = block(z)
        predicted: Tensor = self.pixels(self.norm(z[:, -hidden:]))
        return predicted

    def initialise(self, seed: int, start: Weights | None) -> None:
        """Give it new tensors, or those of the decoder that `start` holds."""
        a, shapes = self.architecture, {name: tensor.shape for name, tensor in self.state_dict().items()}
        if start:
            tensors = dict(start.objective_tensors())
            tensors["positions"] = resize_positions(tensors["positions"], start.card.architecture, a.grid)
            if {name: tensor.shape for name, tensor in tensors.items()} != shapes:
                raise UserError(f"{start.location}: the tensors of its decoder do not have the sizes that it states.")
        else:
            tensors = {name: initial_tensor(f"objective.{name}", shape, seed) for name, shape in shapes.items()}
            tensors["positions"] = fixed_positions(a, a.tokens)
        self.load_state_dict(tensors, assign=True)


def fixed_positions(a: Architecture, tokens: int) -> Tensor:
    """[1, tokens, D]: the authors' sines and cosines, and zeros for a class token."""
    return F.pad(sincos_positions(a, to_the_end=False), (0, 0, tokens - a.patches, 0))[None]


def patches_of(images: Tensor, side: int, numbers: Tensor) -> Tensor:
    """[n, M, side x side x 3]. Channels come last, as the authors' decoder gives them."""
    return _grid(images, side)[_places(images, side, numbers)].flatten(2)


def pasted(images: Tensor, numbers: Tensor, patches: Tensor) -> Tensor:
    """A copy of the images with these patches in the places that `numbers` gives."""
    side, copy = round((patches.shape[2] / 3) ** 0.5), images.clone()
    _grid(copy, side)[_places(images, side, numbers)] = patches.unflatten(2, (side, side, 3))
    return copy


def _grid(images: Tensor, side: int) -> Tensor:
    """A view, [n, rows, columns, side, side, 3]."""
    cut: Tensor = images.unflatten(3, (-1, side)).unflatten(2, (-1, side))
    return cut.permute(0, 2, 4, 3, 5, 1)


def _places(images: Tensor, side: int, numbers: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    columns = images.shape[3] // side
    return torch.arange(len(images), device=images.device)[:, None], numbers // columns, numbers % columns
