"""A network's outputs on a dataset, stored in parts. A part appears whole or not at all, so none is made twice."""

import dataclasses
import itertools
import logging
import math
from collections.abc import Callable, Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.worker.context import scoring_spec
from vitrail.jobs.worker.scoring import Scorer
from vitrail.pipeline.batch import BatchSpec
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS
from vitrail.pipeline.loading.prefetch import Inputs
from vitrail.pipeline.sampling.parts import PartSampler, part_size

Rows = dict[str, NDArray[Any]]  # columns by name
RowsOf = Callable[[Inputs, Tensor, Tensor], Rows]  # from a batch, its features and its logits


def part_count(dataset: Dataset) -> int:
    """Return the number of parts that a dataset has."""
    return math.ceil(dataset.samples / part_size(dataset.samples))


def part_name(part: int, extension: str) -> str:
    """Return the name of a part's file."""
    return f"part-{part:06}.{extension}"


def spec_for(scorer: Scorer, dataset: Dataset) -> BatchSpec:
    """Return the batch for scoring, with the captions' tokens if the dataset and the weights both have text."""
    card = scorer.task.card
    tokenizer = card.text.tokenizer if card.text and dataset.captions else None
    return dataclasses.replace(scoring_spec(card), tokenizer=tokenizer)


def similarities(scorer: Scorer, inputs: Inputs, features: Tensor) -> NDArray[np.float32]:
    """Return [n]: the cosine of each image and its caption, or NaN where it has none."""
    embedder = scorer.embedder()
    texts = embedder.tokens(inputs.tensors[TOKENS], inputs.tensors[TOKEN_MASK])
    cosines = (embedder.images(features) * texts).sum(1).float().cpu().numpy()
    return np.where(inputs.batch[TOKEN_MASK][:, 0] & (inputs.batch.weights > 0), cosines, np.float32("nan"))


def fill_parts(
    scorer: Scorer,
    dataset: Dataset,
    spec: BatchSpec,
    folder: str,
    extension: str,
    rows_of: RowsOf,
    write: Callable[[str, Rows], None],
) -> None:
    """Run the network on the parts that `folder` lacks, and `write` each. Every worker must call this."""
    world, count = scorer.context.world, part_count(dataset)
    stored = set(world.broadcast(storage.names(folder) if world.is_main else []))
    missing = np.array([part for part in range(count) if part_name(part, extension) not in stored], np.int64)
    if len(missing) < count and world.is_main:
        message = f"Resuming {dataset.name}: {count - len(missing):,} of {count:,} parts are written."
        scorer.context.reporter.say(logging.INFO, message if len(missing) else f"Reusing every part of {dataset.name}.")
    if not len(missing):
        return

    def write_joined(part: int, batches: list[Rows]) -> None:
        rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
        write(storage.join(folder, part_name(part, extension)), rows)

    per_worker = min(scorer.task.execution.scoring_batch_size, part_size(dataset.samples), dataset.samples)
    sampler = PartSampler(dataset, (per_worker + per_worker % 2) * world.size, spec, parts=missing, workers=world.size)
    # A thread writes, so that the device does not wait for storage.
    with closing(_steps(sampler, scorer, rows_of)) as steps, ThreadPoolExecutor(1) as writer:
        writing: Future[None] = writer.submit(lambda: None)
        for part in missing[world.rank :: world.size]:
            batches = list(itertools.islice(steps, math.ceil(int(sampler.lengths(part)) / sampler.each)))
            writing.result()
            writing = writer.submit(write_joined, part, batches)
        for _ in steps:  # others may have images left, and every worker takes part in every step
            pass
        writing.result()
    world.all_reduce([0])  # all parts are stored


def _steps(sampler: PartSampler, scorer: Scorer, rows_of: RowsOf) -> Generator[Rows, None, None]:
    """Yield each step's columns on the host, without the padding."""
    limit = scorer.task.max_bad_samples
    for inputs, features, logits in scorer.outputs_of(sampler, sampler.samples if limit is None else limit):
        yield {name: column[inputs.batch.ids >= 0] for name, column in rows_of(inputs, features, logits).items()}
