"""Who may read the copies of a dataset's images that a trial leaves in its folder."""

from collections.abc import Iterable

from vitrail.cluster import storage
from vitrail.jobs.output import breakdown
from vitrail.pipeline.dataset import Dataset

BATCH_PICTURE, PICTURES = "batch.png", "pictures"


def readers_of(datasets: Iterable[Dataset], copy: str) -> storage.Readers:
    """Return who may read every shard of `datasets`, and so may see their images at or below `copy`."""
    indexes = {dataset.index for dataset in datasets}
    return storage.readers_of((index.shard_url(n) for index in indexes for n in range(index.shard_count)), copy)


def pictures(folder: str) -> list[str]:
    """Return the locations of the pictures that a trial's objective has drawn."""
    names = storage.names(place := storage.join(folder, PICTURES))
    return [storage.join(place, name) for name in names if name.endswith(".png")]


def image_copies(folder: str) -> list[str]:
    """Return the files in a trial's folder that hold images."""
    batch, breakdowns = storage.join(folder, BATCH_PICTURE), storage.join(folder, breakdown.FOLDER)
    files = [batch] if storage.exists(batch) else []
    return files + pictures(folder) + [storage.join(breakdowns, name) for name in storage.names(breakdowns)]


def restrict_copies(folder: str, datasets: Iterable[Dataset]) -> None:
    """Close a trial's copies to those who cannot read its data, which may have become private since they were made."""
    if not storage.is_remote(folder) and (files := image_copies(folder)):
        readers = readers_of(datasets, folder)
        for file in files:
            storage.restrict(file, readers)
