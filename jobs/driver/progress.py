"""The driver's display of running trials: progress bars or plain lines, and each node's load in the journal."""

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
import rich.table

from vitrail.cluster import storage
from vitrail.jobs.output import journal
from vitrail.jobs.output.summary import Summary, entries
from vitrail.jobs.task import Progress

LINE_SECONDS = 10
STATUS_SECONDS = 3
USAGE_SECONDS = 15

logger = logging.getLogger(__name__)


def details(progress: Progress, logged: Progress | None = None) -> str:
    """Return the loss, epoch, learning rate and speed as one line. `logged` is an earlier step that had a loss."""
    parts = []
    if progress.loss is not None:
        parts.append(f"loss {progress.loss:.4f}")
    elif logged and progress.activity == "training":
        parts.append(f"loss {logged.loss:.4f} at step {logged.step}")
    if progress.epochs:
        digits = 1 if progress.epochs >= 5 else 2
        parts.append(
            f"epoch {progress.epochs * progress.step / progress.steps:.{digits}f}/{progress.epochs:.{digits}f}"
        )
    if progress.lr is not None:
        parts.append(f"lr {progress.lr:.3g}")
    if progress.images_per_second and progress.seconds_left is not None:
        left = datetime.timedelta(seconds=round(progress.seconds_left))
        parts += [
            f"{progress.images_per_second:,.{0 if progress.images_per_second > 10 else 1}f} images/s",
            f"{left} left",
        ]
    return ", ".join(parts)


@dataclasses.dataclass
class _Trial:
    """A running trial's latest progress, and when it last had a line in the log."""

    latest: Progress
    logged: Progress | None = None  # the last that had a loss
    scores: dict[str, float] = dataclasses.field(default_factory=dict)
    line_at: float = -math.inf
    loss_line_at: float = -math.inf

    def hear(self, progress: Progress) -> None:
        self.latest, self.scores = progress, self.scores | (progress.scores or {})
        if progress.loss is not None:
            self.logged = progress

    def takes_line(self, now: float) -> bool:
        """Return whether a log line is due, and count it as printed. Steps with no loss get one only as a fallback."""
        if self.latest.loss is not None:
            is_due = now - self.loss_line_at > LINE_SECONDS
            if is_due:
                self.line_at = self.loss_line_at = now
            return is_due
        if self.line_at < 0 and self.latest.activity != "training":  # most scoring is over before it is worth a line
            self.line_at = now
        is_due = now - self.line_at > 2 * LINE_SECONDS
        if is_due:
            self.line_at = now
        return is_due

    def status(self) -> dict[str, Any]:
        loss = {"loss": self.logged.loss, "loss_step": self.logged.step} if self.logged else {}
        return dataclasses.asdict(self.latest) | loss | {"scores": self.scores}


class ProgressDisplay:
    """Shows the running trials as bars on a terminal or as log lines, and passes their status to `on_status`."""

    def __init__(self, summary: Summary, on_status: Callable[[dict[str, Any]], None] | None) -> None:
        self._summary, self._on_status = summary, on_status
        self._trials: dict[str, _Trial] = {}  # by folder
        self._ended: dict[str, _Trial] = {}  # so that the status of a stopped job says how far it came
        self._status_at = self._usage_at = 0.0
        console = rich.console.Console(stderr=True, soft_wrap=True)  # or it would break a link in two
        self._bars = rich.progress.Progress(
            rich.progress.TextColumn("{task.description}", markup=False),
            rich.progress.BarColumn(bar_width=12),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TextColumn("{task.fields[details]}", table_column=rich.table.Column()),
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
        bar = self._bars.add_task(title, total=None, details="")

        def show(progress: Progress) -> None:
            trial = self._trials.setdefault(folder, _Trial(progress))
            trial.hear(progress)
            if progress.scores:  # the worker puts them in the log
                return
            training = progress.activity == "training"
            name = title if training else f"{title}: {progress.activity}"
            text = details(progress, trial.logged)
            self._bars.update(bar, description=name, completed=progress.step, total=progress.steps, details=text)
            is_due = self._bars.disable and trial.takes_line(time.monotonic())
            if is_due or (training and progress.step == progress.steps):
                where = f"{name}: step" if training else f"{name}, batch"
                logger.info("%s", f"{where} {progress.step}/{progress.steps}, {details(progress)}".rstrip(", "))

        try:
            yield show
        finally:
            if ended := self._trials.pop(folder, None):
                self._ended[folder] = ended
            self._bars.remove_task(bar)

    def tick(self, node_usage: Callable[[], dict[str, float]]) -> None:
        """Send the status, and write the nodes' load in the running trials' journals, when each is due."""
        now = time.monotonic()
        if now - self._status_at > STATUS_SECONDS:
            self._status_at = now
            self._tell_status()
        running = {folder: trial.latest for folder, trial in dict(self._trials).items()}
        if running and now - self._usage_at > USAGE_SECONDS:
            self._usage_at = now
            try:
                usage = node_usage()
                for folder, progress in running.items():
                    if usage and progress.activity == "training":
                        with storage.patience(2):
                            journal.write_segment(folder, [journal.Record(progress.step, time.time(), usage)])
            except Exception as error:  # a node may be dying; the supervisor deals with that
                logger.debug("No system metrics this time: %s", error)

    def _tell_status(self) -> None:
        if self._on_status:
            content = self._summary.snapshot()
            for entry in entries(content):
                known = self._trials if entry["status"] in ("running", "finished") else self._ended
                if trial := known.get(entry.get("folder", "")):
                    entry["progress"] = trial.status()
            self._on_status(content)
