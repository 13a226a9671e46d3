"""The child process of `mirror`: the only one that imports MLflow.

It reads its settings and then each new summary from standard input, and answers on standard output:
`copy` (a new id for the output), `experiment` and `run` (ids), `registered` (a model's version), `busy` (seconds that
are not to be held against the server), `problem` and `done`.
"""

import ctypes
import gc
import json
import os
import re
import signal
import sys
import threading
import time
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import Outage
from vitrail.jobs.output.mlflow_store import sqlite_file

_PAUSE = 2.0
_LONGEST_PAUSE = 15.0  # between tries of a sick server
_PR_SET_PDEATHSIG = 1


class _Inbox:
    """The newest message from the parent."""

    def __init__(self) -> None:
        self.newest: dict[str, Any] = json.loads(sys.stdin.readline())
        self.last = threading.Event()
        threading.Thread(target=self._read, daemon=True).start()

    def _read(self) -> None:
        if self.newest["last"]:
            self.last.set()
        try:
            for line in sys.stdin:
                self.newest = json.loads(line)
                if self.newest["last"]:
                    self.last.set()
        finally:
            os._exit(1)  # the parent is dead, and the next driver may already be on its way


def _cause(error: BaseException) -> str:
    """Describe an error in one line. MLflow wraps a socket's error in four others, and quotes a whole error page."""
    root = error
    while (deeper := root.__cause__ or root.__context__) is not None:
        root = deeper
    text = str(root if isinstance(root, OSError) else error) or type(error).__name__
    return re.sub(r"\s+", " ", storage.redact(text))[:300].rstrip(". ")


def main() -> None:
    """Copy the parent's newest summary to MLflow again and again, and exit after the one that is marked last."""
    # Ray and Slurm stop a job by signalling all its processes. This one must stay to record that, and ends with it.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    if sys.platform == "linux":  # frozen, it could not see for itself that its parent has died
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what a library prints is no answer

    def answer(**message: object) -> None:
        print(json.dumps(message), file=answers, flush=True)

    settings = json.loads(sys.stdin.readline())
    storage.redact_url(settings["uri"])  # so that its secrets are known wherever an error quotes them
    inbox = _Inbox()
    gc.disable()  # collections are over a third of the cost of importing MLflow
    try:
        from vitrail.jobs.tracking.runs import Runs
    except Exception as error:  # a broken installation, which no further child would mend
        answer(problem=_cause(error), last=True)
        os._exit(1)

    runs = Runs(settings["output"], settings["uri"], settings["experiment"], answer)
    answer(busy=0)
    pause, has_spare_try = _PAUSE, settings["live"]
    while True:
        message = inbox.newest
        try:
            runs.update(message["summary"])
        except Exception as error:
            if message["last"] and has_spare_try and not isinstance(error, Outage):
                has_spare_try = False  # one lost answer should not leave the job behind for good
                time.sleep(1)
                continue
            answer(problem=_cause(error), last=message["last"])
            pause = _PAUSE if sqlite_file(settings["uri"]) else min(2 * pause, _LONGEST_PAUSE)
        else:
            answer(done=message["last"])
            pause = _PAUSE
        if message["last"]:
            os._exit(0)  # unloading MLflow would take a second of the job's exit
        if not gc.isenabled():
            gc.freeze()
            gc.enable()
        inbox.last.wait(pause)


if __name__ == "__main__":
    main()
