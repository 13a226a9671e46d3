"""What became of everything in a source: it is used, or is known clutter, or is left out with a reason."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from vitrail.cluster import storage
from vitrail.cluster.errors import counted
from vitrail.pipeline.sources import kinds

log = logging.getLogger(__name__)

_FEWEST_EXAMPLES, _MOST_EXAMPLES = 3, 6
_MOST_DOUBTS = 20


@dataclass
class LeftOut:
    count: int = 0
    examples: list[str] = field(default_factory=list)

    def add(self, examples: Sequence[str], count: int) -> None:
        """Keeps the first few examples, and one of each further file type."""
        self.count += count
        for example in examples:
            if len(self.examples) < _FEWEST_EXAMPLES or (
                len(self.examples) < _MOST_EXAMPLES
                and kinds.extension(example) not in map(kinds.extension, self.examples)
            ):
                self.examples.append(example)


@dataclass
class Account:
    """`used` and `clutter` count files. The members of an archive and the rows of Parquet images count as files."""

    used: int = 0
    clutter: int = 0
    left_out: dict[tuple[str, str], LeftOut] = field(default_factory=dict)  # by what is counted, and the reason
    doubts: list[str] = field(default_factory=list)  # what was read one way and could be read another

    def leave_out(self, noun: str, reason: str, *examples: str, count: int | None = None) -> None:
        self.left_out.setdefault((noun, reason), LeftOut()).add(examples, len(examples) if count is None else count)

    def pass_over(self, path: str, reason: str = "not an image, going by the name") -> None:
        """A file that is not used."""
        if kinds.is_clutter(path):
            self.clutter += 1
        else:
            self.leave_out("file", kinds.UNDECODED.get(kinds.extension(path), reason), path)

    def doubt(self, *doubts: str) -> None:
        self.doubts = list(dict.fromkeys([*self.doubts, *doubts]))[:_MOST_DOUBTS]

    def add(self, other: "Account", within: str = "") -> None:
        """`within` names the archive that the other's examples lie in."""
        self.used += other.used
        self.clutter += other.clutter
        for (noun, reason), group in other.left_out.items():
            examples = (f"{within}:{example}" if within else example for example in group.examples)
            self.leave_out(noun, reason, *examples, count=group.count)
        self.doubt(*other.doubts)

    @property
    def warnings(self) -> list[str]:
        lines = [
            f"Left out {counted(group.count, noun)} ({some(group.examples, group.count, _MOST_EXAMPLES)}): {reason}."
            for (noun, reason), group in self.left_out.items()
        ]
        return lines + self.doubts

    def warn(self, where: object) -> None:
        for line in self.warnings:
            log.warning("%s", storage.redact(f"{where}: {line}"))

    def to_json(self) -> dict[str, Any]:
        groups = [{"what": noun, "reason": reason, **vars(group)} for (noun, reason), group in self.left_out.items()]
        return {"used": self.used, "clutter": self.clutter, "left_out": groups, "doubts": self.doubts}

    @classmethod
    def from_json(cls, stored: dict[str, Any]) -> "Account":
        groups = {(it["what"], it["reason"]): LeftOut(it["count"], list(it["examples"])) for it in stored["left_out"]}
        return cls(stored["used"], stored["clutter"], groups, list(stored["doubts"]))


def some(names: Sequence[str], count: int | None = None, most: int = 5) -> str:
    """The first few of `count` names. They come from the data, so one that could steer a terminal is escaped."""
    shown = [name[:200] if name.isprintable() else ascii(name[:200]) for name in names[:most]]
    more = (len(names) if count is None else count) - len(shown)
    return ", ".join(shown) + (f" and {more:,} more" if more > 0 else "")
