"""Who may read the copies of a dataset's images that a trial leaves in its folder."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import breakdown, trial_file
from vitrail.pipeline.dataset import Dataset

BATCH_PICTURE, PICTURES = "batch.png", "pictures"
COMPONENTS = "components-"  # starts the names of the pictures of patches; the step follows
PREDICTED = "predicted-"  # starts the names of the plots of a regression; the dataset follows


def readers_of(datasets: Iterable[Dataset], copy: str) -> storage.Readers:
    """Return who may read every shard of `datasets`, and so may see their images at or below `copy`."""
    indexes = {dataset.index for dataset in datasets}
    return storage.readers_of((index.shard_url(n) for index in indexes for n in range(index.shard_count)), copy)


def pictures(folder: str) -> list[str]:
    """Return the locations of the pictures that a trial's objective has drawn."""
    place = storage.join(folder, PICTURES)
    names = storage.names(place)
    return [storage.join(place, name) for name in names if name.endswith(".png")]


def image_copies(folder: str) -> list[str]:
    """Return the files in a trial's folder that hold images."""
    batch, breakdowns = storage.join(folder, BATCH_PICTURE), storage.join(folder, breakdown.FOLDER)
    files = [batch] if storage.exists(batch) else []
    return files + pictures(folder) + [storage.join(breakdowns, name) for name in storage.names(breakdowns)]


def restrict_copies(stage_folder: str, datasets: Iterable[Dataset]) -> None:
    """Close all the copies in a stage's trials to those who cannot read its data, which may since have been closed."""
    if storage.is_remote(stage_folder):
        return
    trials = [storage.join(stage_folder, name) for name in storage.names(stage_folder)]
    if files := [file for trial in trials if trial_file.exists(trial) for file in image_copies(trial)]:
        readers = readers_of(datasets, stage_folder)
        for file in files:
            storage.restrict(file, readers)


def sources_in(job: Mapping[str, Any]) -> list[str]:
    """Return the files and folders that a saved job's images come from. A pattern stands for its folder."""
    parts: list[str] = []
    for dataset in job.get("datasets", {}).values():
        for location in (*dataset.get("shards", ()), dataset.get("images")):
            if location:
                parts += location.split("::")
    return [part if os.path.exists(part) else re.sub(r"/[^/]*[*?\[{].*", "", part) for part in parts]
