"""Whether two images are copies of one picture, by their pixels.

A copy may be resized, saved again, brightened or a little cropped. No cosine between embeddings tells it from another
picture of the same thing, so embeddings only propose pairs. Each pair is then aligned, and must agree everywhere.
"""

import torch
from torch import Tensor

from vitrail.model.curation.vectors import UNIT, quantise

SIDE = 32  # of the thumbnails that are compared
SKETCH_WIDTH = 64
LEAST_SKETCH_COSINE = 0.6  # below this, a pair is not worth reading

_ITERATIONS = 5
_MOST_MOVEMENT = 0.3  # of an edge, in half sides: a crop of 15%
_MOST_UNLIKE, _MOST_LOCAL_ERROR, _MOST_COLOUR_ERROR = 0.05, 0.45, 0.08
_FEWEST_PIXELS = 16  # a side. Smaller images of different things agree once they are blurred and aligned
_NOISE = 0.015  # of a thumbnail's values, from 0 to 1: what saving again may add


def sketch(thumbnails: Tensor) -> Tensor:
    """Return quantised [n, SKETCH_WIDTH]: the coarse pattern of light and dark in uint8 [n, SIDE, SIDE, 3]."""
    sums = thumbnails.view(-1, 8, SIDE // 8, 8, SIDE // 8, 3).sum((2, 4, 5)).flatten(1)
    return quantise(sums * SKETCH_WIDTH - sums.sum(1, keepdim=True))


def search_vectors(embeddings: Tensor, sketches: Tensor) -> Tensor:
    """Return the quantised vectors in which copies are sought. Their cosine is the mean of both parts' cosines."""
    return torch.cat([embeddings, sketches], 1).float().mul_(0.5**0.5).round_().short()


def sketch_cosines(first: Tensor, second: Tensor) -> Tensor:
    """Return [n]: the cosines of the sketches in two sets of `search_vectors`. Two blank images give 1."""
    distances = (first[:, -SKETCH_WIDTH:].float() - second[:, -SKETCH_WIDTH:].float()).square().sum(1)
    return 1 - distances / UNIT**2


def are_copies(first: Tensor, second: Tensor, short_sides: Tensor) -> Tensor:
    """Return whether each pair of thumbnails, uint8 [n, SIDE, SIDE, 3], shows one picture.

    `short_sides`, [n], has the shortest side of each pair's originals, which bounds the detail that they share.
    """
    unlike, local_error, colour_error, movement = differences(first, second, short_sides)
    is_close = (local_error < _MOST_LOCAL_ERROR) & (colour_error < _MOST_COLOUR_ERROR)
    agrees = (unlike < _MOST_UNLIKE * _deviations(short_sides)) & is_close & (movement < _MOST_MOVEMENT)
    is_equal = (first.float() - second.float()).square().mean((1, 2, 3)).sqrt() < 255 * _NOISE
    return torch.where(short_sides < _FEWEST_PIXELS, is_equal, agrees)


def differences(first: Tensor, second: Tensor, short_sides: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Align each pair, and return four measures of what still differs, each [n].

    They are: how unlike the patches' patterns are on average, as 1 - SSIM has it; the worst patch's error, as a share
    of the image's contrast; the worst quarter's error in colour; and how far an edge had to move.
    """
    first, second = (images.permute(0, 3, 1, 2).float().contiguous() / 255 for images in (first, second))
    is_darker = (first.mean((1, 2, 3)) <= second.mean((1, 2, 3)))[:, None, None, None]
    source, target = torch.where(is_darker, first, second), torch.where(is_darker, second, first)
    blur = _gaussian(_deviations(short_sides))
    grey_target = blur @ _grey(target) @ blur.mT
    parameters = _aligned(blur @ _grey(source) @ blur.mT, grey_target)
    across, down, inside = _sampling(parameters)
    gain, bias = parameters[:, 4:, None, None, None].unbind(1)
    fitted = (gain * (down[:, None] @ source @ across[:, None].mT) + bias).clamp_(0, 1)
    fitted = torch.where(inside[:, None], fitted, target)
    error = blur @ _grey(fitted - target) @ blur.mT

    patches = _window_means(8, 4, error.device)
    error_variance, variance = (
        patches @ values.square() @ patches.T - (patches @ values @ patches.T).square()
        for values in (error, grey_target)
    )
    weights = variance / (variance + _NOISE**2)  # a blank patch says nothing
    unlike = (weights * error_variance / (variance + _NOISE**2)).sum((1, 2)) / weights.sum((1, 2)).clamp(min=1)
    spots, quarters = _window_means(4, 2, error.device), _window_means(16, 8, error.device)
    local_error = (spots @ error.square() @ spots.T).amax((1, 2)).sqrt() / (grey_target.std((1, 2)) + _NOISE)
    colour_error = (quarters @ (fitted - target) @ quarters.T).abs().amax((1, 2, 3))
    return unlike, local_error, colour_error, (parameters[:, :2].abs() + parameters[:, 2:4].abs()).amax(1)


def _aligned(source: Tensor, target: Tensor) -> Tensor:
    """Fit grey images, [n, SIDE, SIDE], to their targets by Gauss-Newton, as Lucas and Kanade do.

    Returns [n, 6]: the zoom less 1 in x and y, the shift in x and y, a gain and a bias.
    """
    along_y, along_x = torch.gradient(target, spacing=2 / SIDE, dim=(1, 2))
    x = _centres(source.device)
    slopes = [along_x * x, along_y * x[:, None], along_x, along_y, target, torch.ones_like(target)]
    jacobian = torch.stack(slopes, 1).flatten(2)
    inverse = torch.linalg.inv_ex(jacobian @ jacobian.mT + 0.01 * torch.eye(6, device=source.device))[0]
    parameters = source.new_zeros(len(source), 6)
    parameters[:, 4] = 1
    for _ in range(_ITERATIONS):
        across, down, inside = _sampling(parameters)
        fitted = parameters[:, 4, None, None] * (down @ source @ across.mT) + parameters[:, 5, None, None]
        residual = (target - fitted.clamp_(0, 1)).mul_(inside)  # brightening cuts off what passes white
        step = (residual.flatten(1)[:, None] @ jacobian.mT @ inverse)[:, 0]
        parameters[:, 4:] *= 1 + step[:, 4:5]
        parameters[:, :4] += step[:, :4]
        parameters[:, 4].clamp_(0.5, 2.5)
        parameters[:, 5].add_(step[:, 5]).clamp_(-0.3, 0.3)
    return parameters


def _sampling(parameters: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the matrices that zoom and shift columns and rows, and a mask of the pixels that come from inside."""
    places = _centres(parameters.device) * (1 + parameters[:, :2, None]) + parameters[:, 2:4, None]
    pixels = ((places + 1) * SIDE / 2 - 0.5).clamp(0, SIDE - 1)
    weights = (pixels[..., None] - torch.arange(SIDE, device=places.device)).abs_().neg_().add_(1).clamp_(min=0)
    inside = places.abs() < 1 - 0.5 / SIDE
    return weights[:, 0], weights[:, 1], inside[:, 1, :, None] & inside[:, 0, None, :]


def _grey(images: Tensor) -> Tensor:
    """Return the luma, which JPEG keeps in more detail than the colours."""
    return 0.299 * images[:, 0] + 0.587 * images[:, 1] + 0.114 * images[:, 2]


def _deviations(short_sides: Tensor) -> Tensor:
    """Return how much to blur, in pixels: more where an original is smaller than its thumbnail."""
    return (0.7 * SIDE / short_sides.float()).clamp(min=1)


def _gaussian(deviations: Tensor) -> Tensor:
    """Return [n, SIDE, SIDE]: for each deviation, in pixels, the matrix that blurs along one axis."""
    places = torch.arange(SIDE, device=deviations.device)
    distinct, which = deviations.unique(return_inverse=True)
    exponents: Tensor = -0.5 * ((places - places[:, None]) / distinct[:, None, None]).square()
    return exponents.clamp(min=-20).softmax(-1)[which]


def _window_means(size: int, stride: int, device: torch.device) -> Tensor:
    """Return [windows, SIDE]: the matrix that averages overlapping windows along one axis."""
    offsets = torch.arange(SIDE, device=device) - torch.arange(0, SIDE - size + 1, stride, device=device)[:, None]
    return ((offsets >= 0) & (offsets < size)) / size


def _centres(device: torch.device) -> Tensor:
    return (2 * torch.arange(SIDE, device=device) + 1) / SIDE - 1
