"""iBOT's masks: rectangles of patches, chosen on the host from each image's own random numbers."""

import numpy as np
from numpy.typing import NDArray

SHARES = (0.1, 0.5)  # the least and the most of a masked view's patches
_SMALLEST_AREA = 4
_WIDEST = 1 / 0.3
_ATTEMPTS = 32  # rectangles that are tried for one mask


def mask_draws(grid: tuple[int, int]) -> int:
    """Return how many random numbers `block_masks` takes for one image."""
    return 2 + 4 * _ATTEMPTS + grid[0] * grid[1]


def block_masks(draws: NDArray[np.float64], grid: tuple[int, int]) -> NDArray[np.bool_]:
    """Return [n, 2, patches]: the hidden patches of each image's two global views, one of which is left whole.

    The authors mask half of a GPU's views. Masking one of each image's two is that share on any number of workers.
    """
    images, patches = len(draws), grid[0] * grid[1]
    which, share, attempts, order = np.split(draws, [1, 2, 2 + 4 * _ATTEMPTS], axis=1)
    count = np.maximum(1, (np.interp(share[:, 0], (0, 1), SHARES) * patches).astype(np.int64))
    hidden = np.zeros((images, patches), bool)
    for attempt in attempts.reshape(images, _ATTEMPTS, 4).swapaxes(0, 1):
        wanted = count - hidden.sum(1)
        if not wanted.any():
            break
        added = _rectangles(attempt, wanted, grid) & ~hidden
        hidden |= added & (added.sum(1) <= wanted)[:, None]
    # Any shortfall is filled at random: the hidden patches come first in this order, and then the others.
    ranks = np.where(hidden, -1, order).argsort(1, kind="stable").argsort(1, kind="stable")
    masks = np.zeros((images, 2, patches), bool)
    masks[np.arange(images), (which[:, 0] < 0.5).astype(np.int64)] = ranks < count[:, None]
    return masks


def _rectangles(draws: NDArray[np.float64], wanted: NDArray[np.int64], grid: tuple[int, int]) -> NDArray[np.bool_]:
    """Return [n, patches]: a rectangle of up to about `wanted` patches for each image, or none if it does not fit."""
    least = np.minimum(_SMALLEST_AREA, wanted)
    area, aspect = least + draws[:, 0] * (wanted - least), _WIDEST ** (2 * draws[:, 1] - 1)
    sides = np.sqrt(np.stack([area * aspect, area / aspect], 1)).round()  # [n, 2]: height and width
    starts = np.floor(draws[:, 2:] * (grid - sides + 1))
    places = np.indices(grid).reshape(2, -1)
    inside = (starts[:, :, None] <= places) & (places < (starts + sides)[:, :, None])
    return np.asarray((inside & (sides <= grid)[:, :, None]).all(1))
