"""Which files of an output its job no longer needs, and their removal. Only files that Vitrail makes are touched."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import saved_job, trial_file
from vitrail.jobs.output.history import TrialRecord, trials_in
from vitrail.jobs.output.summary import Summary, entries

_OF_A_TRIAL = re.compile(
    r"(trial|best|uptime)\.json|batch\.png"
    r"|journal/\d+-[0-9a-f]+\.json"
    r"|checkpoints/[^/]+/(committed\.json|damaged\.txt|\.metadata|[\d-]+\.bin|[\d_]+\.distcp)"
    r"|(last-good-)?weights/(model\.json|model\.safetensors|tokenizer/[^/]+)"
    r"|(scores|breakdowns)/[\w-]+-[0-9a-f]{16}\.json"
    r"|predictions/([\w-]+\.(parquet|kept)|[\w-]+-[0-9a-f]{16}(-labelled)?/.+)"
    r"|pictures/([\w-]+-\d{7}|(curated|predicted)-[\w-]+)\.png"
    r"|shuffle/.+"
    r"|(.+/)?\..+\.[0-9a-f]{32}\.part"  # what a killed writer left
)
_CACHES = {
    "features": re.compile(r"[0-9a-f]{32}-[0-9a-f]{32}-\d+\.safetensors|curate-[0-9a-f]+/.+"),
    "logs": re.compile(r"ray-\d{8}-\d{6}\.log"),
}


@dataclass(frozen=True)
class Removal:
    """Files that can go from one folder: a trial that is not current, or a cache."""

    title: str
    folder: str
    files: Mapping[str, int]  # the size of each, by its path within the folder
    others: tuple[str, ...] = ()  # files there that Vitrail did not make, which stay

    @property
    def bytes(self) -> int:
        """The space that it frees."""
        return sum(self.files.values())

    def carry_out(self) -> None:
        """Remove the files. A trial is retired first, so that one that is half removed is never reused."""
        if trial_file.FILE in self.files:
            trial_file.write(self.folder, trial_file.read(self.folder) | {"retired": True})
        for path in sorted(self.files, key=lambda path: path == trial_file.FILE):
            storage.remove_file(storage.join(self.folder, path))
        if not storage.is_remote(self.folder):
            for folder, _, _ in os.walk(self.folder, topdown=False):
                with suppress(OSError):  # it is not empty
                    os.rmdir(folder)


def removals(output: str) -> tuple[list[Removal], dict[str, str]]:
    """Return what can go from an output, and by name why each other trial that is not current stays."""
    content, trials = Summary.open(output).snapshot(), trials_in(output)
    job_text = storage.read(storage.join(output, saved_job.name_in(content))).decode()
    reasons = dict(_reasons_to_keep(trials, content, job_text))
    found = [
        _removal(trial.name, trial.folder, trial.files, _OF_A_TRIAL)
        for trial in trials
        if not trial.current and trial.name not in reasons
    ]
    for name, pattern in _CACHES.items():
        folder = storage.join(output, name)
        found.append(
            _removal(name, folder, {path: size for path, (size, _) in storage.files_below(folder).items()}, pattern)
        )
    return [removal for removal in found if removal.files], reasons


def _removal(title: str, folder: str, files: Mapping[str, int], ours: re.Pattern[str]) -> Removal:
    own = {path: size for path, size in files.items() if ours.fullmatch(path)}
    return Removal(title, folder, own, tuple(path for path in files if path not in own))


def _reasons_to_keep(trials: list[TrialRecord], summary: Mapping[str, Any], job: str) -> Iterator[tuple[str, str]]:
    """Yield the name of each trial that is not current and is needed all the same, with the reason."""
    placed = {entry["folder"].split("/")[-2] for entry in entries(summary) if entry.get("folder")}
    for trial in trials:
        if trial.current:
            continue
        if trial.stage in summary["stages"] and trial.stage not in placed:
            yield trial.name, "the job stopped before this stage, and may reuse it"
        elif re.search(rf"stages/{re.escape(trial.name)}(?!\d)", job):
            yield trial.name, "the job names a file in it"
        elif trial.facts.get("register") and trial.status == "finished":
            yield trial.name, f"it has `register: {trial.facts['register']}`"
