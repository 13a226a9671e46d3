"""Keeps MLflow up to date with an output folder, from the side of the driver and of `vitrail sync`.

MLflow's client runs in a child process (`copier`). There it shares no interpreter lock, imports, logging or
environment with the driver, and a call that never returns can be ended. A child holds nothing that the next one cannot
find in MLflow, so one that dies or freezes is replaced.
"""

import logging
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import RunError
from vitrail.jobs.output import wording
from vitrail.jobs.output.mlflow_store import sqlite_file
from vitrail.jobs.output.summary import Summary
from vitrail.jobs.tracking.child import Child

logger = logging.getLogger(__name__)

PATIENCE = 10.0  # seconds that a job's exit waits for a server
FROZEN_SECONDS = 2.0
_LAST_CHILDREN = 3  # that may be lost once the job has ended
_LONGEST_PAUSE = 60.0  # between children that keep dying, since each takes seconds of a core to start
_NOTE_SECONDS = 5.0
_POLL = 0.1


@contextmanager
def mirrored(summary: Summary, uri: str, experiment: str) -> Iterator[None]:
    """Mirror the output in the background during the block, and once more at its end.

    A failure of MLflow's is a warning. The last pass is cut short for a server, never for a SQLite file.
    """
    mirror = _Mirror(summary, uri, experiment, live=True)
    try:
        yield
    finally:
        with _ignoring_sigterm():
            mirror.finish(None if sqlite_file(uri) else PATIENCE)


def mirror_once(summary: Summary, uri: str, experiment: str) -> None:
    """Bring MLflow fully up to date, or raise `RunError`."""
    problem = _Mirror(summary, uri, experiment, live=False).finish(None)
    if problem:
        raise RunError(f"MLflow at {storage.redact_url(uri)} was not brought up to date: {problem}")


@contextmanager
def _ignoring_sigterm() -> Iterator[None]:
    """Ignore SIGTERM in the block: the job is ending already, and no later run may come to copy its last steps."""
    is_main = threading.current_thread() is threading.main_thread()
    previous_handler = signal.signal(signal.SIGTERM, lambda *_: None) if is_main else None
    try:
        yield
    finally:
        if previous_handler is not None:
            signal.signal(signal.SIGTERM, previous_handler)


class _Mirror:
    """A thread that keeps a child at work, and what the children have answered."""

    def __init__(self, summary: Summary, uri: str, experiment: str, *, live: bool) -> None:
        self._summary, self._uri, self._live = summary, uri, live
        self._settings = {"output": summary.output, "uri": uri, "experiment": experiment, "live": live}
        self._ending, self._abandoned = threading.Event(), threading.Event()
        self._waited_for_since: float | None = None  # None while the wait is no fault of the server's
        self._problem: str | None = None
        self._noted: dict[tuple[str | None, ...], dict[str, str]] = {}
        self._caught_up = self._answered_last = self._warned = self._linked = False
        if not live:
            self._ending.set()
        self._supervisor = threading.Thread(target=self._supervise, name="mlflow", daemon=True)
        self._supervisor.start()

    def finish(self, patience: float | None) -> str | None:
        """Ask for a last pass and wait for it. Returns why MLflow is behind, if it is."""
        asked = time.monotonic()
        self._ending.set()
        try:
            while self._supervisor.is_alive():
                since = self._waited_for_since
                if patience and since and time.monotonic() > max(asked, since) + patience and not self._answered_last:
                    self._fail(f"it did not finish answering within {patience:g} s")
                    break
                self._supervisor.join(_POLL)
        finally:
            self._abandoned.set()
            self._supervisor.join()
        return None if self._caught_up else self._problem

    def _supervise(self) -> None:
        """Start a child, and replace each one that is lost, until the last pass is answered or given up."""
        pause, last_children = 0.5, 0
        while True:
            started = time.monotonic()
            try:
                with Child(self._settings, self._summary.snapshot, self._ending, self._on_answer) as child:
                    how_it_ended = self._watch(child)
            except OSError as error:
                how_it_ended = f"could not start ({error})"
            self._waited_for_since = None
            if self._answered_last or self._abandoned.is_set():
                return
            if self._ending.is_set():
                last_children += 1
            if last_children == _LAST_CHILDREN:
                self._fail(f"the process that copies to it {how_it_ended}")
                return
            if self._live:
                logger.warning("The process that copies to MLflow %s. Another takes over.", how_it_ended)
            pause = 1 if time.monotonic() - started > _LONGEST_PAUSE else min(2 * pause, _LONGEST_PAUSE)
            self._ending.wait(pause)

    def _watch(self, child: Child) -> str:
        """Wait until a child is of no more use, and say why."""
        frozen = 0.0  # counted in polls, as the driver may have been frozen along with it
        while (status := child.exit_status()) is None and not self._abandoned.wait(_POLL):
            frozen = frozen + _POLL if child.is_frozen() else 0
            since = self._waited_for_since
            if frozen and since:  # time that the child spends frozen is not held against the server
                self._waited_for_since = max(since, time.monotonic())
            if frozen >= FROZEN_SECONDS:
                return "is frozen"
        self._waited_for_since = None
        return f"was ended by signal {-status}" if status and status < 0 else f"ended with status {status}"

    def _on_answer(self, answer: dict[str, Any]) -> None:
        match answer:
            case {"copy": [job, original]}:
                if self._note(id=job):
                    logger.info("This output is a copy of %s, so it gets MLflow runs of its own.", original)
            case {"experiment": experiment}:
                self._note(mlflow_experiment_id=experiment)
            case {"run": [run_id, stage, folder]}:
                self._note(stage, folder, mlflow_run_id=run_id)
                if self._live and not (stage or folder or self._linked):
                    self._linked = True
                    logger.info("%s", wording.mlflow_link(self._summary.snapshot()))
            case {"registered": [version, folder]}:
                self._note(folder=folder, registered=version)
            case {"busy": seconds}:
                self._waited_for_since = time.monotonic() + seconds
            case {"problem": problem, "last": last}:
                self._fail(problem)
                self._answered_last = last
            case {"done": last}:
                self._caught_up, self._answered_last, self._problem = last, last, None

    def _note(self, stage: str | None = None, folder: str | None = None, **fields: str) -> bool:
        """Record MLflow's ids in the summary, and return whether they were new.

        A child repeats itself until it has seen the new summary.
        """
        key = (stage, folder, *fields)
        if self._noted.get(key) == fields:
            return False
        self._noted[key] = fields
        try:
            # The job waits for the summary while it is written, and its own next write saves these fields too.
            with nullcontext() if self._ending.is_set() else storage.patience(_NOTE_SECONDS):
                self._summary.note(stage, folder, **fields)
        except Exception as error:  # an output that cannot be written is for the job itself to report
            level = logging.DEBUG if self._live else logging.WARNING
            logger.log(level, "summary.json lacks an id of MLflow's: %s", storage.redact(str(error)))
        return True

    def _fail(self, problem: str) -> None:
        """Warn of the first outage, and again if it had passed and the job ends in another."""
        if self._live and (not self._warned or (self._problem is None and self._ending.is_set())):
            self._warned = True
            logger.warning(
                "MLflow at %s is behind: %s. Nothing is lost: the job keeps trying while it runs, "
                "and `vitrail sync %s` catches up afterwards.",
                storage.redact_url(self._uri),
                problem,
                shlex.quote(storage.redact(self._summary.output)),
            )
        self._problem = problem
