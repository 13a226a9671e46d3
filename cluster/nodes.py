"""A live node of a cluster, and what it has room for."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Self


@dataclass(frozen=True)
class Node:
    """One machine of a cluster: its resources and labels, and how much of it is in use."""

    resources: Mapping[str, float]  # totals, whether in use or not
    labels: Mapping[str, str] = field(default_factory=dict)
    id: str = ""
    busy: Mapping[str, float] = field(default_factory=dict)  # in use
    draining: bool = False  # it has been given notice, such as a spot instance about to be taken back
    launched: bool = False  # by an autoscaler, which may add more

    def holds(self, bundle: Mapping[str, float], *, now: bool = False) -> int:
        """Return how many workers that each need `bundle` fit: on the empty node, or `now`, beside what runs there."""
        busy = self.busy if now else {}
        room = {name: self.resources.get(name, 0) - busy.get(name, 0) for name in bundle}
        # Ray counts in ten-thousandths, so 0.3 CPUs hold three workers of 0.1.
        return min(round(room[name] * 1e4) // max(1, round(n * 1e4)) for name, n in bundle.items())

    def without(self, bundle: Mapping[str, float], workers: int) -> Self:
        """Return the node as it will be once so many workers have left it."""
        left = {name: max(0, self.busy.get(name, 0) - workers * n) for name, n in bundle.items()}
        return replace(self, busy={**self.busy, **left})

    def matches(self, selector: Mapping[str, str]) -> bool:
        """Return whether the labels fit a Ray label selector, whose values are `x`, `!x`, `in(x,y)` or `!in(x,y)`."""
        for label, rule in selector.items():
            wanted = rule.removeprefix("!")
            values = wanted[3:-1].split(",") if wanted.startswith("in(") else [wanted]
            is_among = self.labels.get(label) in [value.strip() for value in values]
            must_be_among = not rule.startswith("!")
            if is_among != must_be_among:
                return False
        return True
