"""What the driver shows while trials run: progress bars or plain lines, and each node's load in the journal."""

import dataclasses
import datetime
import logging
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import rich.console
import rich.progress

from vitrail.jobs.output import journal
from vitrail.jobs.output.summary import Summary, entries
from vitrail.jobs.task import Progress

LINE_SECONDS = 10
STATUS_SECONDS = 3
USAGE_SECONDS = 15

logger = logging.getLogger(__name__)


def details(progress: Progress) -> str:
    parts = [] if progress.loss is None else [f"loss {progress.loss:.4f}"]
    if progress.images_per_second and progress.seconds_left is not None:
        left = datetime.timedelta(seconds=round(progress.seconds_left))
        parts += [
            f"{progress.images_per_second:,.{0 if progress.images_per_second > 10 else 1}f} images/s",
            f"{left} left",
        ]
    return ", ".join(parts)


class ProgressDisplay:
    def __init__(self, summary: Summary, on_status: Callable[[dict[str, Any]], None] | None) -> None:
        self._summary, self._on_status = summary, on_status
        self._progress: dict[str, Progress] = {}  # by the trial's folder
        self._status_at = self._usage_at = 0.0
        console = rich.console.Console(stderr=True)
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[details]}"),
            console=console,
            transient=True,
            redirect_stdout=False,
            refresh_per_second=2,
            disable=not console.is_terminal,
        )

    def __enter__(self) -> Self:
        self._bars.start()
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        if not self._bars.disable:
            self._bars.stop()
        if self._status_at or not error:  # the first status means that the job has passed its checks
            self._tell_status()

    @contextmanager
    def following(self, title: str, folder: str) -> Iterator[Callable[[Progress], None]]:
        """Show one trial. Yields the function that takes its progress."""
        bar, printed_at = self._bars.add_task(title, total=None, details=""), -math.inf

        def show(progress: Progress) -> None:
            nonlocal printed_at
            self._progress[folder] = progress
            training = progress.activity == "training"
            name = title if training else f"{title}: {progress.activity}"
            self._bars.update(
                bar, description=name, completed=progress.step, total=progress.steps, details=details(progress)
            )
            if printed_at < 0 and not training:  # most scoring is over before it is worth a line
                printed_at = time.monotonic()
            is_due = self._bars.disable and time.monotonic() - printed_at > LINE_SECONDS
            if is_due or (training and progress.step == progress.steps):
                printed_at = time.monotonic()
                where = f"{name}: step" if training else f"{name}, batch"
                logger.info("%s", f"{where} {progress.step}/{progress.steps}, {details(progress)}".rstrip(", "))

        try:
            yield show
        finally:
            self._progress.pop(folder, None)
            self._bars.remove_task(bar)

    def tick(self, node_usage: Callable[[], dict[str, float]]) -> None:
        now = time.monotonic()
        if now - self._status_at > STATUS_SECONDS:
            self._status_at = now
            self._tell_status()
        if (running := dict(self._progress)) and now - self._usage_at > USAGE_SECONDS:
            self._usage_at = now
            try:
                usage = node_usage()
                for folder, progress in running.items():
                    if usage and progress.activity == "training":
                        journal.write_segment(folder, [journal.Record(progress.step, time.time(), usage)])
            except Exception as error:  # a node may be dying; the supervisor deals with that
                logger.debug("No system metrics this time: %s", error)

    def _tell_status(self) -> None:
        if self._on_status:
            content = self._summary.snapshot()
            for entry in entries(content):
                if progress := self._progress.get(entry.get("folder", "")):
                    entry["progress"] = dataclasses.asdict(progress)
            self._on_status(content)
