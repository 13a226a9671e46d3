"""Putting one question to many processes at once."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeVar

from vitrail.cluster.ray.agents import Machine
from vitrail.jobs.preflight.checks import Finding, by_node, cause

T = TypeVar("T")

ANSWER_SECONDS = 60


class Agent(Protocol):
    """A process on a node. Ray supplies one kind; the tests have another, which needs no cluster."""

    machine: Machine

    def call(self, function: Callable[..., T], *arguments: Any) -> Callable[[float], T]:
        """Start a call in the process, and return a function that waits up to so many seconds for its result."""

    def close(self) -> None:
        """End the process."""


def ask(
    agents: Mapping[str, Agent],
    function: Callable[..., T],
    arguments: Callable[[str], Sequence[Any]] = lambda _: (),
    seconds: float = ANSWER_SECONDS,
) -> tuple[dict[str, T], dict[str, str]]:
    """Call `function` on all agents at once. Return the answers, and why the others have none, by agent's name."""
    waiting = {name: agent.call(function, *arguments(name)) for name, agent in agents.items()}
    deadline = time.monotonic() + seconds
    answers, errors = {}, {}
    for name, result in waiting.items():
        try:
            answers[name] = result(deadline - time.monotonic())
        except Exception as error:
            errors[name] = cause(error)
    return answers, errors


def failures(errors: Mapping[str, str], remedy: str) -> list[Finding]:
    """Return the nodes' errors as failed findings followed by `remedy`, or nothing if there are none."""
    return [*by_node({name: ("failed", text) for name, text in errors.items()}), ("failed", remedy)] if errors else []
