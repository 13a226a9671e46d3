"""What the commands print for people to read: plans and rows of samples."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_plan(plan: dict[str, Any]) -> None:
    numbers = ("Classes", "Parameters", "Steps", "Epochs", "FLOPs", "Workers", "CPUs", "Memory", "Requests/s", "MB/s")
    columns = (Column(name, justify="right", no_wrap=True) for name in numbers)
    table = Table("Stage", "Model", *columns, box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    outlooks = []
    for name, stage in plan["stages"].items():
        for each in stage.get("trials", [stage]):
            title = f"{name} ({each['label']})" if "label" in each else name
            outlooks.append((each["action"], f"{title}: {each['reason']}."))
            trains = each["steps"] > 0
            training = [f"{each['steps']:,}", f"{each['epochs']:,.2f}", f"{each['flops']:.2e}"] if trains else [""] * 3
            reads = (
                [f"{each['requests_per_second']:,.0f}", f"{each['read_bytes_per_second'] / 1e6:,.0f}"] if trains else []
            )
            table.add_row(
                title,
                f"{each['model']}, {each['resolution']} px",
                f"{each['classes']:,}" if each["classes"] else "",
                f"{each['parameters']:,}",
                *training,
                str(each["workers"]),
                f"{each['cpus']:g}",
                f"{each['memory_bytes_per_worker'] / 2**30:,.2f} GiB",
                *reads,
            )
    actions = {action for action, _ in outlooks}
    verdict = "`run` would stop at an unfinished stage" if "refuse" in actions else "The job is sound"
    print_table(
        table,
        *([line for _, line in outlooks] if actions != {"new"} else ["Nothing is reused: every stage is new."]),
        f"{verdict}. Its training takes {plan['flops']:.2e} FLOPs in all.",
        "Memory is an estimate for each worker; micro_batch_size lowers it. With `workers` unset it is for one.",
        "Requests/s and MB/s are what storage must serve if each worker is an H100 at 40% of its peak.",
    )


def print_row(*cells: str) -> None:
    print("\t".join(map(printable, cells)))


def printable(text: str) -> str:
    """Keys and class names come from the data, and must neither steer the terminal nor break a row."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def print_table(table: Table, *lines: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe gets each row on one line
    console.print(table)
    for line in lines:
        console.print(line, soft_wrap=True)
