"""Whether MLflow answers. Its client runs in a child process, where a call that never returns can be ended."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from vitrail.cluster import storage
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.preflight.checks import Check, Status, cause
from vitrail.jobs.settings.job import Tracking

REQUEST_SECONDS = 10
CHILD_SECONDS = 50  # with MLflow's import


def check(settings: Tracking) -> Check:
    """Check that the job's MLflow store answers, or that its SQLite file can be made."""
    uri = mlflow_store.tracking_uri(settings.uri)
    remedy = (
        "Start the server, or correct tracking.uri or MLFLOW_TRACKING_URI, and the credentials in MLFLOW_TRACKING_*."
    )

    def result(status: Status, text: str) -> Check:
        return Check("mlflow", status, f"{storage.redact(uri)} {text}")

    if file := mlflow_store.sqlite_file(uri):
        remedy = "Set VITRAIL_HOME or tracking.uri to another place."
        if problem := _unwritable(file):
            return result("failed", f"cannot be written: {problem} {remedy}")
        if not file.exists():
            return result("ok", "can be made, and the first job will make it.")
    if problem := _ask_child(uri, settings.experiment):
        return result("failed", f"cannot be used: {problem} {remedy} A job runs without it; `vitrail sync` catches up.")
    return result("ok", "answers.")


def _unwritable(file: Path) -> str | None:
    """Return why SQLite could not write its file, or the journal beside it, or None.

    The file is not opened, since closing it here would drop this process's locks on it.
    """
    try:
        with tempfile.TemporaryFile(dir=next(folder for folder in file.parents if folder.exists())):
            return "it is read-only." if file.exists() and not os.access(file, os.W_OK) else None
    except OSError as error:
        return f"{error.strerror}."


def _ask_child(uri: str, experiment: str) -> str | None:
    variables = {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0", "MLFLOW_HTTP_REQUEST_TIMEOUT": str(REQUEST_SECONDS)}
    variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))
    try:
        child = subprocess.run(
            [sys.executable, "-P", "-m", __name__],
            input=json.dumps([uri, experiment]),  # the URI may hold a password, so it stays off the command line
            env=os.environ | mlflow_store.QUIET | variables,
            capture_output=True,
            text=True,
            timeout=CHILD_SECONDS,
        )
    except subprocess.TimeoutExpired:
        return f"no answer came in {CHILD_SECONDS} s."
    if not child.returncode:
        return None
    return (child.stderr.strip() or f"its client ended with status {child.returncode}.").rpartition("\n")[2]


def _main() -> None:
    import gc

    gc.disable()  # collections are over a third of the cost of importing MLflow
    uri, name = json.load(sys.stdin)
    try:
        from vitrail.jobs.tracking.client import open_client

        experiment = open_client(uri).get_experiment_by_name(name)
        deleted = experiment is not None and experiment.lifecycle_stage == "deleted"
        problem = ""
        if deleted:
            problem = f"its experiment {name!r} was deleted: restore it, or change tracking.experiment."
    except Exception as error:
        root: BaseException = error
        while deeper := root.__cause__ or root.__context__:  # MLflow wraps a socket's error in four others
            root = deeper
        problem = cause(root if isinstance(root, OSError) else error)
    print(problem, file=sys.stderr, flush=True)
    os._exit(1 if problem else 0)  # unloading MLflow takes a second


if __name__ == "__main__":
    _main()
