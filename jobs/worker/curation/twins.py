"""Each image's twin: a better image that it is a copy of, or its nearest better image by cosine."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.jobs.worker.curation.pool import THUMBNAIL, Pool, digest, selected
from vitrail.jobs.worker.curation.search import Search
from vitrail.jobs.worker.curation.shared_work import SharedWork
from vitrail.jobs.worker.parts import Rows
from vitrail.model.curation import copies
from vitrail.model.curation.vectors import UNIT
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.decode import decode_crops
from vitrail.pipeline.loading.ranges import fetch

NONE = -1  # as a twin
CANDIDATES = 2  # whose pixels are compared with an image's

_READ_AT_ONCE, _COMPARED_AT_ONCE = 2**13, 2**7  # pairs


def find_copies(pool: Pool, work: SharedWork, scratch: str) -> str:
    """Store each image's `twin`, a copy by its pixels, and the `cosine` of its nearest candidate. Return the folder."""

    def confirm(block: int, pairs: Rows) -> Rows:
        positions = pool.blocks[block][1]
        rows = _nearest(positions, pairs | {"score": 2 * pairs["score"] - pairs["sketch_cosine"] * UNIT**2})
        twins = np.full(len(positions), NONE)
        pairs = selected(pairs, pairs["sketch_cosine"] >= copies.LEAST_SKETCH_COSINE)
        pairs = selected(pairs, np.lexsort((pairs["better"] < pool.data.samples, pairs["worse"])))  # leaks come first
        turns = np.arange(len(pairs["worse"])) - np.searchsorted(pairs["worse"], pairs["worse"])
        for turn in range(CANDIDATES):
            tried = selected(pairs, (turns == turn) & (twins[pairs["worse"] - positions.start] == NONE))
            found = selected(tried, np.concatenate([np.zeros(0, bool), *_are_copies(pool, work, tried)]))
            twins[found["worse"] - positions.start] = found["better"]
        return rows | {"twin": twins}

    name = "copies-" + digest([each.folder.rpartition("/")[2] for each in pool.embedded])
    folder = storage.join(pool.folder, name)
    Search(pool, work, storage.join(scratch, name), CANDIDATES, with_sketches=True).run(folder, confirm)
    return folder


def find_nearest(pool: Pool, work: SharedWork, scratch: str) -> str:
    """Store each image's `twin`, its nearest better image, and their `cosine`. Return the folder."""
    folder = storage.join(pool.folder, "nearest")
    search = Search(pool, work, storage.join(scratch, "nearest"), 1, with_sketches=False)
    search.run(folder, lambda block, pairs: _nearest(pool.blocks[block][1], pairs))
    return folder


def _nearest(positions: range, pairs: Rows) -> Rows:
    """Return the `twin` and the `cosine` of each position's first pair."""
    worse, firsts = np.unique(pairs["worse"], return_index=True)
    twins, cosines = np.full(len(positions), NONE), np.full(len(positions), np.nan, np.float32)
    twins[worse - positions.start] = pairs["better"][firsts]
    cosines[worse - positions.start] = (pairs["score"][firsts] / UNIT**2).clip(-1, 1)
    return {"twin": twins, "cosine": cosines}


def _are_copies(pool: Pool, work: SharedWork, pairs: Rows) -> Iterator[NDArray[np.bool_]]:
    """Read both images of each pair again, and yield whether they are copies, some at a time."""
    device = work.context.world.device
    for start in range(0, len(pairs["worse"]), _READ_AT_ONCE):
        work.context.on_batch()
        both = np.stack([pairs[name][start : start + _READ_AT_ONCE] for name in ("worse", "better")], 1)
        rows, places = np.unique(both.ravel(), return_inverse=True)
        thumbnails, sides = (torch.from_numpy(array).to(device) for array in _thumbnails(pool, rows))
        for pair in torch.from_numpy(places.reshape(-1, 2)).to(device).split(_COMPARED_AT_ONCE):
            yield copies.are_copies(thumbnails[pair[:, 0]], thumbnails[pair[:, 1]], sides[pair].amin(1)).cpu().numpy()


def _thumbnails(pool: Pool, rows: NDArray[np.int64]) -> tuple[NDArray[np.uint8], NDArray[np.int64]]:
    """Return the rows' thumbnails, and the short sides of their whole images."""
    pixels, sides = np.empty((len(rows), *THUMBNAIL.shape), np.uint8), np.empty(len(rows), np.int64)
    cuts = ((THUMBNAIL.size, THUMBNAIL.crop, None),)

    def decode(dataset: Dataset, places: NDArray[np.intp], ids: NDArray[np.int64]) -> None:
        for i, data in fetch(dataset.index, ids, cached=True):
            sides[places[i]] = min(decode_crops(data, [pixels[places[i]]], cuts, dataset.bit_depth))

    threads = max(torch.get_num_threads(), 4 if torch.cuda.is_initialized() else 1)  # a GPU's worker has one for torch
    with ThreadPoolExecutor(threads) as decoders:
        for dataset, places, ids in pool.by_dataset(rows):
            list(
                decoders.map(decode, [dataset] * threads, np.array_split(places, threads), np.array_split(ids, threads))
            )
    return pixels, sides
