"""The patches of someone else's network: reading them at any image size, and masking them."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from torch import Tensor, nn

from vitrail.cluster.patching import replaced
from vitrail.model.families.backbone import Features, PatchMask


def timm_features(model: Any, images: Tensor, mask: PatchMask | None) -> Features:
    """Return the features of one of timm's models."""
    with _any_size(model, images), masking(getattr(model, "patch_embed", None), mask):
        last = model.forward_features(images)
    pooled = model.forward_head(last, pre_logits=True).flatten(1)
    if isinstance(last, Tensor) and last.ndim == 4 and getattr(model, "output_fmt", "NCHW") == "NHWC":
        last = last.permute(0, 3, 1, 2)
    return with_patches(pooled, last, images, timm_patch_size(model))


def timm_patch_size(model: Any) -> int | None:
    """Return the side of a patch, if the model is a plain ViT."""
    embedding = getattr(model, "patch_embed", None)
    is_plain = hasattr(model, "num_prefix_tokens") and type(embedding).__name__ == "PatchEmbed"
    return embedding.patch_size[0] if embedding and is_plain else None


def with_patches(pooled: Tensor, last: object, images: Tensor, patch_size: int | None) -> Features:
    """Return the features, given the network's last map [n, channels, rows, columns] or tokens [n, T, channels]."""
    if not isinstance(last, Tensor) or last.ndim not in (3, 4):
        return Features(pooled)
    if last.ndim == 4:
        return Features.from_map(pooled, last)
    height, width = images.shape[2:]
    stride = patch_size or max(1, round(math.sqrt(height * width / last.shape[1])))
    rows, columns = height // stride, width // stride
    if not 0 < rows * columns <= last.shape[1] or (not patch_size and last.shape[1] > rows * columns + 1):
        return Features(pooled)
    return Features(pooled, last[:, -rows * columns :], (rows, columns))  # class tokens and registers come first


def masking(embedding: nn.Module | None, mask: PatchMask | None) -> Any:
    """Return a context manager within which the patch embedding's output is masked."""
    if mask is None:
        return nullcontext()
    assert embedding is not None

    def replace(module: nn.Module, _: object, output: Tensor) -> Tensor:
        if isinstance(module, nn.Conv2d):  # [n, width, rows, columns]
            return mask.apply(output.flatten(2).mT).mT.reshape(output.shape)
        return mask.apply(output.flatten(1, -2)).reshape(output.shape)

    return embedding.register_forward_hook(replace)


@contextmanager
def _any_size(model: Any, images: Tensor) -> Iterator[None]:
    """Put a ViT that was built for one size into timm's mode for any, in which it resizes its positions."""
    is_fixed = getattr(model, "dynamic_img_size", True) is False and timm_patch_size(model)
    if not is_fixed or tuple(images.shape[2:]) == tuple(model.patch_embed.img_size):
        yield
        return
    from timm.layers import Format

    with (
        replaced(model, dynamic_img_size=True),
        replaced(model.patch_embed, strict_img_size=False, flatten=False, output_fmt=Format.NHWC),
    ):
        yield
