"""The entry point that a cluster's head runs for `vitrail submit`, from within the uploaded files."""

import json
import logging
import os
import sys
import threading
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import vitrail
from vitrail.cluster import resources, storage
from vitrail.cluster.ray import entrypoint
from vitrail.errors import exit_status, explained
from vitrail.jobs.submission import progress

log = logging.getLogger("vitrail.jobs.commands.head")


class StatusReporter(logging.Handler):
    """Keeps the report that `vitrail status` reads. As a log handler, it passes on the wait for nodes."""

    def __init__(self, file: Path) -> None:
        super().__init__()
        self._file, self._guard = file, threading.Lock()
        self._report: dict[str, Any] = {"format": progress.FORMAT}

    def update(self, **fields: Any) -> None:
        """Set fields of the report, and rewrite its file."""
        with self._guard:
            self._report |= {"time": time.time(), **fields}
            try:
                storage.write(str(self._file), json.dumps(self._report).encode() + b"\n")
            except OSError as error:  # no reason to stop training
                log.debug("Cannot write the status: %s", error)

    def emit(self, record: logging.LogRecord) -> None:
        self.update(accepted=True, note=record.getMessage(), noted=time.time())

    def on_status(self, summary: dict[str, Any]) -> None:
        """Put the driver's latest summary in the report, and drop a note that is no longer being repeated."""
        if time.time() - self._report.get("noted", 0) > resources.REMINDER_SECONDS + 5:
            self._report["note"] = None
        self.update(accepted=summary["status"] != "failed", summary=summary)


def run(folder: Path, reporter: StatusReporter) -> None:
    """Run the job that was uploaded to `folder`, and print its results."""
    from vitrail.jobs.commands.results import print_results
    from vitrail.jobs.driver.runner import run_job
    from vitrail.jobs.settings.jobfile import load_job

    log.info("Vitrail %s, from %s", vitrail.__version__, Path(vitrail.__file__).parent)
    submission = storage.read_json(str(folder / "submission.json"), 1)
    job = replace(load_job(folder / "job.yaml"), arguments=tuple(submission["arguments"]))
    summary = run_job(
        job, address=os.environ["RAY_ADDRESS"], restart=submission["restart"], on_status=reporter.on_status
    )
    print_results(summary)


def main() -> int:
    """Run the submitted job, and return the exit status. A failure's message also goes in the report."""
    logging.basicConfig(format="%(asctime)s %(message)s", datefmt="%Y-%m-%d %H:%M:%S")
    logging.getLogger("vitrail").setLevel(logging.INFO)
    folder = Path.cwd()
    reporter = StatusReporter(entrypoint.log_folder(folder) / progress.report_name(entrypoint.enter()))
    resources.log.addHandler(reporter)
    try:
        run(folder, reporter)
    except Exception as error:
        failure = explained(error)
        message = storage.redact(str(failure))
        reporter.update(error=message.rpartition("\n")[2] if message.startswith("Traceback") else message)
        log.error("%s", message)
        return exit_status(failure)
    return 0


if __name__ == "__main__":
    sys.exit(main())
