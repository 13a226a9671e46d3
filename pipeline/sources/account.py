"""What became of everything in a source: it is used, or is known clutter, or is left out with a reason."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError, counted
from vitrail.pipeline.sources import kinds

log = logging.getLogger(__name__)

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 3, 6
_MOST_DOUBTS = 20
MOST_LOST = 0.05  # of the images
GO_ON = "To go on without them, give `allow_left_out: true` (--allow-left-out)."


@dataclass
class Omission:
    """A group of things that are left out for one reason: how many, and a few examples."""

    count: int = 0
    examples: list[str] = field(default_factory=list)
    lost: int = 0  # of `count`, the images that belong to the dataset. The rest is no image, or is left out on purpose

    def add(self, examples: Sequence[str], count: int) -> None:
        """Count `count` more. Of the examples, keep the first few and one of each further file type."""
        self.count += count
        for example in examples:
            if len(self.examples) < _FEWEST_EXAMPLES or (
                len(self.examples) < _MOST_EXAMPLES
                and kinds.extension(example) not in map(kinds.extension, self.examples)
            ):
                self.examples.append(example)


@dataclass
class Account:
    """A tally of a source's files: those used, the clutter, and those left out with their reasons.

    `used` and `clutter` count files. The members of an archive and the rows of Parquet images count as files.
    """

    used: int = 0
    clutter: int = 0
    left_out: dict[tuple[str, str], Omission] = field(default_factory=dict)  # by what is counted, and the reason
    doubts: list[str] = field(default_factory=list)  # remarks on how the source was read

    def leave_out(self, noun: str, reason: str, *examples: str, count: int | None = None, lost: int = 0) -> None:
        """Record that things of the kind `noun` are left out: `count` of them, or else one for each example.

        `lost` is how many of them are images that belong to the dataset.
        """
        group = self.left_out.setdefault((noun, reason), Omission())
        group.add(examples, len(examples) if count is None else count)
        group.lost += lost

    def pass_over(self, path: str, reason: str = "not an image, going by the name", needed: bool = True) -> None:
        """Record a file that is not used. An image counts as lost, unless the dataset has not `needed` it."""
        if kinds.is_clutter(path):
            self.clutter += 1
            return
        undecoded = kinds.UNDECODED.get(kinds.extension(path))
        is_lost = needed and (bool(undecoded) or kinds.is_image(path))
        self.leave_out("file", undecoded or reason, path, lost=1 if is_lost else 0)

    @property
    def lost(self) -> int:
        """The number of images that belong to the dataset and are left out."""
        return sum(group.lost for group in self.left_out.values())

    def refusal(self, loss: str) -> UserError:
        """Return the error for a loss, with the reasons for which images were lost."""
        reasons = [f"  {_line(*why, group)}" for why, group in self.left_out.items() if group.lost]
        return UserError(storage.redact("\n".join([loss, *reasons, GO_ON]) if reasons else f"{loss} {GO_ON}"))

    def doubt(self, *doubts: str) -> None:
        """Record remarks on how the source was read. Repeats, and any past the first twenty, are dropped."""
        self.doubts = list(dict.fromkeys([*self.doubts, *doubts]))[:_MOST_DOUBTS]

    def add(self, other: "Account", within: str = "") -> None:
        """Add another account to this one. `within` names the archive that the other's examples lie in."""
        self.used += other.used
        self.clutter += other.clutter
        for (noun, reason), group in other.left_out.items():
            examples = (f"{within}:{example}" if within else example for example in group.examples)
            self.leave_out(noun, reason, *examples, count=group.count, lost=group.lost)
        self.doubt(*other.doubts)

    @property
    def warnings(self) -> list[str]:
        """A sentence for each group that is left out, and then the doubts."""
        return [_line(*why, group) for why, group in self.left_out.items()] + self.doubts

    def warn(self, where: object) -> None:
        """Log each warning, with `where` in front."""
        for line in self.warnings:
            log.warning("%s", storage.redact(f"{where}: {line}"))

    def to_json(self) -> dict[str, Any]:
        """Return the account as plain values."""
        groups = [{"what": noun, "reason": reason, **vars(group)} for (noun, reason), group in self.left_out.items()]
        return {"used": self.used, "clutter": self.clutter, "left_out": groups, "doubts": self.doubts}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Account":
        """Return the account that `to_json` stored."""
        groups = {
            (group["what"], group["reason"]): Omission(group["count"], list(group["examples"]), group.get("lost", 0))
            for group in stored["left_out"]
        }
        return cls(stored["used"], stored["clutter"], groups, list(stored["doubts"]))


def describe_loss(lost: int, kept: int, what: str = "the images") -> str | None:
    """Return a sentence if over 5% are lost. A single stray image never is too much."""
    if lost <= max(1, MOST_LOST * (lost + kept)):
        return None
    return f"{lost / (lost + kept):.0%} of {what} ({lost:,} of {lost + kept:,}) would be left out."


def _line(noun: str, reason: str, group: Omission) -> str:
    return f"Left out {counted(group.count, noun)} ({some(group.examples, group.count, _MOST_EXAMPLES)}): {reason}."


def some(names: Sequence[str], count: int | None = None, most: int = 5) -> str:
    """Return the first few of `count` names as text, such as `a, b and 3 more`.

    The names come from the data, so one that could steer a terminal is escaped.
    """
    shown = [name[:200] if name.isprintable() else ascii(name[:200]) for name in names[:most]]
    more = (len(names) if count is None else count) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")
