"""Dropout whose mask is a function of each image's own keys, so it is the same however a batch is cut."""

import math

import torch
from torch import Tensor

KEYS = 2  # draws that one mask takes of an image's noise, each of 24 bits or more
_MULTIPLIERS = 0x7FEB352D, 0x2C1B3C6D, 0x297A2D39  # odd, and within int32


def keys_of(noise: Tensor) -> Tensor:
    """Return uniform numbers [n, masks x KEYS] as int32 keys [n, masks, KEYS], which no mixed precision rounds."""
    keys: Tensor = (noise.float() * 2**30).int().unflatten(1, (-1, KEYS))
    return keys


def dropout(x: Tensor, rate: float, keys: Tensor | None, shared_axes: int = 0) -> Tensor:
    """Return `x`, [n, ...], under the dropout mask that `keys`, [n, KEYS], decide. Without keys nothing is dropped.

    The last `shared_axes` axes share one mask value, as the pixels of a channel do in `nn.Dropout2d`.
    """
    if keys is None:
        return x
    shape = x.shape[: x.ndim - shared_axes]
    words = random_words(keys, shape[1:]).reshape(*shape, *[1] * shared_axes)
    threshold = min(round(rate * 2**32), 2**32 - 1) - 2**31
    if x.is_cpu:  # whose kernels are slow with booleans
        return x * words.ge_(threshold).to(x.dtype).mul_(1 / (1 - rate))
    return (x * (words >= threshold)).mul_(1 / (1 - rate))  # which keeps one byte a value for the backward pass


def random_words(keys: Tensor, shape: tuple[int, ...]) -> Tensor:
    """Return uniform int32 numbers [n, rows, columns], where the columns are the last axis of `shape`.

    Only rows and columns are hashed. A value is the product of its row's word and its column's, modulo 2^32: one
    multiplication, whose high bits depend on every bit of both (multiply-shift hashing).
    """
    rows, columns = math.prod(shape[:-1]), math.prod(shape[-1:])
    first, second, third = _MULTIPLIERS
    words = (torch.arange(columns + rows, dtype=torch.int32, device=keys.device) ^ keys[:, :1]) * first
    words = (words ^ (words >> 16) ^ keys[:, 1:]) * second
    words = (words ^ (words >> 15)) * third
    words = (words ^ (words >> 16)) | 1  # odd, so that a product loses no bits
    return words[:, columns:, None] * words[:, None, :columns]
