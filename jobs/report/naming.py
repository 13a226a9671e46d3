"""Names things by the fewest settings that tell them apart."""

import json
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

T = TypeVar("T")


def text(value: Any) -> str:
    """Return a setting's value as the report prints it."""
    if value is None:
        return "none"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def fingerprint(settings: Mapping[str, Any]) -> str:
    """Return a string that is equal for equal settings, whatever the order of their keys."""
    return json.dumps(settings, sort_keys=True)


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    """Group the items that have the same key, in the order of their first appearance."""
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return list(groups.values())


def telling_keys(
    groups: Iterable[Sequence[T]],
    settings: Callable[[T], Mapping[str, Any]],
    preferred: Iterable[str],
    mixed: Callable[[Sequence[T]], bool],
) -> list[str]:
    """Return keys of `settings` that split the groups until none is `mixed`.

    Keys under a `preferred` key are tried first.
    """
    still_mixed = [list(group) for group in groups if mixed(group)]
    prefixes = tuple(f"{key}." for key in preferred)
    keys = dict.fromkeys(key for group in still_mixed for item in group for key in settings(item))
    chosen = []
    for key in sorted(keys, key=lambda key: not f"{key}.".startswith(prefixes)):
        parts = [part for group in still_mixed for part in grouped(group, lambda item: text(settings(item).get(key)))]  # noqa: B023
        if len(parts) > len(still_mixed):
            chosen.append(key)
            still_mixed = [part for part in parts if mixed(part)]
    return chosen


def phrase(settings: Mapping[str, Any], keys: Iterable[str]) -> str:
    """Return the settings under `keys` as text, such as `train=small, steps=100`."""
    return ", ".join(f"{key}={text(settings[key])}" for key in keys if key in settings)
