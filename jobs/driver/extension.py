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
    return "optimizer.cooldown_steps" in identity and set(changed) <= ENDING


def takes_over(identity: Identity, folder: str, other: Identity) -> bool:
    """Whether a run can use all that one which begins alike has done, but for its cooldown."""
    commit = _latest(folder, _cooldown_after(other))
    return commit is None or commit.step <= _cooldown_after(identity)


def start(
    folder: str, identity: Identity, others: Sequence[EarlierRun], warn: Callable[[str], None] | None = None
) -> tuple[str, Commit] | None:
    """The run that begins alike and has the furthest checkpoint of use, and that checkpoint, if it beats our own."""
    found = []
    for other in (other for other in others if begins_alike(identity, other.changes)):
        commit = _latest(other.folder, min(_cooldown_after(identity), _cooldown_after(other.identity)), warn)
        if commit and (not other.busy or commit.step == _cooldown_after(other.identity)):  # any other may be pruned
            found.append((other.folder, commit))
    best = max(found, key=lambda each: each[1].step, default=None)
    return best if best and not ((own := _latest(folder)) and own.step >= best[1].step) else None


def extend(title: str, folder: str, identity: Identity, others: Sequence[EarlierRun]) -> int | None:
    """Bring a folder as far as another run takes it, and return that step. Say so if only a default prevents it."""

    def warn(message: str) -> None:
        logger.warning("%s: %s", title, message)

    while found := start(folder, identity, others, warn):
        source, commit = found
        try:
            checkpoint_store.verify(commit)
        except Damaged as damage:
            checkpoint_store.note_damage(commit.location, damage)  # the next round names it, and passes it over
            continue
        logger.info("%s: going on from step %d of %s.", title, commit.step, source)
        _copy(source, commit, folder)
        return commit.step
    for other in others if others and not journal.segments(folder) else ():
        if "steps" in other.changes and (keys := other.changes.keys() - ENDING) and keys <= BY_LENGTH:
            message = "%s: starting from step 1, and not from %s, because %s was %s there and is %s here."
            logger.warning(message, title, other.folder, min(keys), *other.changes[min(keys)])
            break
    return None


def _copy(source: str, commit: Commit, folder: str) -> None:
    """Give a folder what training to that step would leave. The checkpoint vouches for the rest, so it is last."""
    logged, records = journal.history(folder), []
    for record in (record for segment in journal.segments(source) for record in journal.read_segment(segment)):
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
