"""Reads outputs into plain values: each trial, with the trials that it descends from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import yaml

from vitrail import job_keys
from vitrail.cluster import storage
from vitrail.jobs.output import breakdown, journal, lease, report_files, saved_job, trial_file
from vitrail.jobs.output.summary import Summary, has_started, trial_folder
from vitrail.jobs.report.naming import phrase
from vitrail.jobs.settings import sweep
from vitrail.jobs.settings.document import flattened
from vitrail.jobs.stages import KINDS
from vitrail.jobs.stages.stage import Stage

# Settings that say how a trial is run or what it is scored on, and not what it learns.
INCIDENTAL_KEYS = {"seed", "kind", "from"} | {
    key for kind in KINDS.values() for key, _, marks in job_keys.keys(kind) if job_keys.INCIDENTAL in marks
} - {"eval_resize", "eval_crop"}


@dataclass(frozen=True, eq=False)
class StoredTrial:
    """A trial as its output records it, linked to the trial that it started from."""

    output: str  # its title
    stage: str
    swept: Mapping[str, Any]  # empty outside a sweep
    status: str  # running | finished | failed | stopped
    error: str | None
    selected: bool | None  # None where the stage selects nothing
    metrics: Mapping[str, float]
    folder: str
    facts: Mapping[str, Any]  # trial.json
    device_hours: float | None
    restarts: int | None
    goodput: float | None
    upstream: StoredTrial | None
    best_step: int | None  # with `keep_best`
    breakdowns: Mapping[str, str]  # locations, by dataset
    predictions: tuple[str, ...]  # the datasets that have them

    @property
    def kind(self) -> type[Stage]:
        """The class of the trial's kind of stage, such as `Pretrain`."""
        return KINDS[self.facts["kind"]]

    @property
    def label(self) -> str:
        """The trial's swept values as text, such as `lr=0.001`."""
        return phrase(self.swept, self.swept)

    @property
    def chain(self) -> tuple[StoredTrial, ...]:
        """The trials of this output that led to this one, from the first to this one itself."""
        return (*self.upstream.chain, self) if self.upstream else (self,)

    @property
    def seeds(self) -> tuple[Any, ...]:
        """The seed of each trial in the chain."""
        return tuple(trial.facts["settings"].get("seed") for trial in self.chain)

    @property
    def training_sets(self) -> list[str]:
        """The names of the datasets that the trial trained on."""
        train = self.facts["settings"].get("train") or []
        return [train] if isinstance(train, str) else list(train)

    def title(self, with_output: bool) -> str:
        """Return the stage's name with the trial's label, after the output's title if several are compared."""
        return (f"{self.output} / " if with_output else "") + self.stage + (f" ({self.label})" if self.swept else "")

    def recipe(self) -> dict[str, Any]:
        """Return the settings and data that decide this trial's own work, its seed aside, by dotted key."""
        settings = {key: value for key, value in self.facts["settings"].items() if key not in INCIDENTAL_KEYS}
        if train := settings.get("train"):
            weighted = isinstance(train, Mapping) and len(train) > 1 and None not in train.values()
            settings["train"] = " + ".join(
                f"{train[name]:g} {name}" if weighted else name for name in self.training_sets
            )
        digests = "+".join(self.facts["data"].get(name, "")[:8] for name in self.training_sets)
        return flattened(settings) | {"training images": self.facts["train_samples"], "data": digests}


@dataclass(frozen=True)
class Output:
    """A job's output folder, with the trials that have started in it."""

    location: str
    title: str
    status: str
    job: Mapping[str, Any]  # as it was last run
    trials: tuple[StoredTrial, ...]
    waiting: tuple[str, ...]  # stages that have not started
    stamp: str  # a digest of its results


def read_outputs(locations: list[str]) -> list[Output]:
    """Read the outputs at `locations`. Each is titled by its job's name, or by its location if two share a name."""
    summaries = {location: Summary.open(location).snapshot() for location in locations}
    names = [summary["name"] for summary in summaries.values()]
    titles = _short_names(list(summaries)) if len(set(names)) < len(names) else names
    return [_read(*pair, title) for pair, title in zip(summaries.items(), titles, strict=True)]


def _short_names(locations: list[str]) -> list[str]:
    """Return the shortest tails of the paths that tell them all apart."""
    parts = [storage.redact(location).split("/") for location in locations]
    for length in range(1, max(map(len, parts))):
        tails = ["/".join(part[-length:]) for part in parts]
        if len(set(tails)) == len(tails):
            return tails
    return ["/".join(part) for part in parts]


def _read(location: str, summary: Mapping[str, Any], title: str) -> Output:
    live = lease.is_held(location)

    def status(entry: Mapping[str, Any]) -> str:
        cut_off = entry["status"] == "pending" or (entry["status"] == "running" and not live)
        return "stopped" if cut_off else str(entry["status"])

    started = list(_started(summary))
    folders = [trial_folder(location, entry) for _, _, entry in started]
    with ThreadPoolExecutor(16) as pool:
        stored = list(pool.map(_stored, folders))
    trials: dict[str, StoredTrial] = {}
    for (name, stage, entry), folder, (facts, hours) in zip(started, folders, stored, strict=True):
        trials[folder] = StoredTrial(
            output=title,
            stage=name,
            swept=sweep.brief(entry.get("settings") or {}, [rival["settings"] for rival in stage.get("trials", ())]),
            status=status(entry),
            error=entry.get("error"),
            selected=entry.get("label") == stage["selected"] if stage.get("selected") else None,
            metrics=entry.get("metrics") or {},
            folder=folder,
            facts=trial_file.as_run(facts, entry, folder),
            device_hours=hours,
            restarts=entry.get("restarts"),
            goodput=entry.get("goodput"),
            upstream=trials.get(storage.join(location, facts.get("source") or "")),
            best_step=entry.get("best_step"),
            breakdowns={k: v for k, v in breakdown.locations(folder, entry).items() if storage.exists(v)},
            predictions=tuple(entry.get("predictions") or ()),
        )
    job = yaml.safe_load(storage.read(storage.join(location, saved_job.name_in(summary))))
    waiting = tuple(name for name in summary["stages"] if name not in {stage for stage, _, _ in started})
    return Output(
        location, title, status(summary), job, tuple(trials.values()), waiting, report_files.stamp_for(summary)
    )


def _started(summary: Mapping[str, Any]) -> Iterator[tuple[str, Mapping[str, Any], Mapping[str, Any]]]:
    """Yield the stage's name, the stage's entry and the trial's entry for each trial that has started."""
    for name, stage in summary["stages"].items():
        for entry in stage.get("trials") or [stage]:
            if has_started(entry):
                yield name, stage, entry


def _stored(folder: str) -> tuple[dict[str, Any], float | None]:
    """Return a trial's trial.json and its device-hours. These are cumulative, so the last record has them."""
    facts = trial_file.read(folder)
    for segment in reversed(journal.segments(folder)):
        for record in reversed(journal.read_segment(segment)):
            if "speed/device_hours" in record.metrics:
                return facts, record.metrics["speed/device_hours"]
    return facts, None
