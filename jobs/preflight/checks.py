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
    """The result of one check, as `vitrail doctor` prints it."""

    name: str
    status: Status
    detail: str


def combined(name: str, findings: Iterable[Finding]) -> Check:
    """Return a check with the worst status of the findings, and all their texts, the worst first."""
    ranked = sorted(dict.fromkeys(findings), key=lambda finding: _WORST_FIRST.index(finding[0]))
    return Check(name, ranked[0][0], storage.redact(" ".join(text for _, text in ranked)))


def by_node(findings: Mapping[str, Finding]) -> list[Finding]:
    """Return each distinct finding once, after the names of the nodes that it is about."""
    alike: dict[Finding, list[str]] = {}
    for node, finding in findings.items():
        alike.setdefault(finding, []).append(node)
    return [(status, f"{listed(nodes)}: {text}") for (status, text), nodes in alike.items()]


def listed(names: Iterable[str]) -> str:
    """Join the first few names with commas, and count the rest."""
    all_names = list(names)
    text = ", ".join(all_names[:MOST_NAMED])
    if len(all_names) > MOST_NAMED:
        text += f" and {len(all_names) - MOST_NAMED} more"
    return text


def slower(rates: Mapping[str, float], share: float) -> dict[str, float]:
    """Return the rates that are under `share` of the others' median, each as the share that it has."""
    if len(rates) < 2:
        return {}
    shares = {
        name: rate / statistics.median(other for other_name, other in rates.items() if other_name != name)
        for name, rate in rates.items()
    }
    return {name: actual for name, actual in shares.items() if actual < share}


def span(values: Iterable[float], form: str = ",.0f") -> str:
    """Format the range of the values, as in `3 to 5`, or one number if both ends read the same."""
    ordered = sorted(values)
    return " to ".join(dict.fromkeys(format(value, form) for value in (ordered[0], ordered[-1])))


def cause(error: BaseException) -> str:
    """Return an error as one sentence. A long one keeps both ends, since NCCL puts the cause last."""
    if isinstance(error, OSError) and error.strerror:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    else:
        text = str(error) if isinstance(error, UserError | RunError | OSError) else f"{type(error).__name__}: {error}"
    text = re.sub(r"\s+", " ", storage.redact(text)).strip()
    return (text if len(text) <= 600 else f"{text[:300]} ... {text[-300:]}").rstrip(".") + "."
