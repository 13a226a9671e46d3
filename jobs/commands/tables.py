"""What the commands print for people to read: results, plans and rows of samples."""

from typing import Any

from rich import box
from rich.console import Console
from rich.table import Column, Table


def print_results(summary: dict[str, Any]) -> None:
    table = Table("Stage", "Status", "Dataset", "Scores", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    weights = []
    for name, stage in summary["stages"].items():
        for entry in stage.get("trials", [stage]):
            title = f"{name} ({entry['label']})" if "label" in entry else name
            status = "reused" if entry["reused"] and entry["status"] == "finished" else entry["status"]
            status += ", selected" * ("label" in entry and entry["label"] == stage.get("selected"))
            for dataset, scores in (_scores(entry["metrics"]) or {"": []}).items():
                table.add_row(title, status, dataset, ", ".join(scores))
                title = status = ""
        weights += [f"Weights of {name}: {stage['weights']}"] if stage.get("weights") else []
    _print(table, *weights)


def _scores(metrics: dict[str, float]) -> dict[str, list[str]]:
    by_dataset: dict[str, list[str]] = {}
    for key, value in metrics.items():
        dataset, _, name = key.partition("/")
        if name.endswith("shot"):
            text = f"{name.replace('shot', '-shot')} {100 * value:.1f} ± {100 * metrics[f'{key}_std']:.1f}%"
        elif name.startswith("top"):
            text = f"top-{name[3:]} {value:.1%}"
        else:
            text = {"loss": f"loss {value:.3f}", "count": f"{value:,.0f} images"}.get(name, "")
        by_dataset.setdefault(dataset, []).extend([text] if text else [])
    return by_dataset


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
    _print(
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


def _print(table: Table, *lines: str) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe gets each row on one line
    console.print(table)
    for line in lines:
        console.print(line, soft_wrap=True)
