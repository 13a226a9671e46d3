"""Every trial that an output holds: those of the job as it was last run, and those of earlier runs."""

import posixpath
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError, nearest
from vitrail.jobs.output import lease, scores, summary, trial_file
from vitrail.jobs.output.summary import Entry, Summary, entries, trial_folder
from vitrail.model.weights.store import CARD_FILE, TENSOR_FILE


@dataclass(frozen=True)
class TrialRecord:
    """One folder `stages/<stage>/<n>`, and what it holds."""

    stage: str
    folder: str
    current: bool  # whether the job, as it was last run, has it
    status: str  # pending | running | finished | failed | stopped
    metrics: Mapping[str, float]
    files: Mapping[str, int]  # the size of each, by its path within the folder
    facts: Mapping[str, Any]  # trial.json
    selected: bool = False  # whether it has won its sweep

    @property
    def name(self) -> str:
        """Its stage and its number, such as `finetune/2`."""
        return "/".join(self.folder.split("/")[-2:])


def trials_in(output: str) -> list[TrialRecord]:
    """Return an output's trials, by stage and then oldest first."""
    content, is_live = Summary.open(output).snapshot(), lease.is_held(output)
    current = {trial_folder(output, entry): entry for entry in entries(content) if entry.get("folder")}
    found = []
    for stage in dict.fromkeys([*content["stages"], *storage.names(storage.join(output, "stages"))]):
        root, winner = storage.join(output, "stages", stage), content["stages"].get(stage, {}).get("selected")
        for number in sorted(filter(str.isdecimal, storage.names(root)), key=int):
            folder = storage.join(root, number)
            if not trial_file.exists(folder):
                continue
            details, facts = storage.files_below(folder), trial_file.read(folder)
            files = {path: size for path, (size, _) in details.items()}
            if entry := current.get(folder):
                status, metrics = status_of(entry, is_live), entry.get("metrics") or {}
                is_winner = bool(winner) and entry.get("label") == winner
                found.append(TrialRecord(stage, folder, True, status, metrics, files, facts, is_winner))
                continue
            metrics = {}
            for path in sorted(details, key=lambda path: details[path][1]):  # of two scores of one name, the later
                if posixpath.dirname(path) == "scores" and not posixpath.basename(path).startswith("."):
                    metrics |= storage.read_json(storage.join(folder, path), scores.FORMAT)["metrics"]
            metrics = {name: value for name, value in metrics.items() if value is not None}
            is_done = f"weights/{CARD_FILE}" in files if facts["steps"] else bool(metrics)
            status = "finished" if is_done else "stopped"
            found.append(
                TrialRecord(stage, folder, False, "failed" if facts.get("diverged") else status, metrics, files, facts)
            )
    return found


def status_of(entry: Mapping[str, Any], is_live: bool) -> str:
    """Return the status in a summary's entry, or `stopped` if it was cut off."""
    was_cut_off = entry.get("stopped") if entry["status"] == "pending" else entry["status"] == "running" and not is_live
    return "stopped" if was_cut_off else str(entry["status"])


def weights_in(location: str) -> str:
    """Return the weights that `OUTPUT` or `OUTPUT:STAGE` stands for. Any other location is returned as it is.

    An output alone stands for its last stage that trains, and a sweep for its winner.
    """
    if location.startswith(("hf://", "http://", "https://")):
        return location
    output, wanted = storage.resolve(location), None
    if not _is_output(output):
        before, _, wanted = location.rpartition(":")
        if not before or "/" in wanted or storage.exists(output) or not _is_output(output := storage.resolve(before)):
            return location
    shown, stages = storage.redact(output), Summary.open(output).snapshot()["stages"]
    trained = {name: stage for name, stage in stages.items() if stage["kind"] in ("pretrain", "finetune")}
    if not trained:
        raise UserError(f"{shown} has no stage that trains, and so no weights.")
    name = wanted or list(trained)[-1]
    if name not in trained:
        raise UserError(f"{shown} has no stage `{name}` that trains. {nearest(name, trained)}")
    return storage.join(trial_folder(output, _result_of(trained[name], f"The stage {name} of {shown}")), "weights")


def _is_output(location: str) -> bool:
    names = storage.names(location)
    return summary.FILE in names and TENSOR_FILE not in names


def _result_of(stage: Entry, title: str) -> Entry:
    """Return the entry of the one trial that is a stage's result."""
    if stage["status"] != "finished":
        raise UserError(f"{title} has not finished. Run the job again, or name an earlier stage as OUTPUT:STAGE.")
    results: list[Entry] = [
        trial
        for trial in stage.get("trials", [stage])
        if trial["status"] == "finished" and stage.get("selected") in (None, trial.get("label"))
    ]
    if len(results) > 1:
        raise UserError(
            f"{title} has {len(results)} trials, and no `select` to choose one. `vitrail list` shows their folders: "
            "give the `weights` in one."
        )
    return results[0]
