"""Keeps MLflow up to date with an output folder, from the side of the driver and of `vitrail sync`.

MLflow's client runs in a child process (`copier`). There it shares no interpreter lock, imports, logging or
environment with the driver, and a call that never returns can be ended. The two exchange lines of JSON.
"""

import json
import logging
import os
import shlex
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from vitrail.cluster import storage
from vitrail.cluster.errors import RunError
from vitrail.jobs.output import wording
from vitrail.jobs.output.summary import Summary
from vitrail.jobs.tracking.store import QUIET, sqlite_file

logger = logging.getLogger(__name__)

PATIENCE = 10.0  # seconds that a job's exit waits for a server
_POLL = 0.5


@contextmanager
def mirrored(summary: Summary, uri: str, experiment: str) -> Iterator[None]:
    """Mirror the output in the background during the block, and once more at its end.

    A failure of MLflow's is a warning. The last pass is cut short for a server, never for a SQLite file.
    """
    try:
        link = _Link(summary, uri, experiment, live=True)
    except OSError as error:
        logger.warning("%s", _behind(uri, summary, str(error)))
        yield
        return
    try:
        yield
    finally:
        link.finish(None if sqlite_file(uri) else PATIENCE)


def mirror_once(summary: Summary, uri: str, experiment: str) -> None:
    """Bring MLflow fully up to date, or raise `RunError`."""
    problem = _Link(summary, uri, experiment, live=False).finish(None)
    if problem:
        raise RunError(f"MLflow at {storage.redact(uri)} was not brought up to date: {problem}")


def _behind(uri: str, summary: Summary, problem: str) -> str:
    return (
        f"MLflow at {storage.redact(uri)} is behind: {problem}. Nothing is lost: the job keeps trying while it "
        f"runs, and `vitrail sync {shlex.quote(summary.output)}` catches up afterwards."
    )


class _Link:
    """The child process, a thread that sends it the summary, and a thread that hears its answers."""

    def __init__(self, summary: Summary, uri: str, experiment: str, *, live: bool) -> None:
        self._summary, self._uri, self._live = summary, uri, live
        self._ending = threading.Event()
        self._waited_for_since: float | None = None  # None while the child is busy with no fault of the server's
        self._problem: str | None = None
        self._caught_up = self._warned = self._linked = False
        impatient = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": "20"}
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._child = subprocess.Popen(
            [sys.executable, "-P", "-m", "vitrail.jobs.tracking.copier"],
            env=impatient | os.environ | QUIET | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C must leave it to record that the job was stopped
        )
        self._listener = threading.Thread(target=self._listen, name="mlflow-listener", daemon=True)
        self._listener.start()
        self._speaker = threading.Thread(target=self._speak, args=(experiment,), name="mlflow-speaker", daemon=True)
        self._speaker.start()

    def finish(self, patience: float | None) -> str | None:
        """Ask for a last pass and wait for it. Returns why MLflow is behind, if it is."""
        asked = time.monotonic()
        self._ending.set()
        try:
            while self._listener.is_alive():
                since = self._waited_for_since
                if patience and since and time.monotonic() > max(asked, since) + patience:
                    self._fail(f"it did not finish answering within {patience:g} s")
                    break
                self._listener.join(0.05)
        finally:
            self._child.kill()
            self._speaker.join()
            self._listener.join()
            with suppress(BrokenPipeError), self._child:
                pass  # closes the pipes and reaps the process
        if not self._caught_up and self._problem is None:
            self._fail("the process that copies to it ended early")
        return None if self._caught_up else self._problem

    def _speak(self, experiment: str) -> None:
        with suppress(BrokenPipeError):
            # The URI may hold a password, so it stays off the command line.
            self._send({"output": self._summary.output, "uri": self._uri, "experiment": experiment})
            sent = None
            while self._live and not self._ending.is_set():
                if (snapshot := self._summary.snapshot()) != sent:
                    self._send({"summary": (sent := snapshot), "last": False})
                self._ending.wait(_POLL)
            self._ending.wait()
            self._send({"summary": self._summary.snapshot(), "last": True})

    def _send(self, message: dict[str, object]) -> None:
        print(json.dumps(message), file=self._child.stdin, flush=True)

    def _listen(self) -> None:
        for line in self._child.stdout or ():
            if not line.endswith("\n"):  # killed in mid-line
                return
            match json.loads(line):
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
                case {"problem": problem}:
                    self._fail(problem)
                case {"done": last}:
                    self._caught_up, self._problem = last, None

    def _note(self, stage: str | None = None, folder: str | None = None, **fields: str) -> None:
        try:
            self._summary.note(stage, folder, **fields)
        except Exception as error:  # an output that cannot be written is for the job itself to report
            logger.log(
                logging.DEBUG if self._live else logging.WARNING, "summary.json lacks an id of MLflow's: %s", error
            )

    def _fail(self, problem: str) -> None:
        self._problem = problem
        if self._live and not self._warned:
            self._warned = True
            logger.warning("%s", _behind(self._uri, self._summary, problem))
