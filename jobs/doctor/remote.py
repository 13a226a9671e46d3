"""The checks on a cluster that is reached through its dashboard: sent as a Ray job, and read back from its log."""

import dataclasses
import json
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from vitrail.cluster import jobs_api
from vitrail.cluster.ray import entrypoint
from vitrail.jobs.preflight.checks import Check
from vitrail.jobs.settings.jobfile import Job, load_job
from vitrail.jobs.submission import send, upload

MODULE = "vitrail.jobs.doctor.remote"
MARK = "vitrail-doctor: "  # before each check's line in the log
QUIET_SECONDS = 240  # longer than any check may take


def examine_through(job: Job | None, url: str) -> Iterator[Check]:
    """Run the checks as a Ray job through the dashboard at `url`, and yield each as it appears in the log."""
    if job:
        api, id = send.submit(job, url, driver=MODULE)
    else:
        api, id = jobs_api.JobsApi(url), f"doctor-{secrets.token_hex(3)}"
        environment = entrypoint.runtime_env(api.upload(upload.archive(upload.own_code())))
        api.submit(id, entrypoint.command(MODULE), environment, {})
    count, heard, state = 0, time.monotonic(), api.look_up(id)
    try:
        while True:
            log = api.log(id)  # after the state, so that the log of a job that has ended is whole
            for check in checks_in(log)[count:]:
                count, heard = count + 1, time.monotonic()
                yield check
            if state.status in jobs_api.ENDED or time.monotonic() - heard > QUIET_SECONDS:
                break
            time.sleep(0.5)
            state = api.look_up(id)
    finally:
        if state.status not in jobs_api.ENDED:
            api.stop(id)
    if state.status != "succeeded":
        last = (log.strip() or state.message.strip()).rpartition("\n")[2][:300]
        advice = f"It needs Vitrail's dependencies. `vitrail logs {id} --address {api.url}` has the rest."
        yield Check("head", "failed", f"The checks did not finish on the head ({state.status}): {last} {advice}")


def checks_in(log: str) -> list[Check]:
    """Return the checks in a job's log, leaving out a last line that is not yet complete."""
    whole = log.split("\n")[:-1]
    return [Check(**json.loads(line.removeprefix(MARK))) for line in whole if line.startswith(MARK)]


def _main() -> None:
    from vitrail.jobs.doctor.examine import examine

    entrypoint.enter()
    job = load_job("job.yaml") if Path("job.yaml").exists() else None
    for check in examine(job, os.environ["RAY_ADDRESS"]):
        print(f"\n{MARK}{json.dumps(dataclasses.asdict(check))}", flush=True)


if __name__ == "__main__":
    _main()
