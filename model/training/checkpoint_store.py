"""Which checkpoints in a folder are complete. A checkpoint is committed by a marker, written last."""

import re
import uuid
from dataclasses import dataclass

from vitrail.cluster import storage

FORMAT = 1
MARKER = "committed.json"


@dataclass(frozen=True)
class Commit:
    location: str
    step: int
    counters: dict[str, float]  # running totals of the loop, such as bad samples


def new_location(folder: str, step: int) -> str:
    """A name of its own for each write: workers that outlive their driver must not share files with the new ones."""
    return storage.join(folder, f"step-{step:09d}-{uuid.uuid4().hex[:8]}")


def commit(location: str, step: int, counters: dict[str, float]) -> None:
    storage.write_json(storage.join(location, MARKER), FORMAT, {"step": step, "counters": counters})


def latest(folder: str, upto: int | None = None) -> Commit | None:
    for step, location in _newest_first(folder):
        if (upto is None or step <= upto) and storage.exists(marker := storage.join(location, MARKER)):
            content = storage.read_json(marker, FORMAT)
            return Commit(location, content["step"], content["counters"])
    return None


def copy(commit: Commit, folder: str) -> None:
    (fs, path), location = storage.filesystem(commit.location), new_location(folder, commit.step)
    names = [file.rpartition("/")[2] for file in storage.retry(commit.location, lambda: fs.find(path))]
    for name in sorted(names, key=lambda name: name == MARKER):
        storage.copy(storage.join(commit.location, name), storage.join(location, name))


def prune(folder: str, keep: int, upto: int, spared: int | None = None) -> None:
    """Of the checkpoints up to a step, keep the newest `keep` that are complete, and the one of step `spared`."""
    for step, location in _newest_first(folder):
        marker = storage.join(location, MARKER)
        if step > upto or (step == spared and storage.exists(marker)):
            continue
        if keep and storage.exists(marker):
            keep -= 1
        else:
            storage.remove(marker)  # first, so that a kill leaves nothing that looks complete
            storage.remove(location)


def _newest_first(folder: str) -> list[tuple[int, str]]:
    matches = (re.fullmatch(r"step-(\d+)-\w+", name) for name in storage.names(folder))
    return sorted(((int(match[1]), storage.join(folder, match[0])) for match in matches if match), reverse=True)
