"""A stage's `sweep`, as the settings of each of its trials."""

import itertools
import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from vitrail.errors import UserError

MAX_TRIALS = 1000  # in one stage
MAX_JOB_TRIALS, MAX_JOB_VALUES = 10_000, 2_000_000  # each trial has a copy of its stage's values
_FIXED = ("kind", "sweep", "select")


def combinations(sweep: Any, where: str) -> list[dict[str, Any]]:
    """Return every combination of a sweep's axes. An axis is a key, or keys joined by commas that vary together."""
    if not isinstance(sweep, dict):
        raise UserError(f"{where} must map keys to lists of values, such as {{optimizer.lr: [0.01, 0.03]}}.")
    axes = [_axis(keys, values, where) for keys, values in sweep.items()]
    swept = [key for axis in axes for key in axis[0]]
    for key in swept:
        if key in _FIXED:
            raise UserError(f"{where}: `{key}` cannot be swept.")
        if swept.count(key) > 1:
            raise UserError(f"{where}: `{key}` is swept twice.")
    check_count(math.prod(len(axis) for axis in axes), where)
    return [{key: value for point in points for key, value in point.items()} for points in itertools.product(*axes)]


def check_count(trials: int, where: str) -> None:
    """Raise `UserError` if a stage has more than `MAX_TRIALS` trials."""
    if trials > MAX_TRIALS:
        raise UserError(f"{where} makes {trials:,} trials; the limit for a stage is {MAX_TRIALS:,}.")


def check_total(stages: Mapping[str, Mapping[str, Any]]) -> None:
    """Raise `UserError` if a job's sweeps would make too many trials or values, before any trial is made."""
    trials = values = 0
    for name, stage in stages.items():
        swept = combinations(stage.get("sweep") or {}, f"stages.{name}.sweep")
        fixed = _count_values({key: value for key, value in stage.items() if key != "sweep"})
        for combination in swept:
            trials, values = trials + 1, values + fixed + _count_values(combination)
            if trials > MAX_JOB_TRIALS or values > MAX_JOB_VALUES:
                raise UserError(
                    f"stages.{name} takes the job past the limit of {MAX_JOB_TRIALS:,} trials, or of "
                    f"{MAX_JOB_VALUES:,} values in all its trials. Split it into several jobs."
                )


def _count_values(value: Any) -> int:
    if isinstance(value, dict):
        return 1 + sum(map(_count_values, value.values()))
    if isinstance(value, list):
        return 1 + sum(map(_count_values, value))
    return 1


def _axis(joined: str, values: Any, where: str) -> list[dict[str, Any]]:
    keys = [key.strip() for key in joined.split(",")]
    if not isinstance(values, list) or not values:
        raise UserError(f"{where}: `{joined}` needs a list of values.")
    rows = values if len(keys) > 1 else [[value] for value in values]
    for i, row in enumerate(rows):
        if not isinstance(row, list) or len(row) != len(keys):
            raise UserError(f"{where}: each entry of `{joined}` must be a list of {len(keys)} values, not {row}.")
        if i < MAX_TRIALS and row in rows[:i]:
            raise UserError(f"{where}: `{joined}` lists {values[i]} twice.")
    return [dict(zip(keys, row, strict=True)) for row in rows]


def brief(swept: Mapping[str, Any], rivals: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the swept values for a label: a model given with its sizes goes by name, unless a rival has that name."""

    def name(value: Any) -> Any:
        return value.get("name", value) if isinstance(value, Mapping) else value

    def is_unique(key: str) -> bool:
        return all(rival.get(key) == swept[key] or name(rival.get(key)) != name(swept[key]) for rival in rivals)

    return {key: name(value) if name(value) != value and is_unique(key) else value for key, value in swept.items()}


def label(settings: Mapping[str, Any]) -> str:
    """Return a trial's name, such as `model=ViT-B/16, optimizer.lr=0.01`."""
    return ", ".join(
        f"{key}={value if isinstance(value, str) else json.dumps(value)}" for key, value in settings.items()
    )
