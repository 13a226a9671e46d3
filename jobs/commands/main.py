"""The command line's entry point: its commands, its log and its exit statuses."""

import logging
import sys
from typing import Annotated

import typer

import vitrail
from vitrail.errors import exit_status, explained
from vitrail.jobs.commands import data, doctor, init, job, recipes, remote, report, tracking, weights
from vitrail.jobs.commands.encoding import use_utf8

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)

for command in (
    *(init.init, job.demo, recipes.recipes, job.plan, doctor.doctor, job.run, job.peek),
    *(data.pack, data.index, data.inspect),
    *(remote.submit, remote.status, remote.logs, remote.stop),
    *(weights.predict, weights.export),
    *(report.report, tracking.ui, tracking.sync),
):
    app.command(short_help=(command.__doc__ or "").partition(". ")[0].rstrip(".") + ".")(command)


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"vitrail {vitrail.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Show the version.")] = False,
) -> None:
    """Train Vision Transformers on Ray, from WebDataset shards, tracked in MLflow."""


class _Log(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from vitrail.cluster.storage import redact

        prefix = "warning: " if record.levelno >= logging.WARNING else ""
        # Looked up each time, because a progress bar stands in for it so that lines appear above the bar.
        print(prefix + redact(record.getMessage()), file=sys.stderr, flush=True)


def main() -> None:
    """Run the command line. An error is printed without secrets, and decides the exit status."""
    use_utf8()
    logger = logging.getLogger("vitrail")
    logger.handlers, logger.propagate = [_Log()], False
    logger.setLevel(logging.INFO)
    try:
        app(prog_name="vitrail")
    except Exception as error:
        from vitrail.cluster.storage import redact

        failure = explained(error)
        print(redact(f"error: {failure}"), file=sys.stderr)
        sys.exit(exit_status(failure))
