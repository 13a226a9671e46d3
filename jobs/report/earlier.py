"""The trials of an output's earlier runs, each beside the current trial that took its place."""

import time
from collections.abc import Sequence
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import wording
from vitrail.jobs.output.history import TrialRecord
from vitrail.jobs.report.naming import grouped, text
from vitrail.jobs.report.tables import Cell, Table
from vitrail.jobs.report.trials import INCIDENTAL_KEYS
from vitrail.jobs.settings.document import flattened


def started(trial: TrialRecord) -> str:
    """Return when a trial began."""
    return as_date(trial.facts.get("started") or trial.facts["created"])


def as_date(seconds: float) -> str:
    """Return a time since 1970 as a date and a time of day, in this machine's zone."""
    return time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(seconds))


def differences(trial: TrialRecord, trials: Sequence[TrialRecord]) -> list[str]:
    """Return how an earlier trial differs from its stage's current one, as in `epochs=5 (now 10)`."""
    current = [other for other in trials if other.current and other.stage == trial.stage]
    if trial.current or not current:
        return []
    counterpart = max(current, key=lambda other: (other.facts["label"] == trial.facts["label"], other.selected))
    then, now = _settings(trial), _settings(counterpart)
    keys = [key for key in then if key in now and then[key] != now[key]]
    keys += [key for key in {**then, **now} if (key in then) != (key in now) and (then.get(key) or now.get(key))]
    return [storage.redact(f"{key}={text(then.get(key))} (now {text(now.get(key))})") for key in keys]


def described(trial: TrialRecord, trials: Sequence[TrialRecord]) -> str:
    """Return a trial's place in its sweep and its `differences`, as one line."""
    changes, label = differences(trial, trials), trial.facts["label"]
    is_label_repeated = any(change.startswith(f"{label} (") for change in changes)
    return ", ".join(changes if is_label_repeated or not label else [label, *changes])


def _settings(trial: TrialRecord) -> dict[str, Any]:
    """Return the settings, the weights and the data that decide a trial's result, by dotted key."""
    facts = trial.facts
    settings = {key: value for key, value in facts["settings"].items() if key not in INCIDENTAL_KEYS - {"seed"}}
    if isinstance(train := settings.get("train"), dict) and not any(train.values()):
        settings["train"] = " + ".join(train)
    data = {f"the data of {name}": digest[:8] for name, digest in facts["data"].items() if name in (train or ())}
    source = (facts.get("source") or "").removeprefix("stages/") or None
    return flattened(settings) | {"from": source, "training images": facts["train_samples"]} | data


def earlier_tables(trials: Sequence[TrialRecord], output_title: str) -> list[Table]:
    """Return a table for each stage that has earlier trials: the current ones first, and then the newest."""
    tables = []
    for stage in grouped(trials, lambda trial: trial.stage):
        earlier = [trial for trial in stage if not trial.current][::-1]
        current = [trial for trial in stage if trial.selected] or [trial for trial in stage if trial.current]
        rows = [
            [
                Cell(trial.name, "current" if trial.current else "", "name best" if trial.current else "name"),
                Cell(started(trial)),
                Cell(wording.brief(trial.metrics) or trial.status, style="prose"),
                Cell(described(trial, trials), style="prose"),
            ]
            for trial in [*current, *earlier]
        ]
        if earlier:
            head = [Cell(name) for name in ("Trial", "Started", "Result", "Settings that differ")]
            tables.append(Table(head, rows, f"{output_title}{stage[0].stage}"))
    return tables
