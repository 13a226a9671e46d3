"""The stored embeddings of one or more datasets, with their images numbered from 0 as rows."""

import dataclasses
import hashlib
import json
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.worker import feature_store, parts
from vitrail.jobs.worker.curation.shared_work import EXTENSION, SharedWork, joined, read_batch, write_batches
from vitrail.jobs.worker.parts import Rows
from vitrail.jobs.worker.scoring import Scorer
from vitrail.model.curation import copies
from vitrail.model.curation.vectors import quantise
from vitrail.pipeline.batch import SIZES, View
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.sampling.parts import part_size

THUMBNAIL = View((copies.SIDE, copies.SIDE), Crop("squash"))
UNDECODABLE = -1  # as an image's quality


@dataclass(frozen=True)
class Embedded:
    """A dataset, and the folder of its parts: each image's `embedding`, `sketch`, `quality` and `similarity`."""

    dataset: Dataset
    folder: str


def embed(scorer: Scorer, dataset: Dataset, readers: storage.Readers) -> Embedded:
    """Compute the dataset's parts that no earlier run has stored. Every worker must call this."""
    task, spec = scorer.task, parts.spec_for(scorer, dataset)
    features_key = feature_store.key_of(task, dataset, spec.first_view.crop, scorer.context.world.device.type)
    text = task.card.text.to_dict() if task.card.text and spec.tokenizer else None
    name = scorer.context.world.broadcast(digest(features_key, dataset.identity(), text))
    folder = storage.join(task.features_folder or task.folder, f"curate-{name}")

    def rows_of(inputs: Inputs, features: Tensor, _: Tensor) -> Rows:
        batch, similarity = inputs.batch, np.full(len(features), np.nan, np.float32)
        if not features.isfinite().all():
            raise UserError(f"The features of some images of {dataset.name} are not finite. Check the weights.")
        # The best copy has the most pixels, and of equals the most bytes, which is the least compression.
        quality = batch[SIZES].prod(1, np.int64) << 29 | dataset.index.locate(batch.ids.clip(min=0)).length
        return {
            "embedding": quantise(features).cpu().numpy(),
            "sketch": copies.sketch(torch.tensor(batch["thumbnail"])).numpy(),
            "quality": np.where(batch.weights > 0, quality, UNDECODABLE),
            "similarity": parts.similarities(scorer, inputs, features) if spec.tokenizer else similarity,
        }

    def write(location: str, rows: Rows) -> None:
        write_batches(location, [rows], readers)

    with_thumbnail = dataclasses.replace(spec, views={**spec.views, "thumbnail": THUMBNAIL}, measures=True)
    parts.fill_parts(scorer, dataset, with_thumbnail, folder, EXTENSION, rows_of, write)
    return Embedded(dataset, folder)


def digest(*settings: object) -> str:
    """Return a name for whatever these settings decide."""
    return hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:32]


def block_size(samples: int) -> int:
    """Return the rows in a block: a power of two, and so a whole number of parts, that grows as the root of `samples`.

    A worker holds several copies of a block at once. But a shuffle reads every block's file once for each bucket.
    """
    return max(2**13, 1 << (8 * math.isqrt(samples)).bit_length())


class Pool:
    """The curated dataset's rows, followed by those of the datasets that it is held against.

    The rows are cut into blocks, each within one dataset and small enough for a worker's memory.
    """

    def __init__(self, embedded: Sequence[Embedded]) -> None:
        self.embedded, self.data, self.folder = embedded, embedded[0].dataset, embedded[0].folder
        self._starts = np.cumsum([0, *(each.dataset.samples for each in embedded)])
        self.size = int(self._starts[-1])
        self.block_size = block_size(self.data.samples)
        self.data_blocks = -(-self.data.samples // self.block_size)
        self.blocks = [
            (number, range(start, min(start + self.block_size, each.dataset.samples)))
            for number, each in enumerate(embedded)
            for start in range(0, each.dataset.samples, self.block_size)
        ]

    def read(self, block: int) -> Rows:
        """Return a block's stored columns, with each image's `row`."""
        number, positions = self.blocks[block]
        source = self.embedded[number]
        size = part_size(source.dataset.samples)
        rows = joined(
            read_batch(source.folder, part) for part in range(positions.start // size, -(-positions.stop // size))
        )
        return rows | {"row": self._starts[number] + np.arange(positions.start, positions.stop)}

    def sample(self, work: SharedWork, count: int) -> Rows:
        """Return about `count` evenly spaced rows that decode, on every worker."""
        taken: dict[int, Rows] = {}

        def take(block: int) -> None:
            rows = self.read(block)
            is_spaced = rows["row"] * count % self.size < count
            taken[block] = selected(rows, is_spaced & (rows["quality"] != UNDECODABLE))

        work.each("sampling the embeddings", range(len(self.blocks)), take)
        by_block = {block: rows for each in work.context.world.all_gather(taken) for block, rows in each.items()}
        return joined(by_block[block] for block in sorted(by_block))

    def by_dataset(self, rows: NDArray[np.int64]) -> Iterator[tuple[Dataset, NDArray[np.intp], NDArray[np.int64]]]:
        """Yield each dataset that `rows` touch, with their places in `rows` and their ids."""
        owners = np.searchsorted(self._starts, rows, side="right") - 1
        for number in np.unique(owners).tolist():
            dataset, places = self.embedded[number].dataset, np.flatnonzero(owners == number)
            yield dataset, places, dataset.ids(rows[places] - self._starts[number])


def selected(rows: Rows, which: NDArray[np.bool_] | NDArray[np.intp]) -> Rows:
    """Return some rows of every column."""
    return {name: column[which] for name, column in rows.items()}
