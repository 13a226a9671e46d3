"""`vitrail submit`, `status`, `logs` and `stop`: a job on a Ray cluster, from anywhere that reaches its dashboard."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated

import typer

log = logging.getLogger(__name__)

CHECK_SECONDS = 45

Id = Annotated[str, typer.Argument(metavar="ID", help="The ID that `submit` printed.")]
KnownAddress = Annotated[
    str | None,
    typer.Option("--address", metavar="URL", help="The cluster's dashboard. Default: the one the job was sent to."),
]


def submit(
    job: Annotated[str, typer.Argument(metavar="JOB", help="The job file.")],
    address: Annotated[
        str,
        typer.Option(
            metavar="URL", envvar="RAY_API_SERVER_ADDRESS", help="The cluster's dashboard, as in http://127.0.0.1:8265."
        ),
    ],
    overrides: Annotated[list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Such as workers=16.")] = None,
    wait: Annotated[bool, typer.Option("--wait", help="Stream the log, and exit with the job's status.")] = False,
    restart: Annotated[list[str] | None, typer.Option(metavar="STAGE", help="Start this stage afresh.")] = None,
) -> None:
    """Run or resume a job on a Ray cluster, and print its ID."""
    from vitrail.jobs.settings.jobfile import load_job
    from vitrail.jobs.submission import progress, send

    api, id = send.submit(load_job(job, overrides or ()), address, restart or ())
    print(id, flush=True)
    with _detachable(id):
        if wait:
            progress.raise_failure(api, api.follow(id, lambda text: typer.echo(text, nl=False, err=True)))
        else:
            state = "has passed its checks" if progress.await_checks(api, id, CHECK_SECONDS) else "is starting"
            log.info("The job %s. See `vitrail status %s` and `vitrail logs %s --follow`.", state, id, id)


def status(id: Id, address: KnownAddress = None) -> None:
    """Show a submitted job's stages: step, speed, time left and bottleneck."""
    from vitrail.jobs.submission import progress

    api = progress.cluster_of(id, address)
    job = api.look_up(id)
    print(progress.describe(job, progress.fetch(api, job), time.time()))


def logs(
    id: Id,
    address: KnownAddress = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Keep printing until the job ends.")] = False,
) -> None:
    """Print a submitted job's log."""
    from vitrail.jobs.submission import progress

    api = progress.cluster_of(id, address)
    if follow:
        with _detachable(id):
            api.follow(id, lambda text: typer.echo(text, nl=False))
    else:
        typer.echo(api.log(id), nl=False)


def stop(id: Id, address: KnownAddress = None) -> None:
    """Stop a submitted job at a checkpoint. Submitting it again resumes it."""
    from vitrail.cluster.jobs_api import ENDED
    from vitrail.cluster.ray.entrypoint import STOP_SECONDS
    from vitrail.errors import RunError
    from vitrail.jobs.submission import progress

    api = progress.cluster_of(id, address)
    deadline = time.monotonic() + STOP_SECONDS + 60
    if api.look_up(id).status not in ENDED:
        log.info("Stopping %s. It has up to %d s to save a checkpoint.", id, STOP_SECONDS)
    while (job := api.look_up(id)).status not in ENDED:
        if time.monotonic() > deadline:
            raise RunError(f"The job {id} is still {job.status}. See `vitrail logs {id}`.")
        api.stop(id)  # each time, since Ray drops the request for a job that it has not started yet
        time.sleep(1)
    print(f"{id}: {job.status}")


@contextmanager
def _detachable(id: str) -> Iterator[None]:
    try:
        yield
    except KeyboardInterrupt:
        log.info("The job goes on. `vitrail stop %s` stops it.", id)
        raise typer.Exit(130) from None
