"""Prints a job's scores when it ends, where its results are, and the commands to try next."""

import shlex
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from rich import box
from rich.table import Table

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.commands.tables import print_table, printable
from vitrail.jobs.output import wording
from vitrail.jobs.output.summary import Entry, entries
from vitrail.model.weights.store import CARD_FILE, read_card


def print_results(summary: dict[str, Any]) -> None:
    """Print a finished job's table of scores, where its results are, and the commands to try next."""
    table = Table("Stage", "Status", "Dataset", "Scores", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for title, entry, is_selected in _trials(summary):
        status = "reused" if entry["reused"] and entry["status"] == "finished" else entry["status"]
        if is_selected:
            status += ", selected"
        if entry.get("best_step") is not None:
            status += f", best at step {entry['best_step']}"
        for dataset, scores in (wording.by_dataset(entry["metrics"]) or {"": ""}).items():
            table.add_row(title, status, dataset, scores)
            title = status = ""
    lines = ("", *_places(summary), "", "Next:", *_next_commands(summary))
    print_table(table, *(printable(line) for line in lines))


def _trials(summary: dict[str, Any]) -> Iterator[tuple[str, Entry, bool]]:
    for name, stage in summary["stages"].items():
        for entry in stage.get("trials", [stage]):
            title = f"{name} ({entry['label']})" if "label" in entry else name
            yield title, entry, "label" in entry and entry["label"] == stage.get("selected")


def _places(summary: dict[str, Any]) -> Iterator[str]:
    """Yield a line for each place that holds a result. Of a sweep with a winner, only the winner's are given."""
    losers = [trial for stage in summary["stages"].values() if stage.get("selected") for trial in stage["trials"]]
    for title, entry, is_selected in _trials(summary):
        if is_selected or entry not in losers:
            if weights := entry.get("weights"):
                yield f"Weights of {title}: {storage.redact(weights)}"
            for dataset, location in (entry.get("predictions") or {}).items():
                yield f"Predictions of {title} for {dataset}: {storage.redact(location)}"
            if registered := entry.get("registered"):
                yield f"Registered {title} in MLflow as models:/{registered}"
    if link := wording.mlflow_link(summary):
        yield link


def _next_commands(summary: dict[str, Any]) -> Iterator[str]:
    def command(*words: str) -> str:
        return "  " + shlex.join(["vitrail", *map(storage.redact, words)])

    folder = next(entry["folder"] for entry in entries(summary) if entry.get("folder"))
    output = folder.rsplit("/", 3)[0]
    yield command("report", output)
    training = [name for name, stage in summary["stages"].items() if stage["kind"] in ("pretrain", "finetune")]
    if trained := [name for name in training if summary["stages"][name].get("weights")]:
        weights = output if trained[-1] == training[-1] else f"{output}:{trained[-1]}"
        with suppress(OSError, UserError):  # the job has ended well, even if the store now fails
            card = read_card(storage.join(summary["stages"][trained[-1]]["weights"], CARD_FILE))
            if card.get("text"):
                yield command("predict", weights, "IMAGE...", "--classes", "cat,dog")
            elif card["architecture"]["classes"]:
                yield command("predict", weights, "IMAGE...")
        yield command("export", weights, "exported", "--format", "onnx")
