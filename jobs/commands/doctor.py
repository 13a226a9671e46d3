"""`vitrail doctor`."""

import dataclasses
import json
import shutil
import sys
import textwrap
from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from vitrail.errors import RunError, UserError
from vitrail.jobs.commands.job import Overrides
from vitrail.jobs.commands.tables import printable

if TYPE_CHECKING:
    from vitrail.jobs.preflight.checks import Check

_COLOURS = {"ok": "green", "warning": "yellow", "failed": "red", "skipped": None}


def doctor(
    job: Annotated[
        str | None, typer.Argument(metavar="[JOB]", help="A job file, to try its data, output and needs too.")
    ] = None,
    overrides: Overrides = None,
    address: Annotated[
        str | None,
        typer.Option(
            metavar="URL", help="A Ray cluster: its dashboard's URL, auto, or host:port. Default: this machine."
        ),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Try the machines before a job does. Exits with 2 if a check fails."""
    checks = []
    for check in _checks(job, overrides or [], address):
        checks.append(check)
        if not as_json:
            _print(check)
    counts = Counter[str](check.status for check in checks)
    if as_json:
        typer.echo(json.dumps({"checks": [dataclasses.asdict(check) for check in checks]}, indent=1))
    else:
        typer.echo("\n" + ", ".join(f"{counts[status]} {status}" for status in _COLOURS if counts[status]) + ".")
    raise typer.Exit(2 if counts["failed"] else 0)


def _checks(path: str | None, overrides: list[str], address: str | None) -> Iterator["Check"]:
    from vitrail.cluster import storage
    from vitrail.jobs.preflight.checks import Check, cause
    from vitrail.jobs.settings.jobfile import load_job

    try:
        job = load_job(path, overrides) if path else None
    except UserError as error:
        yield Check("job", "failed", cause(error))
        return
    if address and storage.is_remote(address):
        from vitrail.jobs.doctor.remote import examine_through

        try:
            yield from examine_through(job, address)
        except (UserError, RunError) as error:
            yield Check("head", "failed", cause(error))
    else:
        from vitrail.jobs.doctor.examine import examine

        yield from examine(job, address)


def _print(check: "Check") -> None:
    detail, indent = printable(check.detail), 24
    if sys.stdout.isatty():
        width = max(40, shutil.get_terminal_size().columns - indent)
        detail = f"\n{'':{indent}}".join(textwrap.wrap(detail, width, break_long_words=False, break_on_hyphens=False))
    typer.echo(f"{typer.style(f'{check.status:9}', fg=_COLOURS[check.status])}{check.name:15}{detail}")
