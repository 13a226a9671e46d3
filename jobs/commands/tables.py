"""Prints plans, tables and rows of samples for people to read."""

import math
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table

from vitrail.pipeline.decoding.crop import in_pixels


def print_plan(plan: dict[str, Any]) -> None:
    """Print the result of `planning.plan.plan`: tables of sizes and of speeds, and what would be reused."""
    sizes = _table("Stage", "Model", "Classes", "Parameters", "Steps", "Epochs", "FLOPs", "Workers", "CPUs", "Memory")
    speeds = _table("Estimate", "Bound by", "Images/s", "Time", "Next bound", "Decoding cores", "Requests/s", "MB/s")
    outlooks, unknown = [], {}
    for name, stage in plan["stages"].items():
        for trial in stage.get("trials", [stage]):
            title = f"{name} ({trial['label']})" if "label" in trial else name
            outlooks.append((trial["action"], f"{title}: {trial['reason']}."))
            if awaited := " and ".join(trial["awaits"]):
                unknown[name] = (
                    f"{name}: its images are not known until {awaited} has run. Its figures assume that all are kept, "
                    "and its scored images are yet to be checked against them."
                )
            trains = trial["steps"] > 0
            training = (
                [f"{trial['steps']:,}", f"{trial['epochs']:,.2f}", f"{trial['flops']:.2e}"] if trains else [""] * 3
            )
            sizes.add_row(
                title,
                f"{trial['model']}, {in_pixels(trial['resolution'])}",
                f"{trial['classes']:,}" if trial["classes"] else "",
                f"{trial['parameters']:,}",
                *training,
                str(trial["workers"]),
                f"{trial['cpus']:g}",
                f"{trial['memory_bytes_per_worker'] / 2**30:,.2f} GiB",
            )
            if trains:
                speeds.add_row(title, *_speed(trial))
            if trains and (later := trial["estimate"]["later_epochs"]):
                from_step = f"  cached, from step {later['from_step']:,}"
                speeds.add_row(from_step, later["bound"], f"{later['images_per_second']:,.0f}", "", _next_bound(later))
    actions = {action for action, _ in outlooks}
    verdict = "`run` would stop at an unfinished stage" if "refuse" in actions else "The job is sound"
    print_table(
        sizes,
        "Memory is an estimate for each worker, in passes that fit gpu_gib. With `workers` unset it is for one.",
        *unknown.values(),
        "",
    )
    if speeds.rows:
        assumed = ", ".join(f"{name}={value:g}" for name, value in plan["assumed"].items())
        note = "Speed is an estimate for H100s, by arithmetic that no GPU has checked. --assume changes these:"
        print_table(speeds, f"{note} {assumed}.", "")
    if actions == {"new"}:
        print("Nothing is reused: every stage is new.")
    else:
        for _, line in outlooks:
            print(line)
    print(f"{verdict}. Its training takes {plan['flops']:.2e} FLOPs in all.")


def _table(first: str, second: str, *numbers: str) -> Table:
    columns = (Column(name, justify="right", no_wrap=True) for name in numbers)
    return Table(first, second, *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)


def _speed(figures: dict[str, Any]) -> list[str]:
    estimate = figures["estimate"]
    size, unit = 1, "s"
    for larger_size, larger_unit in ((60, "min"), (3600, "h"), (86400, "d")):
        if estimate["seconds"] >= 2 * larger_size:
            size, unit = larger_size, larger_unit
    return [
        estimate["bound"],
        f"{estimate['images_per_second']:,.0f}",
        f"{estimate['seconds'] / size:,.1f} {unit}",
        _next_bound(estimate),
        f"{math.ceil(estimate['decode_cores']):,}",
        f"{figures['requests_per_second']:,.0f}",
        f"{figures['read_bytes_per_second'] / 1e6:,.0f}",
    ]


def _next_bound(estimate: dict[str, Any]) -> str:
    rate, part = min((rate, part) for part, rate in estimate["ceilings"].items() if part != estimate["bound"])
    return f"{part} at {rate:,.0f}"


def print_row(*cells: str) -> None:
    """Print the cells as one line, with tabs between them."""
    print("\t".join(map(printable, cells)))


def printable(text: str) -> str:
    """Escape unprintable characters, so that names from the data neither steer the terminal nor break a row."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_table(table: Table, *lines: str) -> None:
    """Print a table, and then `lines` without wrapping them."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe gets each row on one line
    console.print(table)
    for line in lines:
        console.print(line, soft_wrap=True)
