"""One `copier` process, from its parent's side. The two exchange lines of JSON."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

import psutil

from vitrail.jobs.output.mlflow_store import QUIET, TIMEOUT, TIMEOUT_VARIABLE

_IMPATIENT = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", TIMEOUT_VARIABLE: str(TIMEOUT)}
_POLL = 0.5


class Child:
    """A `copier` process and two threads: one sends each new summary until `ending` is set, one reads answers."""

    def __init__(
        self,
        settings: Mapping[str, object],
        snapshot: Callable[[], dict[str, Any]],
        ending: threading.Event,
        hear: Callable[[dict[str, Any]], None],
    ) -> None:
        self._settings, self._snapshot, self._ending, self._on_answer = settings, snapshot, ending, hear
        path = os.pathsep.join(os.path.abspath(entry) for entry in sys.path)
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "vitrail.jobs.tracking.copier"],
            env=_IMPATIENT | os.environ | QUIET | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            start_new_session=True,  # Ctrl-C must leave it to record that the job was stopped
        )
        self._threads = [
            threading.Thread(target=work, daemon=True) for work in (self._send_summaries, self._read_answers)
        ]

    def __enter__(self) -> Self:
        for thread in self._threads:
            thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._process.kill()
        self._process.wait()
        for thread in self._threads:
            thread.join()
        with suppress(BrokenPipeError), self._process:
            pass  # closes the pipes

    def exit_status(self) -> int | None:
        """Return the process's exit status, or None while it runs."""
        return self._process.poll()

    def is_frozen(self) -> bool:
        """Return whether a signal or a debugger has suspended the process."""
        with suppress(psutil.Error):
            return psutil.Process(self._process.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
        return False

    def _send_summaries(self) -> None:
        with suppress(BrokenPipeError):
            self._send(self._settings)  # the URI may hold a password, so it stays off the command line
            sent = None
            while not self._ending.is_set() and self._process.returncode is None:
                snapshot = self._snapshot()
                if snapshot != sent:
                    self._send({"summary": snapshot, "last": False})
                    sent = snapshot
                self._ending.wait(_POLL)
            self._send({"summary": self._snapshot(), "last": True})

    def _send(self, message: Mapping[str, object]) -> None:
        print(json.dumps(message), file=self._process.stdin, flush=True)

    def _read_answers(self) -> None:
        for line in self._process.stdout or ():
            if line.endswith("\n"):  # else it was killed in mid-line
                self._on_answer(json.loads(line))
