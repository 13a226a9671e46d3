"""`trial.json`: what a trial is. The driver writes it; MLflow's mirror and reports read it."""

from collections.abc import Mapping
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import journal

FORMAT = 1
FILE = "trial.json"


def exists(folder: str) -> bool:
    """Return whether the folder has a `trial.json`."""
    return storage.exists(storage.join(folder, FILE))


def read(folder: str) -> dict[str, Any]:
    """Return the content of a folder's `trial.json`."""
    return storage.read_json(storage.join(folder, FILE), FORMAT)


def write(folder: str, content: dict[str, Any]) -> None:
    """Replace a folder's `trial.json` with `content`."""
    storage.write_json(storage.join(folder, FILE), FORMAT, content)


def as_run(facts: dict[str, Any], entry: Mapping[str, Any], folder: str) -> dict[str, Any]:
    """Return a trial's facts with the steps that it took, and their cost, in place of those that were planned.

    `entry` is its part of the summary. `patience` may have ended its training early, and so may a failure or a stop.
    """
    last_step = entry.get("last_step")
    if last_step is None and entry["status"] != "finished" and facts["steps"]:
        last_step = journal.last_step(folder)
    if last_step is None or not facts["steps"]:
        return facts
    return facts | {key: facts[key] * last_step // facts["steps"] for key in ("steps", "images_seen", "flops")}
