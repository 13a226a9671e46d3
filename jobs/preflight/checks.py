"""A check's result, and how the findings on many nodes become one."""

import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal

from vitrail.cluster import storage
from vitrail.errors import RunError, UserError

Status = Literal["ok", "warning", "failed", "skipped"]
Finding = tuple[Status, str]

_WORST_FIRST: tuple[Status, ...] = ("failed", "warning", "ok", "skipped")
MOST_NAMED = 4


@dataclass(frozen=True)
class Check:
    name: str
    status: Status
    detail: str


def combined(name: str, findings: Iterable[Finding]) -> Check:
    """The worst status, with every finding: the worst first."""
    ranked = sorted(dict.fromkeys(findings), key=lambda finding: _WORST_FIRST.index(finding[0]))
    return Check(name, ranked[0][0], storage.redact(" ".join(text for _, text in ranked)))


def by_node(findings: Mapping[str, Finding]) -> list[Finding]:
    """Each distinct finding once, after the names of the nodes that it is about."""
    alike: dict[Finding, list[str]] = {}
    for node, finding in findings.items():
        alike.setdefault(finding, []).append(node)
    return [(status, f"{listed(nodes)}: {text}") for (status, text), nodes in alike.items()]


def listed(names: Iterable[str]) -> str:
    every = list(names)
    return ", ".join(every[:MOST_NAMED]) + f" and {len(every) - MOST_NAMED} more" * (len(every) > MOST_NAMED)


def slower(rates: Mapping[str, float], share: float) -> dict[str, float]:
    """Those under this share of the others' median rate, each with the share that it has."""
    if len(rates) < 2:
        return {}
    shares = {
        name: rate / statistics.median(other for each, other in rates.items() if each != name)
        for name, rate in rates.items()
    }
    return {name: found for name, found in shares.items() if found < share}


def span(values: Iterable[float], form: str = ",.0f") -> str:
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


def cause(error: BaseException) -> str:
    """An error as one sentence. A long one keeps both ends, since NCCL puts the cause last."""
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        text = str(error) if isinstance(error, UserError | RunError | OSError) else f"{type(error).__name__}: {error}"
    text = re.sub(r"\s+", " ", storage.redact(text)).strip()
    return (text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}").rstrip(".") + "."
