"""Shows what a ViT has learnt, as in the paper's figure 7: its positions, its patch filters and how far it looks."""

import torch
from torch import Tensor
from torch.nn import functional

from vitrail.model.families.vit.network import VisionTransformer, sincos_positions


@torch.no_grad()
def position_similarity(network: VisionTransformer) -> Tensor:
    """Return the cosine between each two patches' position embeddings, [row, column, row, column]."""
    a = network.architecture
    positions = sincos_positions(a) if network.positions is None else network.positions[0, -a.patches :]
    unit = functional.normalize(positions.float(), dim=1)
    return (unit @ unit.T).reshape(*a.grid, *a.grid)


@torch.no_grad()
def filter_components(network: VisionTransformer, count: int = 28) -> Tensor:
    """Return the patch filters' principal components, strongest first: [up to count, side, side, channels]."""
    filters = network.embedding.weight.float()
    centred = filters.flatten(1) - filters.flatten(1).mean(0)
    components = torch.linalg.svd(centred, full_matrices=False).Vh[: min(count, len(filters) - 1)]
    signs = components.gather(1, components.abs().argmax(1, keepdim=True)).sign()  # the SVD leaves them to chance
    pictures: Tensor = (components * signs).unflatten(1, filters.shape[1:])
    return pictures.permute(0, 2, 3, 1)


@torch.no_grad()
def attention_distance(network: VisionTransformer, images: Tensor) -> Tensor:
    """Return the attention-weighted distance in pixels from a patch to the others, [depth, heads].

    It is the mean over patches and over normalised images [n, 3, H, W]. The class token has no place in the image,
    so the attention is taken among the patches alone.
    """
    a = network.architecture
    places = a.patch_size * torch.cartesian_prod(*(torch.arange(count, dtype=torch.float32) for count in a.grid))
    distances = (places[:, None] - places).norm(dim=2)  # [P, P]
    total = torch.zeros(a.depth, a.heads)
    for chunk in images.split(max(1, 2**24 // (a.heads * distances.numel()))):
        z = network.embed(chunk)
        for depth, block in enumerate(network.blocks):
            qkv = block.get_submodule("attention.qkv")(block.get_submodule("norm1")(z[:, -len(places) :]))
            q, k, _ = qkv.unflatten(2, (3, a.heads, -1)).permute(2, 0, 3, 1, 4)  # [n, h, P, d] each
            attention = torch.softmax(q @ k.mT * q.shape[-1] ** -0.5, -1)
            total[depth] += (attention * distances).sum(3).mean(2).sum(0)
            z = block(z)
    return total / len(images)


def patch_components(patches: Tensor) -> Tensor:
    """Return a colour in [0, 1] for each of an image's [P, width] patches: its first three principal components.

    Components of several images together would mostly tell the images apart, and paint each in one colour.
    """
    centred = (patches - patches.mean(0)).double()
    directions = torch.linalg.svd(centred, full_matrices=False).Vh[:3].T
    scores = functional.pad(centred @ directions, (0, 3 - directions.shape[1]))
    scores *= torch.where(scores.pow(3).sum(0) < 0, -1, 1)  # signs are left to chance, so point each one's tail up
    low, high = scores.quantile(scores.new_tensor([0.02, 0.98]), dim=0)
    colours: Tensor = ((scores - low) / (high - low).clamp(min=1e-12)).clamp(0, 1).float()
    return colours
