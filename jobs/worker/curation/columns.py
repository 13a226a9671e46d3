"""The columns that the workers work out for each image from its embedding: its cluster, and its label's score."""

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor

from vitrail.cluster import storage
from vitrail.jobs.worker.curation.pool import UNDECODABLE, Pool, selected
from vitrail.jobs.worker.curation.shared_work import SharedWork
from vitrail.jobs.worker.parts import Rows
from vitrail.model.curation import balance, labels
from vitrail.model.curation.vectors import SAMPLES_A_CENTROID, kmeans, nearest_centroids
from vitrail.pipeline.rng import key, scramble

_LOGITS_AT_ONCE = 2**23
_NOISE_SAMPLE = 20_000  # images


def summarise(pool: Pool, work: SharedWork) -> str:
    """Store whether each image `decodes`, and its `similarity`, apart from the embeddings. Return the folder."""

    def summary(block: int) -> list[Rows]:
        rows = pool.read(block)
        return [{"decodes": rows["quality"] != UNDECODABLE, "similarity": rows["similarity"]}]

    folder = storage.join(pool.folder, "summary")
    work.fill("reading the embeddings", folder, pool.data_blocks, summary)
    return folder


def cluster(pool: Pool, work: SharedWork) -> str:
    """Store each image's `fine` cluster and its coarse `cluster`. Return the folder."""
    folder, device = storage.join(pool.folder, "clusters"), work.context.world.device
    if not work.missing(folder, pool.data_blocks):
        return folder
    fine_count, coarse_count = balance.cluster_counts(pool.size)
    sample = pool.sample(work, fine_count * SAMPLES_A_CENTROID)["embedding"]
    centroids = kmeans(torch.from_numpy(sample).to(device), fine_count)
    coarse_of = nearest_centroids(centroids, kmeans(centroids, coarse_count))[:, 0]

    def assign(block: int) -> list[Rows]:
        fine = nearest_centroids(torch.from_numpy(pool.read(block)["embedding"]).to(device), centroids)[:, 0]
        return [{"fine": fine.short().cpu().numpy(), "cluster": coarse_of[fine].short().cpu().numpy()}]

    work.fill("clustering", folder, pool.data_blocks, assign)
    return folder


def score_labels(pool: Pool, work: SharedWork) -> str:
    """Store each image's `label_score` and `suggested_label`. Return the folder."""
    folder = storage.join(pool.folder, "labels")
    if not work.missing(folder, pool.data_blocks):
        return folder
    at_once = max(1, _LOGITS_AT_ONCE // pool.data.classes)
    sample = pool.sample(work, min(_NOISE_SAMPLE, at_once))
    classifier = labels.OutOfFold(_sums(pool, work, sample["embedding"].shape[1]))
    _, embeddings, classes, folds = _labelled(pool, sample)
    noise = labels.Noise.fit(classifier.logits(embeddings, folds), classes)

    def judge(block: int) -> list[Rows]:
        rows = pool.read(block)
        scores, suggested = np.full(len(rows["row"]), np.nan, np.float32), np.full(len(rows["row"]), -1, np.int32)
        for start in range(0, len(scores), at_once):
            places, embeddings, classes, folds = _labelled(
                pool, selected(rows, np.arange(len(scores))[start:][:at_once])
            )
            logits = classifier.logits(embeddings, folds)
            scores[start + places], suggested[start + places] = noise.judge(logits, classes), logits.argmax(1)
        scores.view(np.uint32)[:] &= 0xFFFFFC00  # four digits stay, so that the threads' rounding does not show
        return [{"label_score": scores, "suggested_label": np.where(np.isnan(scores), np.int32(-1), suggested)}]

    work.fill("judging the labels", folder, pool.data_blocks, judge)
    return folder


def _sums(pool: Pool, work: SharedWork, width: int) -> labels.Sums:
    sums = labels.Sums.zeros(pool.data.classes, width)
    work.each("learning the classes", range(pool.data_blocks), lambda at: sums.add(*_labelled(pool, pool.read(at))[1:]))
    for tensor in vars(sums).values():
        dist.all_reduce(tensor, group=work.context.world.host_group)
    return sums


def _labelled(pool: Pool, rows: Rows) -> tuple[NDArray[np.intp], Tensor, Tensor, Tensor]:
    """Return the places of the rows that decode and have a label, with their embeddings, labels and folds."""
    ids = pool.data.ids(rows["row"])
    classes = pool.data.labels(ids)[:, 0].astype(np.int64)
    places = np.flatnonzero((classes >= 0) & (rows["quality"] != UNDECODABLE))
    # Files with the same bytes share a fold, so that a copy cannot vouch for its own label.
    folds = (scramble(pool.data.index.fingerprints(ids) + key("fold")) % np.uint64(labels.FOLDS)).astype(np.int64)
    embeddings = torch.from_numpy(rows["embedding"][places])
    return places, embeddings, torch.from_numpy(classes[places]), torch.from_numpy(folds[places])
