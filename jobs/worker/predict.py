"""The `predict` stage on each worker: each image's row, in parts of Parquet."""

import re

import numpy as np
import pyarrow as pa
from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.worker import parts, predictions
from vitrail.jobs.worker.parts import Rows
from vitrail.jobs.worker.scoring import Scorer
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.loading.prefetch import Inputs


def remove_outdated_parts(folder: str, naming: str | None, score: str) -> None:
    """Remove the parts that were written for other image or class names than those that `naming` hashes.

    `score` is the location of the stage's record. If it still exists, it has been found outdated, and goes too.
    """
    files = [storage.join(folder, name) for name in storage.names(folder) if re.fullmatch(r"part-\d+\.parquet", name)]
    if files and (predictions.read_naming(files[0]) not in (None, naming) or storage.exists(score)):
        for part in reversed(files):  # the first shows that the rest are outdated, so it goes last
            storage.remove(part)
    if storage.exists(score):
        storage.remove(score)


def write_parts(
    folder: str,
    dataset: Dataset,
    scorer: Scorer,
    naming: str | None,
    *,
    guesses: bool,
    embeddings: bool,
    probabilities: bool,
) -> dict[str, float]:
    """Write the missing parts. Return how many rows the folder has, and how many are of undecodable images."""
    card, world, spec = scorer.task.card, scorer.context.world, parts.spec_for(scorer, dataset)

    def rows_of(inputs: Inputs, features: Tensor, logits: Tensor) -> Rows:
        batch, errors = inputs.batch, np.full(len(inputs.batch.ids), None)
        errors[(batch.ids >= 0) & (batch.weights == 0)] = batch.bad
        rows: Rows = {"ids": batch.ids, "labels": batch.labels, "errors": errors}
        if card.regresses:
            rows["prediction"] = logits.cpu().numpy()
        if guesses:
            chances = logits.sigmoid() if card.loss == "sigmoid" else logits.softmax(1)
            top5 = chances.topk(min(5, logits.shape[1]))
            rows |= {"guesses": top5.indices.cpu().numpy(), "chances": top5.values.cpu().numpy()}
            if probabilities:
                rows["probabilities"] = chances.cpu().numpy()
            if card.thresholds:
                rows["predicted"] = (chances > chances.new_tensor(card.thresholds)).cpu().numpy()
        if embeddings:
            rows["embedding"] = features.cpu().numpy()
        if spec.tokenizer:
            rows["similarity"] = parts.similarities(scorer, inputs, features)
        return rows

    def write(location: str, rows: Rows) -> None:
        predictions.write(location, _table(dataset, card.class_names, rows, naming))

    parts.fill_parts(scorer, dataset, spec, folder, "parquet", rows_of, write)
    own_rows = own_undecodable = 0
    for part in range(world.rank, parts.part_count(dataset), world.size):
        part_rows, part_undecodable = predictions.count_rows(storage.join(folder, parts.part_name(part, "parquet")))
        own_rows += part_rows
        own_undecodable += part_undecodable
    written, undecodable = world.all_reduce([own_rows, own_undecodable])
    return {"count": int(written), "undecodable": int(undecodable)}


def _table(dataset: Dataset, class_names: tuple[str, ...] | None, rows: Rows, naming: str | None) -> pa.Table:
    errors = pa.array(rows["errors"], pa.string())
    failed = errors.is_valid().to_numpy(zero_copy_only=False)
    columns: dict[str, pa.Array] = {}
    if "guesses" in rows:
        labels = rows["labels"] if dataset.numbering else rows["labels"][:, :0]
        columns |= predictions.columns(class_names, labels, rows["guesses"], rows["chances"], failed)
    if "prediction" in rows:
        if dataset.targets:
            columns["target"] = predictions.numbers(dataset.targets.of(rows["ids"]))
        columns["prediction"] = predictions.numbers(rows["prediction"], failed)
    if dataset.labelled and not dataset.numbering:
        columns["label_names"] = predictions.label_names(dataset, rows["labels"])
    if "similarity" in rows:
        columns["similarity"] = pa.array(rows["similarity"], mask=np.isnan(rows["similarity"]))
    if "predicted" in rows:
        classes = [np.flatnonzero(row) for row in rows["predicted"]]
        columns["predicted"] = pa.array(classes, pa.list_(pa.int64()), mask=failed)
    for name in ("probabilities", "embedding"):
        if name in rows:
            columns[name] = predictions.vectors(rows[name], failed)
    return predictions.named(dataset, rows["ids"], columns | {"error": errors}, naming)
