"""The value of a dataset's `where`: for each field, a range of numbers or a list of values."""

import math
from dataclasses import dataclass
from typing import Any

from vitrail.errors import nearest

_BOUNDS = ("min", "max")


@dataclass(frozen=True)
class Condition:
    """What one field of a sample's `.json` must be: within both bounds, or else one of `values`."""

    path: str
    min: float = -math.inf
    max: float = math.inf
    values: tuple[str | float | bool, ...] = ()


def parse(where: dict[str, Any]) -> tuple[Condition, ...]:
    """Return the conditions of a `where`, by the names of their fields. Raises ValueError."""
    return tuple(_condition(path, wanted) for path, wanted in sorted(where.items()))


def check(where: dict[str, Any]) -> dict[str, Any]:
    """Return `where` if it is valid, or raise ValueError."""
    parse(where)
    return where


def _condition(path: str, wanted: Any) -> Condition:
    if not isinstance(wanted, dict):
        values = wanted if isinstance(wanted, list) else [wanted]
        if not values or not all(isinstance(value, str | int | float) for value in values):
            raise ValueError(f"{path} should be a value, a list of values, or bounds such as {{min: 0.3}}")
        return Condition(path, values=tuple(values))
    if unknown := wanted.keys() - _BOUNDS:
        key = min(map(str, unknown))
        raise ValueError(f"{path}: unknown key `{key}`. {nearest(key, _BOUNDS)} For a nested field, write a.b")
    try:
        condition = Condition(path, float(wanted.get("min", "-inf")), float(wanted.get("max", "inf")))
    except (TypeError, ValueError):
        raise ValueError(f"{path}: `min` and `max` should be numbers") from None
    if not wanted or not condition.min <= condition.max:
        raise ValueError(f"{path} needs `min`, `max` or both, with `min` not above `max`")
    return condition
