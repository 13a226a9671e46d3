"""`uptime.json`: a trial's restarts, and how its wall time was spent, over all the commands that have run it."""

import dataclasses
import time
from collections.abc import Iterable
from typing import Any, Self

from vitrail.cluster import storage
from vitrail.jobs.output import journal

FORMAT = 1
FILE = "uptime.json"


@dataclasses.dataclass
class Uptime:
    """A trial's restarts, its wall time, and the part of that time whose work was kept."""

    restarts: int = 0
    seconds: float = 0  # while a driver was running it
    kept_seconds: float = 0  # on steps that were kept
    inherited_seconds: float = 0  # on the steps of the checkpoint that it began from
    running_since: float | None = None  # in seconds since 1970; `seconds` is as of then

    @classmethod
    def read(cls, folder: str) -> Self | None:
        """Load a trial's uptime, or return None if it has never run."""
        if not storage.exists(location := storage.join(folder, FILE)):
            return None
        content = storage.read_json(location, FORMAT)
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})

    def write(self, folder: str, *, running: bool) -> None:
        """Add the time since the last write and store the result. `running` says whether the clock goes on."""
        now = time.time()
        self.seconds += now - (self.running_since or now)
        self.running_since = now if running else None
        storage.write_json(storage.join(folder, FILE), FORMAT, dataclasses.asdict(self))

    def note_lost_driver(self, folder: str) -> None:
        """If the last driver was killed, count a restart, and its time up to the journal's last write."""
        if self.running_since:
            self.restarts += 1
            self.seconds += max(0, journal.last_written(folder) - self.running_since)
            self.running_since = None


def figures(uptimes: Iterable[Uptime | None]) -> dict[str, Any]:
    """Return the summary's `restarts` and `goodput`, for one trial or for all those of a sweep."""
    known = [uptime for uptime in uptimes if uptime]
    seconds, kept_seconds = sum(uptime.seconds for uptime in known), sum(uptime.kept_seconds for uptime in known)
    return {
        "restarts": sum(uptime.restarts for uptime in known),
        "goodput": round(min(1, kept_seconds / seconds), 6) if seconds else None,
    }
