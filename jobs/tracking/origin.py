"""Tells an output that was moved, which keeps its MLflow runs, from a copy, which must not write to the original's."""

import hashlib
import os
import socket
from collections.abc import Mapping

from vitrail.cluster import storage
from vitrail.errors import RunError, UserError
from vitrail.jobs.output import summary
from vitrail.jobs.tracking.client import short_text

_OUTPUT_TAG, _HOST_TAG = "vitrail.output", "vitrail.host"
_SECONDS = 20  # for a store that this job does not need otherwise


def tags(output: str) -> dict[str, str]:
    """Return the tags that say where the job's output lies."""
    return {_OUTPUT_TAG: short_text(output), _HOST_TAG: socket.gethostname()}


def original_of(output: str, job: str, held: Mapping[str, str]) -> str | None:
    """Return the other output that the run with the tags `held` belongs to, unless it is known to be gone."""
    other = held.get(_OUTPUT_TAG)
    if other is None or other == short_text(output):
        return None
    try:
        with storage.patience(_SECONDS):
            is_there = storage.exists(storage.join(other, summary.FILE))
        if not is_there:
            is_in_sight = storage.is_remote(other) or held.get(_HOST_TAG) in (None, socket.gethostname())
            return None if is_in_sight else other
        is_another = not _is_same_folder(output, other) and summary.Summary.open(other).snapshot()["id"] == job
    except (OSError, UserError, RunError):
        return other
    return other if is_another else None


def id_of_copy(output: str, job: str) -> str:
    """Return the job id for a copied output.

    It is not random, so that a copy whose driver died before noting it finds its runs again.
    """
    return hashlib.sha256(f"{job}\n{output}".encode()).hexdigest()[:32]


def _is_same_folder(one: str, other: str) -> bool:
    if storage.is_remote(one) or storage.is_remote(other):
        return storage.filesystem(one) == storage.filesystem(other)
    return os.path.samefile(one, other)
