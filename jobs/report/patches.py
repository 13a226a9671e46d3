"""The pictures of a network's patches that a trial drew before and after it trained."""

from collections.abc import Sequence
from typing import NamedTuple

from vitrail.jobs.output import privacy
from vitrail.jobs.report.charts import Picture
from vitrail.jobs.report.stored_pictures import data_url
from vitrail.jobs.report.trials import StoredTrial

MOST_TRIALS = 4


class BeforeAndAfter(NamedTuple):
    """One trial's pictures of its patches' principal components."""

    title: str
    pictures: Sequence[Picture]


def component_files(trial: StoredTrial) -> list[str]:
    """Return the locations of a trial's first and last pictures of patches. A sweep's losers show none."""
    if trial.selected is False:
        return []
    files = sorted(file for file in privacy.pictures(trial.folder) if _name(file).startswith(privacy.COMPONENTS))
    return files[:1] + files[1:][-1:]


def patch_views(trials: Sequence[StoredTrial], *, with_output: bool) -> list[BeforeAndAfter]:
    """Return the pictures of the first few trials that have any."""
    views: list[BeforeAndAfter] = []
    for trial in trials:
        if len(views) < MOST_TRIALS and (files := component_files(trial)):
            views.append(BeforeAndAfter(trial.title(with_output), [*map(_picture, files)]))
    return views


def _picture(file: str) -> Picture:
    step = int(_name(file).removeprefix(privacy.COMPONENTS).removesuffix(".png"))
    return Picture(f"After step {step:,}" if step else "Before training", data_url(file))


def _name(file: str) -> str:
    return file.rpartition("/")[2]
