"""`vitrail list` and `vitrail clean`."""

from contextlib import nullcontext
from typing import Annotated

import typer

from vitrail.errors import UserError

Output = Annotated[str, typer.Argument(metavar="OUTPUT", help="A job's output: a folder or a URL.", show_default=False)]


def list_(output: Output, as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False) -> None:
    """List every trial that an output holds, with its scores and the settings that differ."""
    from rich import box
    from rich.table import Column, Table

    from vitrail.cluster import storage
    from vitrail.jobs.commands.tables import print_table, printable
    from vitrail.jobs.output import wording
    from vitrail.jobs.output.history import trials_in
    from vitrail.jobs.report.earlier import described, differences, started

    location = storage.resolve(output)
    trials = trials_in(location)
    if as_json:
        rows = [
            {key: getattr(trial, key) for key in ("stage", "current", "status", "metrics", "selected")}
            | {"folder": storage.redact(trial.folder), "bytes": sum(trial.files.values())}
            | {"label": trial.facts["label"], "differences": differences(trial, trials)}
            for trial in trials
        ]
        typer.echo(storage.to_json({"trials": rows}, indent=1))
        return
    columns = (Column(name, overflow="fold") for name in ("Trial", "Status", "Started", "Size", "Scores", "Settings"))
    table = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for trial in trials:
        status = [trial.status, *(["current"] if trial.current else []), *(["selected"] if trial.selected else [])]
        settings = described(trial, trials)
        size, scores = _size(sum(trial.files.values())), wording.brief(trial.metrics)
        table.add_row(*map(printable, (trial.name, ", ".join(status), started(trial), size, scores, settings)))
    print_table(table, "", printable(f"They are in {storage.redact(location)}/stages."))


def clean(
    output: Output, dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False
) -> None:
    """Remove an output's caches, and its trials that are not current."""
    from vitrail.cluster import storage
    from vitrail.jobs.commands.tables import printable
    from vitrail.jobs.output import lease
    from vitrail.jobs.output.cleaning import removals
    from vitrail.jobs.output.summary import Summary
    from vitrail.pipeline.sources.account import some

    location = storage.resolve(output)
    Summary.open(location)  # so that nothing is written to a folder that is no output
    if lease.is_held(location):
        raise UserError(f"A job is running in {storage.redact(location)}. Let it finish, or stop it first.")
    with nullcontext() if dry_run else lease.hold(location, lambda: None):
        found, reasons = removals(location)
        for name, reason in reasons.items():
            typer.echo(printable(f"Keeping {name}: {reason}."))
        for removal in found:
            if not dry_run:
                removal.carry_out()
            others = f", but not your {some(removal.others)}" if removal.others else ""
            typer.echo(
                printable(
                    f"{'Would remove' if dry_run else 'Removed'} {removal.title} ({_size(removal.bytes)}){others}."
                )
            )
    freed = _size(sum(removal.bytes for removal in found))
    typer.echo(f"{'That would free' if dry_run else 'Freed'} {freed}." if found else "There is nothing to remove.")


def _size(count: int) -> str:
    for unit, letter in ((1e12, "TB"), (1e9, "GB"), (1e6, "MB")):
        if count >= unit:
            return f"{count / unit:.1f} {letter}"
    return f"{count / 1e3:.1f} kB"
