"""Recall between images and captions that lie spread over the workers. Only a block of captions travels at a time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from vitrail.model.evaluation.metrics.metric import total
from vitrail.model.evaluation.sizes import RETRIEVAL_BLOCK
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.peers import WorkerPeers

_TIE = 1e-6  # closer cosines are equal, since their order would be up to rounding


def ranks(
    images: Tensor, ids: Tensor, texts: Tensor, owners: Tensor, world: Distributed, on_block: Callable[[], None]
) -> tuple[Tensor, Tensor]:
    """Return how many wrong answers come before the first right one, for this worker's images and for its texts.

    `images` [n, width] have the numbers `ids` in their dataset, and text i is a caption of `images[owners[i]]`. Of
    equally near answers, the one that is stored first comes first. Every worker must call this.
    """
    own_cosines = (texts * images[owners]).sum(1)
    best = own_cosines.new_full((len(images),), -2).scatter_reduce(0, owners, own_cosines, "amax")
    image_ranks, text_ranks = torch.zeros_like(ids), [owners[:0]]
    size = max(2, RETRIEVAL_BLOCK // world.size // 2 * 2)  # of each worker's part of a block
    peers, most = WorkerPeers(world, size * world.size), max(world.all_gather(len(texts)))

    def gathered(rows: Tensor, padding: int) -> Tensor:
        widths = (0, 0) * (rows.ndim - 1) + (0, size - len(rows))
        return peers.all_gather(functional.pad(rows, widths, value=padding))

    for start in range(0, most, size):
        on_block()
        own = slice(start, start + size)
        block, block_cosines = gathered(texts[own], 0), gathered(own_cosines[own], 0)
        block_ids = gathered(ids[owners[own]], -1)
        block_ranks = torch.zeros_like(block_ids)
        for first in range(0, len(images), RETRIEVAL_BLOCK):
            rows = slice(first, first + RETRIEVAL_BLOCK)
            cosines, image_ids = images[rows] @ block.T, ids[rows, None]
            is_wrong = (block_ids != image_ids) & (block_ids >= 0)
            image_ranks[rows] += (is_wrong & _comes_first(cosines, best[rows, None], block_ids < image_ids)).sum(1)
            block_ranks += (is_wrong & _comes_first(cosines, block_cosines, image_ids < block_ids)).sum(0)
        summed = total(world, block_ranks)[world.rank * size :][: len(texts[own])]
        text_ranks.append(torch.from_numpy(summed).to(owners))
    return image_ranks, torch.cat(text_ranks)


def _comes_first(cosines: Tensor, right_cosines: Tensor, is_stored_first: Tensor) -> Tensor:
    return cosines > torch.where(is_stored_first, right_cosines - _TIE, right_cosines + _TIE)


def recalls(own_ranks: Tensor, ks: Sequence[int], world: Distributed) -> tuple[list[float], int]:
    """Return, for each k, the share of all workers' queries with a right answer in the first k; and their number."""
    *hits, queries = world.all_reduce([*(int((own_ranks < k).sum()) for k in ks), len(own_ranks)])
    return [count / max(1, queries) for count in hits], int(queries)
