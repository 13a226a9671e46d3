"""A `wsd` run equals a longer one until its cooldown, so the longer one starts with its checkpoint and curve."""

import dataclasses
from collections.abc import Collection, Mapping

from vitrail.cluster import storage
from vitrail.jobs.driver.identity import Identity
from vitrail.jobs.output import journal
from vitrail.model.training import checkpoint_store
from vitrail.model.training.checkpoint_store import Commit

ENDING = {"steps", "optimizer.cooldown_steps", "optimizer.end_lr"}  # the keys that act only from the cooldown on
BY_LENGTH = {"optimizer.warmup_steps", "keep_best_on.every"}  # those whose defaults follow `steps`


def begins_alike(identity: Identity, changed: Collection[str]) -> bool:
    return "optimizer.cooldown_steps" in identity and set(changed) <= ENDING


def takes_over(identity: Identity, folder: str, other: Identity) -> bool:
    """Whether a run can use all that one which begins alike has done, but for its cooldown."""
    commit = _latest(folder, _cooldown_after(other))
    return commit is None or commit.step <= _cooldown_after(identity)


def start(
    folder: str, identity: Identity, others: Mapping[str, Identity], busy: Collection[str]
) -> tuple[str, int] | None:
    """Which of the runs that begin alike has the furthest checkpoint of use, and its step, if that beats our own."""
    own, found = _latest(folder), {}
    for other, theirs in others.items():
        commit = _latest(other, min(_cooldown_after(identity), _cooldown_after(theirs)))
        if commit and (other not in busy or commit.step == _cooldown_after(theirs)):  # any other may be pruned
            found[other] = commit.step
    best = max(found.items(), key=lambda each: each[1], default=None)
    return best if best and best[1] > (own.step if own else 0) else None


def copy_start(source: str, step: int, folder: str) -> None:
    """Give a folder what training to that step would leave. The checkpoint vouches for the rest, so it is last."""
    logged, records = journal.history(folder), []
    for record in (record for segment in journal.segments(source) for record in journal.read_segment(segment)):
        missing = {name: value for name, value in record.metrics.items() if record.step not in logged.get(name, ())}
        if missing and record.step <= step:
            records.append(dataclasses.replace(record, metrics=missing))
    if records:
        journal.write_segment(folder, records)
    if storage.exists(picture := storage.join(source, "batch.png")):
        storage.copy(picture, storage.join(folder, "batch.png"))
    commit = _latest(source, step)
    assert commit
    checkpoint_store.copy(commit, storage.join(folder, "checkpoints"))


def _cooldown_after(identity: Identity) -> int:
    return int(identity["steps"] - identity["optimizer.cooldown_steps"])


def _latest(folder: str, upto: int | None = None) -> Commit | None:
    return checkpoint_store.latest(storage.join(folder, "checkpoints"), upto)
