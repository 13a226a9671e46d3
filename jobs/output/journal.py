"""A trial's metrics, as immutable segments in its folder. S3 cannot append, so each flush writes a new file."""

import math
import threading
import time
import uuid
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Self

from vitrail.cluster import storage

FORMAT = 1
_OF_TRAINING = {"train/loss", "train/lr"}


@dataclass(frozen=True)
class Record:
    """The metrics that were logged at one step."""

    step: int
    time: float  # when the step ended, in seconds since 1970
    metrics: dict[str, float]


def renamed_for_charts(scores: Mapping[str, float]) -> dict[str, float]:
    """Rename the score `train/loss`, so that a dataset called `train` stays off the training curve."""
    return {"train/eval_loss" if name == "train/loss" else name: value for name, value in scores.items()}


def segments(folder: str) -> list[str]:
    """Return the locations of a trial's segments, oldest first."""
    journal = storage.join(folder, "journal")
    return [storage.join(journal, name) for name in storage.names(journal)]


def last_written(folder: str) -> float:
    """Return when the newest segment was written, in seconds since 1970, or 0 if there is none."""
    return max((int(segment.rpartition("/")[2].partition("-")[0]) / 1e9 for segment in segments(folder)), default=0)


def last_step(folder: str) -> int:
    """Return the step that training had reached when it last logged one, or 0."""
    for segment in reversed(segments(folder)):
        if steps := [record.step for record in read_segment(segment) if record.metrics.keys() & _OF_TRAINING]:
            return max(steps)
    return 0


def read_segment(location: str) -> list[Record]:
    """Return the records of one segment, in the order that they were logged."""
    records = storage.read_json(location, FORMAT)["records"]
    return [Record(record["step"], record["time"], as_numbers(record["metrics"])) for record in records]


def as_numbers(metrics: Mapping[str, float | None]) -> dict[str, float]:
    """Return stored metrics with NaN in place of null, which is how JSON holds a number that is not finite."""
    return {name: math.nan if value is None else value for name, value in metrics.items()}


def history(folder: str) -> dict[str, dict[int, float]]:
    """Return each metric's values by step. A step that was taken again after a crash counts once."""
    by_name: dict[str, dict[int, float]] = {}
    for segment in segments(folder):
        for record in read_segment(segment):
            for name, value in record.metrics.items():
                by_name.setdefault(name, {})[record.step] = value
    return {name: dict(sorted(values.items())) for name, values in by_name.items()}


def write_segment(folder: str, records: list[Record]) -> None:
    """Write `records` as a new segment, under a name that sorts by time."""
    name = f"{time.time_ns():020d}-{uuid.uuid4().hex[:8]}.json"
    storage.write_json(storage.join(folder, "journal", name), FORMAT, {"records": [asdict(r) for r in records]})


class Journal:
    """Collects records and writes them in the background, so that slow storage costs no step time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._pending: list[Record] = []
        self._writing = threading.Lock()
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._flush_regularly, name="journal", daemon=True)

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()
        self.flush()

    def log(self, step: int, metrics: Mapping[str, float]) -> None:
        """Queue a step's metrics for the next flush."""
        self._pending.append(Record(step, time.time(), dict(metrics)))

    def flush(self) -> None:
        """Write the queued records now. They stay queued if that fails."""
        with self._writing:
            if records := self._pending[:]:
                write_segment(self._folder, records)
                del self._pending[: len(records)]

    def _flush_regularly(self) -> None:
        # Often at first, when someone is watching; then seldom, so that a run of days leaves few files.
        started = time.monotonic()
        while not self._closed.wait(min(25, 2 + (time.monotonic() - started) / 20)):
            try:
                self.flush()
            except OSError:
                continue  # the records are kept, and the flush before the next checkpoint raises if the fault lasts
