"""The pictures of what each `curate` stage has left out."""

import base64
from collections.abc import Sequence
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.jobs.output import curated, privacy, wording
from vitrail.jobs.report.charts import Picture
from vitrail.jobs.report.trials import StoredTrial

MOST_TRIALS = 4


class Curated(NamedTuple):
    """One trial's counts in words, and its pictures."""

    title: str
    counts: str
    pictures: Sequence[Picture]


def picture_files(trial: StoredTrial) -> dict[str, str]:
    """Return the locations of a trial's pictures by their titles."""
    stored = {file.rpartition("/")[2]: file for file in privacy.pictures(trial.folder)}
    names = {title: f"{curated.PICTURES}{name}.png" for name, title in curated.PICTURE_TITLES.items()}
    return {title: stored[name] for title, name in names.items() if name in stored}


def curated_views(trials: Sequence[StoredTrial], *, with_output: bool) -> list[Curated]:
    """Return the views of the first few finished `curate` trials."""
    finished = [trial for trial in trials if trial.facts["kind"] == "curate" and trial.status == "finished"]
    return [
        Curated(
            trial.title(with_output),
            wording.sentence(trial.metrics),
            [Picture(title, _data_url(file)) for title, file in picture_files(trial).items()],
        )
        for trial in finished[:MOST_TRIALS]
    ]


def _data_url(file: str) -> str:
    return "data:image/png;base64," + base64.b64encode(storage.read(file)).decode()
