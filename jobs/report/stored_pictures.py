"""The pictures that workers have drawn of a trial's results: what `curate` left out, and a regression's plots."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.jobs.output import curated, privacy, wording
from vitrail.jobs.report.charts import Picture
from vitrail.jobs.report.trials import StoredTrial

MOST_TRIALS = 4


class Pictured(NamedTuple):
    """One trial's results in words, and its pictures."""

    title: str
    results: str
    pictures: Sequence[Picture]


def picture_files(trial: StoredTrial) -> dict[str, str]:
    """Return the locations of a finished trial's pictures by their titles. A sweep's losers show none."""
    if trial.status != "finished" or trial.selected is False:
        return {}
    stored = {file.rpartition("/")[2]: file for file in privacy.pictures(trial.folder)}
    names = {title: f"{curated.PICTURES}{name}.png" for name, title in curated.PICTURE_TITLES.items()}
    regressed = [metric.removesuffix("/rmse") for metric in trial.metrics if metric.endswith("/rmse")]
    names |= {dataset: f"{privacy.PREDICTED}{dataset}.png" for dataset in regressed}
    return {title: stored[name] for title, name in names.items() if name in stored}


def views(trials: Sequence[StoredTrial], *, with_output: bool) -> list[Pictured]:
    """Return the views of the first few of these trials that have any pictures."""
    found: list[Pictured] = []
    for trial in trials:
        if len(found) < MOST_TRIALS and (files := picture_files(trial)):
            pictures = [Picture(title, data_url(file)) for title, file in files.items()]
            found.append(Pictured(trial.title(with_output), wording.sentence(trial.metrics), pictures))
    return found


def data_url(file: str) -> str:
    """Return a stored PNG as the source of an image in the page."""
    return "data:image/png;base64," + base64.b64encode(storage.read(file)).decode()
