"""A `wsd` run equals a longer one until its cooldown, so the longer one starts with its checkpoint and curve."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Sequence
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.driver.identity import Identity
from vitrail.jobs.output import journal
from vitrail.model.training import checkpoint_store
from vitrail.model.training.checkpoint_store import Commit
from vitrail.model.weights.checksum import Damaged

ENDING = {"steps", "optimizer.cooldown_steps", "optimizer.end_lr"}  # the keys that act only from the cooldown on
BY_LENGTH = {"optimizer.warmup_steps", "keep_best_on.every"}  # those whose defaults follow `steps`

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class EarlierRun:
    """Another folder of the stage, as a trial sees it."""

    folder: str
    identity: Identity
    changes: dict[str, tuple[Any, Any]]  # from its settings to the trial's
    busy: bool  # this command may train in it


def begins_alike(identity: Identity, changed: Collection[str]) -> bool:
    """Return whether this is a `wsd` run and the `changed` keys act only from its cooldown on."""
    return "optimizer.cooldown_steps" in identity and set(changed) <= ENDING


def takes_over(identity: Identity, folder: str, other: Identity) -> bool:
    """Return whether a run can use all that the like run in `folder` has done, apart from that run's cooldown."""
    commit = _latest(folder, _cooldown_after(other))
    return commit is None or commit.step <= _cooldown_after(identity)


def start(
    folder: str, identity: Identity, others: Sequence[EarlierRun], warn: Callable[[str], None] | None = None
) -> tuple[str, Commit] | None:
    """Return the folder and the furthest checkpoint that this run could go on from, if that beats its own latest."""
    candidates = []
    for other in others:
        if not begins_alike(identity, other.changes):
            continue
        commit = _latest(other.folder, min(_cooldown_after(identity), _cooldown_after(other.identity)), warn)
        if commit and (not other.busy or commit.step == _cooldown_after(other.identity)):  # any other may be pruned
            candidates.append((other.folder, commit))
    if not candidates:
        return None
    source, furthest = max(candidates, key=lambda candidate: candidate[1].step)
    own = _latest(folder)
    if own and own.step >= furthest.step:
        return None
    return source, furthest


def extend(title: str, folder: str, identity: Identity, others: Sequence[EarlierRun]) -> int | None:
    """Copy the checkpoint that `start` picks into `folder`, and return its step, or None if there is none.

    Warn if only a default that follows the run's length prevents it.
    """

    def warn(message: str) -> None:
        logger.warning("%s: %s", title, message)

    while starting_point := start(folder, identity, others, warn):
        source, commit = starting_point
        try:
            checkpoint_store.verify(commit)
        except Damaged as damage:
            checkpoint_store.note_damage(commit.location, damage)  # the next round names it, and passes it over
            continue
        logger.info("%s: going on from step %d of %s.", title, commit.step, source)
        _copy(source, commit, folder)
        return commit.step
    if not others or journal.segments(folder):
        return None
    for other in others:
        keys = other.changes.keys() - ENDING
        if "steps" in other.changes and keys and keys <= BY_LENGTH:
            message = "%s: starting from step 1, and not from %s, because %s was %s there and is %s here."
            logger.warning(message, title, other.folder, min(keys), *other.changes[min(keys)])
            break
    return None


def _copy(source: str, commit: Commit, folder: str) -> None:
    """Give a folder what training to that step would leave. The checkpoint vouches for the rest, so it is last."""
    logged, records = journal.history(folder), []
    for segment in journal.segments(source):
        for record in journal.read_segment(segment):
            missing = {name: value for name, value in record.metrics.items() if record.step not in logged.get(name, ())}
            if missing and record.step <= commit.step:
                records.append(dataclasses.replace(record, metrics=missing))
    if records:
        journal.write_segment(folder, records)
    if storage.exists(picture := storage.join(source, "batch.png")):
        storage.copy(picture, storage.join(folder, "batch.png"))
    checkpoint_store.copy(commit, storage.join(folder, "checkpoints"))


def _cooldown_after(identity: Identity) -> int:
    return int(identity["steps"] - identity["optimizer.cooldown_steps"])


def _latest(folder: str, upto: int | None = None, warn: Callable[[str], None] | None = None) -> Commit | None:
    return checkpoint_store.latest(storage.join(folder, "checkpoints"), upto, warn)
