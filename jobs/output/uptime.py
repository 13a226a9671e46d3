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
    restarts: int = 0
    seconds: float = 0  # while a driver was running it
    kept_seconds: float = 0  # on steps that were kept
    inherited_seconds: float = 0  # on the steps of the checkpoint that it began from
    running_since: float | None = None  # in seconds since 1970; `seconds` is as of then

    @classmethod
    def read(cls, folder: str) -> Self | None:
        if not storage.exists(location := storage.join(folder, FILE)):
            return None
        content = storage.read_json(location, FORMAT)
        return cls(**{field.name: content[field.name] for field in dataclasses.fields(cls)})

    def write(self, folder: str, *, running: bool) -> None:
        now = time.time()
        self.seconds += now - (self.running_since or now)
        self.running_since = now if running else None
        storage.write_json(storage.join(folder, FILE), FORMAT, dataclasses.asdict(self))

    def note_lost_driver(self, folder: str) -> None:
        """One that was killed is a restart, and ran until about when the journal ends."""
        if self.running_since:
            self.restarts += 1
            self.seconds += max(0, journal.last_written(folder) - self.running_since)
            self.running_since = None


def figures(uptimes: Iterable[Uptime | None]) -> dict[str, Any]:
    """For the summary, of one trial or of a sweep's."""
    known = [each for each in uptimes if each]
    seconds, kept = sum(each.seconds for each in known), sum(each.kept_seconds for each in known)
    return {
        "restarts": sum(each.restarts for each in known),
        "goodput": round(min(1, kept / seconds), 6) if seconds else None,
    }
