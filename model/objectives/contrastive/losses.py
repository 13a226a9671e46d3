"""SigLIP's and CLIP's losses over the global batch. A worker compares its own rows with all, a few rows at a time."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from vitrail.model.objectives.context import StepContext

CHUNK_LOGITS = 2**22  # held at once
_NEVER = -1e4  # a logit that a softmax gives nothing


def siglip_loss(
    images: Tensor, texts: Tensor, scale: Tensor, bias: Tensor, weights: Tensor, context: StepContext
) -> Tensor:
    """Return [n]: each image's binary losses with every caption of the batch, summed. A bad sample's is no negative."""
    all_texts, all_weights = context.all_gather(texts), context.all_gather(weights)

    def of_rows(rows: Tensor, slots: Tensor) -> Tensor:
        logits = torch.addmm(bias, rows * scale, all_texts.T)
        signed = logits.scatter(1, slots[:, None], -logits.gather(1, slots[:, None]))
        return functional.softplus(signed) @ all_weights

    return _in_chunks(of_rows, images, context)


def clip_loss(images: Tensor, texts: Tensor, scale: Tensor, weights: Tensor, context: StepContext) -> Tensor:
    """Return [n]: the mean of the cross-entropies of finding an image's caption in the batch, and a caption's image."""
    left_out = torch.where(context.all_gather(weights) > 0, 0.0, _NEVER)

    def one_way(queries: Tensor, candidates: Tensor) -> Tensor:
        def of_rows(rows: Tensor, slots: Tensor) -> Tensor:
            logits = torch.addmm(left_out, rows * scale, candidates.T)
            return functional.cross_entropy(logits, slots, reduction="none")

        return _in_chunks(of_rows, queries, context)

    return (one_way(images, context.all_gather(texts)) + one_way(texts, context.all_gather(images))) / 2


def _in_chunks(of_rows: Callable[[Tensor, Tensor], Tensor], rows: Tensor, context: StepContext) -> Tensor:
    """Return `of_rows(rows, slots)`. Beyond one chunk, the logits are dropped and computed again for the gradient."""
    size = max(1, CHUNK_LOGITS // context.batch_size)
    if len(rows) <= size:
        return of_rows(rows, context.slots)
    chunks = zip(rows.split(size), context.slots.split(size), strict=True)
    return torch.cat([checkpoint(of_rows, *chunk, use_reentrant=False, preserve_rng_state=False) for chunk in chunks])
