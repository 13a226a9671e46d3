"""Catches MLflow up with an output that no driver is running."""

import logging
import os

from vitrail.cluster import storage
from vitrail.errors import RunError, UserError
from vitrail.jobs.output import lease
from vitrail.jobs.output.mlflow_store import escaped, sqlite_file
from vitrail.jobs.output.summary import Summary, entries
from vitrail.jobs.tracking.mirror import mirror_once

logger = logging.getLogger(__name__)


def sync(output: str) -> Summary:
    """Bring MLflow up to date with an output, and return its summary.

    This takes the output's lease, as a driver does, since both write `summary.json`.
    """
    Summary.open(output)  # leave no lease in a folder that is no output
    with lease.hold(output, on_superseded=lambda: None):
        summary = Summary.open(output)
        content = summary.snapshot()
        if any(entry["status"] == "running" for entry in (content, *entries(content))):
            summary.mark_stopped()
        mirror_once(summary, _with_secrets(content["tracking"]["uri"]), content["tracking"]["experiment"])
    return summary


def _with_secrets(saved: str) -> str:
    """Return `MLFLOW_TRACKING_URI` if it names the same store as the saved URI, which has no password."""
    from_environment = escaped(os.environ.get("MLFLOW_TRACKING_URI", ""))
    return from_environment if storage.redact(from_environment).rstrip("/") == saved.rstrip("/") else saved


def attach_report(output: str) -> None:
    """Attach an output's report to its MLflow run. A failure is only a warning, since the report is made."""
    file = sqlite_file(Summary.open(output).snapshot()["tracking"]["uri"])
    if lease.is_held(output):
        logger.info("The job is still running, and will attach the report to its MLflow run itself.")
    elif file and not file.exists():
        logger.warning("The report is not attached to MLflow: this machine has no %s.", file)
    else:
        try:
            sync(output)
        except (RunError, UserError) as error:
            logger.warning("%s. `vitrail sync` will attach the report.", str(error).rstrip("."))
