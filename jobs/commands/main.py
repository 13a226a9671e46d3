"""The command line's entry point: its commands, its log and its exit statuses."""

import logging
import sys
from typing import Annotated

import typer

import vitrail
from vitrail.errors import exit_status, explained
from vitrail.jobs.commands import data, doctor, history, init, job, recipes, remote, report, tracking, weights
from vitrail.jobs.commands.encoding import use_utf8
from vitrail.jobs.log import Printer

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    *(init.init, job.demo, recipes.recipes, recipes.schema, job.plan, doctor.doctor, job.run, job.peek),
    *(data.pack, data.index, data.inspect),
    *(remote.submit, remote.status, remote.logs, remote.stop),
    *(weights.predict, weights.export, weights.import_),
    *(history.list_, history.clean, report.report, tracking.ui, tracking.sync),
):
    first_sentence = (command.__doc__ or "").partition(". ")[0].rstrip(".") + "."
    app.command(command.__name__.rstrip("_"), short_help=first_sentence)(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"vitrail {vitrail.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train vision backbones from labels, captions or neither, on one machine or on a Ray cluster."""


def main() -> None:
    """Run the command line. An error is printed without secrets, and decides the exit status."""
    use_utf8()
    logger = logging.getLogger("vitrail")
    logger.handlers, logger.propagate = [Printer()], False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="vitrail")
    except Exception as error:
        from vitrail.cluster.storage import redact
        from vitrail.jobs.driver.stopping import Stopped

        failure = explained(error)
        print(redact(str(failure) if isinstance(error, Stopped) else f"error: {failure}"), file=sys.stderr)
        sys.exit(exit_status(failure))
