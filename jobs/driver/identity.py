"""A trial's identity: the settings and data that decide its result.

Workers, strategy, micro-batches, cadences, `eval` and locations are no part of it.

An identity is flat, and a key that is missing counts as null. A stage's `identity` gives the values that are worked
out. Any other setting joins it when it is off its default, unless it is marked INCIDENTAL: so a new setting leaves
stored identities as they are, and cannot be forgotten. A default that may change must therefore be worked out.
"""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from vitrail import job_keys
from vitrail.jobs.settings.document import flattened
from vitrail.jobs.stages.stage import Stage
from vitrail.jobs.task import Task
from vitrail.model.families import FAMILIES
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.weights.card import Card

Identity = dict[str, Any]

DEFAULTS = 2  # the version of the defaults, which each trial's record gives; a record without it has version 1

# Keys that an identity holds by what they lead to, and not as they were given.
_WORKED_OUT = re.compile(
    r"(from|model|pool|objective|train|seed|resolution|epochs|head_bias|dropout|stochastic_depth|optimizer"
    r"|augment\.(randaugment|crop_area|interpolation|color_jitter|grey|blur|solarise))\b"
)


def identify(stage: Stage, task: Task) -> Identity:
    """Return a trial's identity. It is complete only once all the weights that the task takes are filled in."""
    model = task.card.architecture.to_dict() | {"classes": task.card.architecture.classes or 1}  # no head counts as 1
    settings = {
        "kind": stage.kind,
        "from": task.source.digest if task.source else None,
        "resolution": model.pop("resolution"),
        "model": model | {"mean": task.card.mean, "std": task.card.std},
        "precision": task.execution.precision,
        "loss": task.loss_fn.name,
    }
    if task.source and not task.training and task.source.card.thresholds:  # they are no part of the tensors
        settings["thresholds"] = task.source.card.thresholds
    off_default = {key: value for key, value in _off_default(stage) if not _WORKED_OUT.match(key)}
    identity: Identity = json.loads(json.dumps(off_default | flattened(settings | stage.identity(task))))
    return identity


def stored_identity(record: dict[str, Any], wanted: Identity, card: Card) -> Identity:
    """Return the identity in a trial's record as it would be written today, for comparison with `wanted`."""
    identity: Identity = dict(record["identity"])
    if "defaults" in record or "optimizer.name" not in identity:
        return identity

    # Interpolation had no key. Libraries' models trained with their own, as did a factory's that stated its own crop.
    architecture = card.architecture
    had_own = FAMILIES[architecture.family].library or (
        architecture.factory and record["settings"]["eval_resize"] == "center"
    )
    if had_own and card.interpolation != "bilinear":
        identity["augment.interpolation"] = card.interpolation

    # These could be given where they did nothing, and are refused there now.
    unread = {"betas", "momentum"} - set(OPTIMIZERS[identity["optimizer.name"]].reads)
    if identity["freeze_backbone"]:
        unread.add("layer_decay")
    if identity["optimizer.schedule"] == "constant":
        unread.add("end_lr")
    return identity | {f"optimizer.{key}": wanted.get(f"optimizer.{key}") for key in unread}


def differences(old: Identity, new: Identity) -> dict[str, tuple[Any, Any]]:
    """Return the (old, new) values of each key in which two identities differ."""
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}


def _off_default(settings: Any, default: Any = None, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the dotted key and the value of each setting that is off its default and is not INCIDENTAL."""
    for key, field, marks in job_keys.keys(settings):
        value, default_value = getattr(settings, field.name), getattr(default, field.name, field.default)
        if job_keys.INCIDENTAL in marks or value == default_value:
            continue
        if dataclasses.is_dataclass(value):
            yield from _off_default(value, default_value, f"{prefix}{key}.")
        if not dataclasses.is_dataclass(default_value):
            yield prefix + key, True if dataclasses.is_dataclass(value) else value
