"""Send a job to a Ray cluster, and refuse what could not work there."""

import contextlib
import copy
import dataclasses
import ipaddress
import json
import logging
import os
import re
import secrets
import socket
from collections.abc import Sequence
from importlib.metadata import version
from urllib.parse import urlsplit

import psutil

from vitrail.cluster import jobs_api, storage
from vitrail.cluster.ray import entrypoint
from vitrail.errors import RunError, UserError
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.settings.jobfile import Job, dump_job
from vitrail.jobs.submission import progress, upload
from vitrail.model.weights.store import CARD_FILE, open_weights

log = logging.getLogger(__name__)

DRIVER = "vitrail.jobs.commands.head"


def submit(
    job: Job, address: str, restart: Sequence[str] = (), *, driver: str = DRIVER
) -> tuple[jobs_api.JobsApi, str]:
    """Start a job on the cluster whose dashboard is at `address`, and return the cluster and the submission's ID.

    `driver` is the module that the head runs.
    """
    url = jobs_api.normalise(address)
    tracking = mlflow_store.escaped(job.tracking.uri or os.environ.get("MLFLOW_TRACKING_URI", ""))
    _check_locations(job, tracking)
    code = upload.named_code(job.factories() + _stored_factories(job), job.folder)
    is_local_address = is_this_machine(urlsplit(url).hostname or "")
    if not is_local_address:
        _check_remote_tracking(tracking)

    api = jobs_api.JobsApi(url)
    if is_local_address and is_this_machine(api.head_ip()):  # a loopback address may be a tunnel's near end
        tracking = mlflow_store.tracking_uri(tracking)
    else:
        _check_remote_tracking(tracking)
        if not tracking:
            log.warning(
                "The job has no tracking.uri. Unless the head has MLFLOW_TRACKING_URI set, its runs go to a SQLite "
                "file on the head, which `vitrail ui` cannot show from here."
            )
    if api.ray_version.split(".")[:2] != version("ray").split(".")[:2]:
        log.warning("The cluster has Ray %s, and this Vitrail is made for %s.", api.ray_version, version("ray"))

    resolved = copy.deepcopy(job.resolved)
    if tracking:
        resolved["tracking"]["uri"] = tracking
    submission = {"format": 1, "restart": list(restart), "arguments": [storage.redact(word) for word in job.arguments]}
    texts = {
        "job.yaml": dump_job(dataclasses.replace(job, resolved=resolved)),
        "submission.json": json.dumps(submission),
    }
    package = upload.archive({**code, **upload.own_code(), **texts})

    id = f"{job.name}-{secrets.token_hex(3)}"
    progress.remember(id, url)
    environment = entrypoint.runtime_env(api.upload(package))
    api.submit(id, entrypoint.command(driver), environment, {"job_name": job.name, "output": job.output})
    return api, id


def _stored_factories(job: Job) -> list[str]:
    """Return the factories that the stages' weights name, where those are readable and the code is beside the job."""
    factories = []
    for location in (place for key, place in job.locations().items() if key.startswith("stages.")):
        with contextlib.suppress(UserError, RunError, OSError):  # they may be for the cluster alone to read
            if not location.startswith("hf://") and storage.exists(storage.join(location, CARD_FILE)):
                factories.append(open_weights(location).card.architecture.factory or "")
    roots = {factory: job.folder / re.split("[.:]", factory)[0] for factory in factories if factory}
    return [factory for factory, root in roots.items() if root.is_dir() or root.with_suffix(".py").exists()]


def _check_locations(job: Job, tracking: str | None) -> None:
    if job.relative_keys:
        keys = ", ".join(job.relative_keys)
        default = " (output is runs/<name> by default)" if "output" in job.relative_keys else ""
        raise UserError(
            f"{keys}: a relative path means a folder of this machine, and data is not uploaded{default}. "
            "Give an s3:// URL, or an absolute path that every node sees."
        )
    for key, location in {**job.locations(), "tracking.uri": tracking or ""}.items():
        if storage.redact(location) != location:
            variables = "MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD" if key == "tracking.uri" else "AWS_*"
            raise UserError(
                f"{key}: {storage.redact(location)} has credentials or a query in it, and Ray would keep a copy. "
                f"Take them out, and set {variables} on the cluster's head."
            )


def _check_remote_tracking(uri: str | None) -> None:
    if uri and mlflow_store.is_on_this_machine(uri):
        raise UserError(
            f"tracking.uri: {uri} is a SQLite or other file store on this machine, and the cluster is elsewhere. "
            "Give the URL of an MLflow server that the head can reach, such as tracking.uri=http://mlflow:5000."
        )


def is_this_machine(host: str) -> bool:
    """Return whether a host name or an IP address is one of this machine's own."""
    try:
        if ipaddress.ip_address(host).is_loopback:
            return True
    except ValueError:
        return host.lower() in ("localhost", socket.gethostname().lower())
    return any(host == entry.address for interface in psutil.net_if_addrs().values() for entry in interface)
