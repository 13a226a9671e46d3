"""Where a submitted job stands, as seen from a machine that can reach only the dashboard.

The driver keeps a report in the head's Ray log folder, whose files the dashboard serves.
"""

import json
import logging
import time
from collections.abc import Mapping
from datetime import timedelta
from typing import Any
from urllib.parse import quote

from vitrail.cluster import storage
from vitrail.cluster.jobs_api import ENDED, JobsApi, Submission
from vitrail.errors import RunError, UserError
from vitrail.jobs.output import mlflow_store, wording

FORMAT = 1
DATA_BOUND = 0.1  # the share of time spent waiting for batches past which the data is called the bottleneck
STALE_SECONDS = 120

logger = logging.getLogger(__name__)

Report = Mapping[str, Any]  # time, summary, error; and accepted, once the job has passed its checks


def report_name(id: str) -> str:
    """Return the name of a job's report file in the head's Ray log folder."""
    return f"vitrail-{id}.json"


def _address_file(id: str) -> str:
    """Return the path of the local file that holds a submitted job's cluster address."""
    return str(mlflow_store.embedded_file().with_name("submissions") / f"{quote(id, safe='')[:200]}.json")


def remember(id: str, url: str) -> None:
    """Store the cluster's address on this machine, so that later commands need only the job's ID."""
    try:
        storage.write_json(_address_file(id), FORMAT, {"address": url})
    except OSError as error:  # as in a container with a read-only home
        logger.info("The job's address cannot be noted (%s), so give --address to `status`, `logs` and `stop`.", error)


def cluster_of(id: str, address: str | None) -> JobsApi:
    """Return the cluster at `address`, or else the one that this machine submitted the job to."""
    if address is None and not storage.exists(_address_file(id)):
        raise UserError(f"No job {id} was submitted from this machine. Check the ID, or add --address.")
    return JobsApi(address or storage.read_json(_address_file(id), FORMAT)["address"])


def fetch(api: JobsApi, job: Submission) -> Report:
    """Return the driver's latest report, which is empty before its first."""
    line = api.last_line(job.node, report_name(job.id)) if job.node else None
    try:
        report: Report = json.loads(line or "{}")
    except ValueError:  # replaced while it was being read
        return {}
    if report.get("format", FORMAT) > FORMAT:
        raise UserError(f"The job {job.id} was submitted by a later Vitrail. Upgrade.")
    return report


def await_checks(api: JobsApi, id: str, seconds: float) -> bool:
    """Wait until the driver has checked the job against its data and the cluster, and raise what it found.

    False if it had not finished checking in time.
    """
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        job = api.look_up(id)
        if job.status in ENDED:
            raise_failure(api, job)
            return True
        if fetch(api, job).get("accepted"):
            return True
        time.sleep(0.5)
    return False


def raise_failure(api: JobsApi, job: Submission) -> None:
    """Unless an ended job succeeded, fail as its driver did."""
    if job.status == "stopped":
        raise RunError(f"The job {job.id} was stopped. Submit it again to resume it.")
    if job.status == "failed":
        error_type = UserError if job.exit_code == 2 else RunError
        raise error_type(cause(job, fetch(api, job)))


def cause(job: Submission, report: Report) -> str:
    """Return why a job failed: the driver's own error, or else its exit status and last line of output."""
    lines = [line for line in job.message.splitlines() if line.strip() and not line.startswith("Running entrypoint")]
    last_line = lines[-1] if lines else ""
    ending = "failed" if job.exit_code is None else f"ended with status {job.exit_code}"
    return str(report.get("error") or f"The driver {ending}; see `vitrail logs {job.id}`. {last_line}")


def describe(job: Submission, report: Report, now: float) -> str:
    """Return the text of `vitrail status`: the job's state, and a row for each stage or trial."""
    took = f" for {_duration((job.ended or now) - job.started)}" if job.started and job.status not in ENDED else ""
    lines = [f"{job.id}: {job.status}{took}"]
    if "output" in job.metadata:
        lines.append(f"output: {job.metadata['output']}")
    summary = report.get("summary") or {"stages": {}}
    if link := wording.mlflow_link(summary):
        lines.append(link)
    if job.status == "failed":
        lines.append(f"cause: {cause(job, report)}")
    elif job.status == "running" and report.get("note"):
        lines.append(report["note"])
    elif job.status not in ENDED and not summary["stages"]:
        lines.append("The driver is starting, and checking the job and its data.")
    if job.status == "running" and report.get("accepted") and now - report["time"] > STALE_SECONDS:
        lines.append(f"The driver last reported {_duration(now - report['time'])} ago.")

    rows: list[tuple[str, ...]] = [
        ("stage", "status", "step", "epoch", "lr", "images/s", "left", "bottleneck", "result")
    ]
    for name, stage in summary["stages"].items():
        rows.append(_row(name, stage, job))
        rows += [_row(f"  {trial['label']}", trial, job) for trial in stage.get("trials", ())]
    if len(rows) > 1:
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines += ["", *("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)]
    return "\n".join(lines)


def _row(name: str, entry: Mapping[str, Any], job: Submission) -> tuple[str, ...]:
    """Return the cells of one stage's or trial's row in the status table."""
    if entry.get("stopped"):
        status = "stopped"
    elif entry.get("reused"):
        status = "reused"
    else:
        status = entry["status"]
    if status == "running" and job.status in ENDED:  # the driver was killed
        status = job.status
    progress = entry.get("progress") or {}
    if progress.get("activity", "training") != "training" and status == "running":
        return name, progress["activity"], f"batch {progress['step']}/{progress['steps']}", *[""] * 5, _result(progress)
    if status == "running" and not progress and "trials" not in entry:
        status = "starting workers"
    step = ""
    if entry["status"] == "finished":
        step = str(entry.get("steps") or "")
    elif progress.get("activity", "training") != "training":  # it was stopped while it scored
        step = progress["activity"]
    elif progress:
        step = f"{progress['step']}/{progress['steps']}"
    live = progress if status == "running" else {}
    speed, seconds_left, data_wait, epochs, lr = map(
        live.get, ("images_per_second", "seconds_left", "data_wait", "epochs", "lr")
    )
    return (
        name,
        status,
        step,
        f"{epochs * live['step'] / live['steps']:.1f}/{epochs:.1f}" if epochs else "",
        "" if lr is None else f"{lr:.3g}",
        "" if speed is None else f"{speed:,.0f}",
        "" if seconds_left is None else _duration(seconds_left),
        "" if data_wait is None else f"{'data' if data_wait > DATA_BOUND else 'model'} (waits {data_wait:.0%})",
        _result(progress or {"scores": entry["metrics"]}),
    )


def _result(progress: Mapping[str, Any]) -> str:
    parts = [f"{key} {value:.1%}" for key, value in wording.headline(progress.get("scores") or {}).items()]
    if progress.get("loss") is not None:
        when = f" at step {progress['loss_step']}" if "loss_step" in progress else ""
        parts.insert(0, f"loss {progress['loss']:.4f}{when}")
    return ", ".join(parts)


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(max(0, seconds))))
