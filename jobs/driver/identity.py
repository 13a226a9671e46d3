"""What decides a trial's result. Workers, strategy, micro-batches, cadences, `eval` and locations are no part of it.

An identity is flat, and a key that is missing counts as null. The first release's settings are in it as that release
wrote them. Any later one joins it when it is off its default, unless it is marked INCIDENTAL: so an old stage keeps its
identity, and a new setting cannot be forgotten.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from vitrail.cluster import fields
from vitrail.jobs.settings.document import flattened
from vitrail.jobs.stages.stage import Stage
from vitrail.jobs.task import Task

Identity = dict[str, Any]

# Keys that an identity holds by what they lead to, and not as they were given.
_WORKED_OUT = re.compile(
    r"(from|model|pool|objective|train|seed|resolution|epochs|head_bias|dropout|stochastic_depth|optimizer"
    r"|augment\.(randaugment|crop_area|interpolation))\b"
)


def identify(stage: Stage, task: Task) -> Identity:
    """The task's source must be filled in, if it has one."""
    model = task.card.architecture.to_dict() | {"classes": task.card.architecture.classes or 1}  # no head counts as 1
    settings = {
        "kind": stage.kind,
        "from": task.source and task.source.digest,
        "resolution": model.pop("resolution"),
        "model": model | {"mean": task.card.mean, "std": task.card.std},
        "precision": task.execution.precision,
        "loss": task.objective.name,
    }
    later = {key: value for key, value in _off_default(stage) if not _WORKED_OUT.match(key)}
    identity: Identity = json.loads(json.dumps(later | flattened(settings | stage.identity(task))))
    return identity


def differences(old: Identity, new: Identity) -> dict[str, tuple[Any, Any]]:
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _off_default(settings: Any, default: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, field, marks in fields.keys(settings):
        value, usual = getattr(settings, field.name), getattr(default, field.name, field.default)
        if fields.INCIDENTAL in marks or value == usual:
            continue
        if dataclasses.is_dataclass(value):
            yield from _off_default(value, usual, f"{prefix}{key}.")
        if not dataclasses.is_dataclass(usual):
            yield prefix + key, dataclasses.is_dataclass(value) or value
