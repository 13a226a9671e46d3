"""The `predict` stage on each worker. A part appears whole or not at all, so a new run does only the missing ones."""

import dataclasses
import itertools
import logging
import math
import re
from collections.abc import Generator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.jobs.worker import predictions
from vitrail.jobs.worker.context import scoring_spec
from vitrail.jobs.worker.scoring import Scorer
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.fields.tokens import TOKEN_MASK, TOKENS
from vitrail.pipeline.sampling.parts import PartSampler, part_size

Rows = dict[str, NDArray[Any]]


def remove_outdated_parts(folder: str, naming: str | None, score: str) -> None:
    """Remove the parts that were written for other image or class names than those that `naming` hashes.

    `score` is the location of the stage's record. If it still exists, it has been found outdated, and goes too.
    """
    parts = [storage.join(folder, name) for name in storage.names(folder) if re.fullmatch(r"part-\d+\.parquet", name)]
    if parts and (predictions.read_naming(parts[0]) not in (None, naming) or storage.exists(score)):
        for part in reversed(parts):  # the first shows that the rest are outdated, so it goes last
            storage.remove(part)
    if storage.exists(score):
        storage.remove(score)


def write_parts(
    folder: str, dataset: Dataset, scorer: Scorer, naming: str | None, *, guesses: bool, embeddings: bool
) -> dict[str, float]:
    """Write the missing parts. Return how many rows the folder has, and how many are of undecodable images."""
    task, world, size = scorer.task, scorer.context.world, part_size(dataset.samples)
    count = math.ceil(dataset.samples / size)
    stored = set(world.broadcast(storage.names(folder) if world.is_main else []))
    missing = np.array([part for part in range(count) if _name(part) not in stored], np.int64)
    if stored and world.is_main:
        message = f"Resuming {dataset.name}: {count - len(missing):,} of {count:,} parts are written."
        scorer.context.reporter.say(logging.INFO, message)

    def write(part: int, batches: list[Rows]) -> None:
        table = _table(dataset, task.card.class_names, batches, naming)
        predictions.write(storage.join(folder, _name(part)), table)

    if len(missing):
        per_worker = min(task.execution.scoring_batch_size, size, dataset.samples)
        batch_size = (per_worker + per_worker % 2) * world.size
        spec = scoring_spec(task.card)
        if task.card.text and dataset.captions:
            spec = dataclasses.replace(spec, tokenizer=task.card.text.tokenizer)
        sampler = PartSampler(dataset, batch_size, spec, parts=missing, workers=world.size)
        # A thread writes, so that the device does not wait for storage.
        with closing(_rows(sampler, scorer, guesses, embeddings)) as rows, ThreadPoolExecutor(1) as writer:
            writing: Future[None] = writer.submit(lambda: None)
            for part in missing[world.rank :: world.size]:
                steps = math.ceil(int(sampler.lengths(part)) / sampler.each)
                batches = list(itertools.islice(rows, steps))
                writing.result()
                writing = writer.submit(write, part, batches)
            for _ in rows:  # others may have images left, and every worker takes part in every step
                pass
            writing.result()
    world.all_reduce([0])  # all parts are stored
    own_rows = own_undecodable = 0
    for part in range(world.rank, count, world.size):
        part_rows, part_undecodable = predictions.count_rows(storage.join(folder, _name(part)))
        own_rows += part_rows
        own_undecodable += part_undecodable
    written, undecodable = world.all_reduce([own_rows, own_undecodable])
    return {"count": int(written), "undecodable": int(undecodable)}


def _name(part: int) -> str:
    return f"part-{part:06}.parquet"


def _rows(sampler: PartSampler, scorer: Scorer, guesses: bool, embeddings: bool) -> Generator[Rows, None, None]:
    """Yield each step's columns on the host, without the padding."""
    limit = scorer.task.max_bad_samples
    for inputs, features, logits in scorer.outputs_of(sampler, sampler.samples if limit is None else limit):
        batch, errors = inputs.batch, np.full(len(inputs.batch.ids), None)
        errors[(batch.ids >= 0) & (batch.weights == 0)] = batch.bad
        rows: Rows = {"ids": batch.ids, "labels": batch.labels, "errors": errors}
        if guesses:
            probabilities = logits.sigmoid() if scorer.task.card.loss == "sigmoid" else logits.softmax(1)
            top5 = probabilities.topk(min(5, logits.shape[1]))
            rows |= {"guesses": top5.indices.cpu().numpy(), "chances": top5.values.cpu().numpy()}
        if embeddings:
            rows["features"] = features.cpu().numpy()
        if sampler.spec.tokenizer:
            embedder = scorer.embedder()
            texts = embedder.tokens(inputs.tensors[TOKENS], inputs.tensors[TOKEN_MASK])
            rows["similarity"] = (embedder.images(features) * texts).sum(1).cpu().numpy()
            rows["has_caption"] = batch[TOKEN_MASK][:, 0]
        yield {name: column[batch.ids >= 0] for name, column in rows.items()}


def _table(dataset: Dataset, class_names: tuple[str, ...] | None, batches: list[Rows], naming: str | None) -> pa.Table:
    rows = {name: np.concatenate([batch[name] for batch in batches]) for name in batches[0]}
    errors = pa.array(rows["errors"], pa.string())
    failed = errors.is_valid().to_numpy(zero_copy_only=False)
    columns: dict[str, pa.Array] = {}
    if "guesses" in rows:
        labels = rows["labels"] if dataset.numbering else rows["labels"][:, :0]
        columns |= predictions.columns(class_names, labels, rows["guesses"], rows["chances"], failed)
    if dataset.labelled and not dataset.numbering:
        columns["label_names"] = predictions.label_names(dataset, rows["labels"])
    if "similarity" in rows:
        columns["similarity"] = pa.array(rows["similarity"], mask=failed | ~rows["has_caption"])
    if "features" in rows:
        values = np.where(failed[:, None], np.float32("nan"), rows["features"])  # Parquet has no null fixed-size list
        columns["embedding"] = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
    return predictions.named(dataset, rows["ids"], columns | {"error": errors}, naming)
