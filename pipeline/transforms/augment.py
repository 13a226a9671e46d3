"""The transforms and the normalisation of a whole batch on its device.

Every choice is drawn on the host from (seed, step, slot). The host therefore knows which images share an operation,
and runs it once on that group with nothing to read back from the device.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail import job_keys
from vitrail.errors import UserError
from vitrail.pipeline.batch import IMAGE, Batch, draw_purpose
from vitrail.pipeline.loading.transfer import empty, send
from vitrail.pipeline.rng import uniform
from vitrail.pipeline.transforms.settings import TRANSFORM, Augmentation

Choice = tuple[Callable[[Tensor, float], Tensor], float] | None  # an operation and its amount; None changes nothing

_CACHED_VALUES = 2**19  # floats that stay in a CPU core's cache from one pass to the next


@dataclass
class Augmenting:
    """One view of a batch on its way through the transforms, which change it in place. n counts its crops."""

    source: Batch
    settings: Augmentation
    images: Tensor  # uint8 [n, 3, H, W]
    targets: Tensor  # float32 [n, classes]
    view: str = IMAGE
    count: int = 1  # of each slot's crops, which lie together
    blend: tuple[Tensor, Tensor] | None = None  # each image's partner and its share, mixed in while normalising
    mixed: NDArray[np.bool_] | bool = False  # [n]: the images whose pair has been mixed already

    def draws(self, purpose: str, count: int) -> NDArray[np.float64]:
        """Return [n, count] numbers in [0, 1), keyed by the step, the slot and the view."""
        seed, step, slots = self.settings.seed, self.source.step, self.source.slots
        return uniform(seed, draw_purpose(purpose, self.view), step, slots, self.count * count).reshape(-1, count)

    def apply_one_of(self, choices: Sequence[Choice], draws: NDArray[np.float64]) -> None:
        """Change each image by the choice that its draw picks."""
        first_equal = np.array([choices.index(choice) for choice in choices])
        for pick, _, group in self.grouped(first_equal[(draws * len(choices)).astype(np.int64)]):
            if choice := choices[pick]:
                operation, amount = choice
                group.copy_(operation(group, amount))

    def apply_where(self, chosen: NDArray[np.bool_], operation: Callable[[Tensor, NDArray[np.int64]], Tensor]) -> None:
        """Replace the chosen images by what `operation` makes of them and of their places in the batch."""
        if len(places := np.flatnonzero(chosen)):
            on_device = send(places, self.images.device)
            self.images.index_copy_(0, on_device, operation(self.images.index_select(0, on_device), places))

    def grouped(self, picks: NDArray[np.int64]) -> Iterator[tuple[int, NDArray[np.int64], Tensor]]:
        """Yield each pick, its places in the batch, and its images together. Changes to them are put back."""
        images, order = self.images, np.argsort(picks, kind="stable")
        forth, back = send(np.stack([order, np.argsort(order)]), images.device)
        grouped = torch.index_select(images, 0, forth, out=empty(images.shape, images.dtype, images.device))
        for pick, start, size in np.column_stack(np.unique(picks[order], True, return_counts=True)).tolist():
            yield pick, order[start : start + size], grouped[start : start + size]
        torch.index_select(grouped, 0, back, out=images)

    def partners(self) -> tuple[NDArray[np.int64], NDArray[np.bool_]]:
        """Return the place of the other image in each one's pair of slots, and whether the two may still be mixed."""
        weights, places = self.source.weights, np.arange(len(self.source.slots))
        partners = np.minimum(places ^ 1, len(places) - 1)
        return partners, (partners != places) & (weights > 0) & (weights[partners] > 0) & np.logical_not(self.mixed)

    def mix_targets(self, partners: Tensor, shares: Tensor) -> None:
        """Give each target this share of its partner's."""
        own = self.targets * (1 - shares[:, None])
        self.targets = own.add_(self.targets.index_select(0, partners).mul_(shares[:, None]))

    def inside(self, boxes: NDArray[np.int64]) -> Tensor:
        """Return a mask [n, 1, H, W] of each image's box: left, top, right, bottom."""
        left, top, right, bottom = send(boxes, self.images.device).T[..., None, None, None]
        y, x = (torch.arange(size, device=self.images.device) for size in self.images.shape[2:])
        inside: Tensor = ((left <= x) & (x < right)) & ((top <= y[:, None]) & (y[:, None] < bottom))
        return inside


def augment(
    batch: Batch, pixels: Tensor, settings: Augmentation, classes: int, view: str = IMAGE
) -> tuple[Tensor, Tensor]:
    """Return a view's normalised images and the targets [n, classes], in float32. Mixing changes both.

    `pixels` is that view of the batch on a device: [n, H, W, 3] gives [n, 3, H, W], and [n, count, H, W, 3] gives
    [n, count, 3, H, W].
    """
    count = pixels.shape[1] if pixels.ndim == 5 else 1
    targets = multi_hot(batch.labels, classes, pixels.device)
    work = Augmenting(batch, settings, _planar(pixels.flatten(0, -4)), targets, view, count)
    for key, _, marks in job_keys.keys(settings):
        if TRANSFORM in marks and (setting := getattr(settings, key)):
            importlib.import_module(f"{__package__}.{key}").apply(work, setting)
    images = _normalise(work.images, settings, work.blend)
    return images.view(*pixels.shape[:-3], *images.shape[1:]), work.targets


def _planar(pixels: Tensor) -> Tensor:
    planar = pixels.permute(0, 3, 1, 2)
    images = empty(planar.shape, torch.uint8, pixels.device)
    if not images.is_cpu:
        return images.copy_(planar)
    np.copyto(images.numpy(), planar.numpy())  # in a third of torch's time
    return images


def _normalise(images: Tensor, settings: Augmentation, mixing: tuple[Tensor, Tensor] | None = None) -> Tensor:
    """(pixels / 255 - mean) / std. `mixing` is each image's partner and that partner's share of the pixels."""
    mean, std = np.array([settings.mean, settings.std])[:, :, None, None]
    scale, shift = send(np.array([1 / (255 * std), -mean / std], np.float32), images.device)
    result = empty(images.shape, torch.float32, images.device)
    at_once = max(1, _CACHED_VALUES // images.shape[1:].numel() if images.is_cpu else len(images))
    for start in range(0, len(images), at_once):
        part = slice(start, start + at_once)
        values = result[part].copy_(images[part])
        if mixing is None:
            values.mul_(scale)
        else:
            partners, shares = mixing[0][part], mixing[1][part, None, None, None]
            values.mul_((1 - shares) * scale).add_(images.index_select(0, partners).float().mul_(shares * scale))
        values.add_(shift)
    return result


def multi_hot(labels: NDArray[np.int32], classes: int, device: torch.device) -> Tensor:
    """Return targets [n, classes] from labels [n, most labels] that are padded with -1."""
    if not classes:  # any labels are not wanted
        return torch.zeros(len(labels), 0, device=device)
    if labels.max(initial=-1) >= classes:  # on CUDA this would be an assertion that names nothing
        raise UserError(f"label {labels.max()} does not fit a model of {classes} classes")
    columns = send(labels.astype(np.int64), device)
    targets = torch.zeros(len(labels), classes, device=device)
    return targets.scatter_add_(1, columns.clamp(min=0), (columns >= 0).float()).clamp_(max=1)
