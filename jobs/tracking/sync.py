"""Catches MLflow up with an output that no driver is running."""

import os

from vitrail.cluster import storage
from vitrail.jobs.output import lease
from vitrail.jobs.output.summary import Summary, entries
from vitrail.jobs.tracking.mirror import mirror_once
from vitrail.jobs.tracking.store import escaped


def sync(output: str) -> Summary:
    """Takes the output's lease, as a driver does, since both write `summary.json`."""
    Summary.open(output)  # leave no lease in a folder that is no output
    with lease.hold(output, on_superseded=lambda: None):
        summary = Summary.open(output)
        content = summary.snapshot()
        if any(entry["status"] == "running" for entry in (content, *entries(content))):
            summary.mark_stopped()
        mirror_once(summary, _with_secrets(content["tracking"]["uri"]), content["tracking"]["experiment"])
    return summary


def _with_secrets(saved: str) -> str:
    """The saved URI has no password. `MLFLOW_TRACKING_URI` supplies it, if it names the same store."""
    given = escaped(os.environ.get("MLFLOW_TRACKING_URI", ""))
    return given if storage.redact(given).rstrip("/") == saved.rstrip("/") else saved
