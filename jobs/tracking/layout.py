"""The MLflow runs that an output folder stands for: a pure function of its summary and its trials."""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import breakdown, journal, privacy, saved_job, trial_file, wording
from vitrail.jobs.output.summary import has_started, trial_folder

BEST_TAG = "vitrail.best"

TrialReader = Callable[[str], dict[str, Any]]  # a trial's folder -> its trial.json


@dataclass(frozen=True)
class RunRecord:
    """The name, status, parameters, results and files that one MLflow run should hold."""

    key: str  # the same for ever, so that the run can be found again
    parent: str | None  # a key
    name: str
    status: str  # in MLflow's words
    noted_id: str | None  # the run's id as summary.json has it
    stage: str | None = None  # set for a sweep's own run
    folder: str | None = None  # set for a trial's run
    noted_folder: str | None = None  # the same as summary.json has it
    started: float | None = None  # seconds since 1970
    parameters: Mapping[str, Any] = field(default_factory=dict)
    tags: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)  # locations by name, attached once they exist
    breakdowns: Mapping[str, str] = field(default_factory=dict)  # locations, by dataset
    results: Mapping[str, float] = field(default_factory=dict)
    # These may change while it runs, and each new value is a further point.
    reliability: Mapping[str, float] = field(default_factory=dict, compare=False)
    keeps_best: bool = False  # so its results may be those of an earlier step than its last
    best_step: int = 0
    log_model: bool = False
    register: str | None = None
    noted_version: str | None = None  # the registered model, as summary.json has it
    weights: str | None = None


def wanted_runs(output: str, summary: Mapping[str, Any], trial_in: TrialReader) -> list[RunRecord]:
    """Return the runs that the output should have, parents before children. A stage has one once it has started."""
    runs = {run.key: run for run in _runs(output, summary, trial_in)}
    for run in reversed(list(runs.values())):  # a run that is created late still starts with its first trial
        child, parent = runs[run.key], runs.get(run.parent or "")
        if parent and child.started:
            runs[parent.key] = replace(parent, started=min(parent.started or child.started, child.started))
    return list(runs.values())


def _runs(output: str, summary: Mapping[str, Any], trial_in: TrialReader) -> Iterator[RunRecord]:
    job = summary["id"]
    yield RunRecord(
        key=job,
        parent=None,
        name=summary["name"],
        status=_status(summary),
        noted_id=summary.get("mlflow_run_id"),
        tags={"vitrail.error": summary.get("error")},
        files={saved_job.FILE: storage.join(output, saved_job.name_in(summary))},
        results=_headline(summary),
    )
    for name, stage in summary["stages"].items():
        started = [trial for trial in stage.get("trials") or () if has_started(trial)]
        if started:
            yield RunRecord(
                key=f"{job}/{name}",
                parent=job,
                name=name,
                status=_status(stage),
                noted_id=stage.get("mlflow_run_id"),
                stage=name,
                tags=_stage_tags(stage) | {"vitrail.selected": stage.get("selected")},
                results=_scores(stage),
                reliability=_reliability(stage),
            )
            for trial in started:
                is_selected = stage.get("selected") == trial["label"]
                title = ("(best) " if is_selected else "") + _short_label(trial)
                run = _trial_run(output, title, f"{job}/{name}", trial, trial_in)
                run = replace(run, tags={**run.tags, "vitrail.label": trial["label"], BEST_TAG: is_selected or None})
                # The registry's newest version must be the stage's result, never a trial that lost.
                won = stage["status"] == "finished" and stage.get("selected") in (None, trial["label"])
                yield run if won else replace(run, register=None)
        elif has_started(stage):
            yield _trial_run(output, name, job, stage, trial_in)


def _short_label(trial: Mapping[str, Any]) -> str:
    """Return a trial's label with only the last part of each key, as in `lr=0.01`. MLflow cuts long names short."""
    label: str = trial["label"]
    last_parts = {key: key.rpartition(".")[2] for key in trial.get("settings") or ()}
    for key, last in last_parts.items():
        if list(last_parts.values()).count(last) == 1:
            label = re.sub(rf"(^|, ){re.escape(key.removesuffix(last))}(?={re.escape(last)}=)", r"\1", label)
    return label


def _trial_run(output: str, name: str, parent: str, entry: Mapping[str, Any], trial_in: TrialReader) -> RunRecord:
    folder = trial_folder(output, entry)
    trial = trial_in(folder)
    if entry["status"] != "running":
        trial = trial_file.as_run(trial, entry, folder)
    files = [storage.join(folder, name) for name in (trial_file.FILE, privacy.BATCH_PICTURE)] + privacy.pictures(folder)
    facts = {key: trial.get(key) for key in ("kind", "steps", "train_samples", "images_seen", "flops", "source")}
    return RunRecord(
        key=trial["id"],
        parent=parent,
        name=name,
        status=_status(entry),
        noted_id=entry.get("mlflow_run_id"),
        folder=folder,
        noted_folder=entry["folder"],
        started=trial.get("started", trial.get("created")),
        parameters=trial["settings"],
        tags=_stage_tags(entry)
        | {"vitrail": facts | {"folder": folder, "model": trial.get("model")}}
        | {"version": trial.get("versions"), "data": trial.get("data")},
        files={location.rpartition("/")[2]: location for location in files},
        breakdowns=breakdown.locations(folder, entry),
        results=_scores(entry),
        keeps_best=bool(trial["settings"].get("keep_best")),
        best_step=entry.get("best_step") or 0,
        reliability=_reliability(entry),
        log_model=entry["status"] == "finished" and bool(trial.get("log_model") or trial.get("register")),
        register=trial.get("register"),
        noted_version=entry.get("registered"),
        weights=(entry.get("weights") or "").replace(entry["folder"], folder) or None,
    )


def _scores(entry: Mapping[str, Any]) -> dict[str, float]:
    scores = dict(entry.get("metrics") or {}) if entry["status"] == "finished" else {}
    return journal.renamed_for_charts(scores) if entry.get("steps") else scores


def _reliability(entry: Mapping[str, Any]) -> dict[str, float]:
    return {key: entry[key] for key in ("restarts", "goodput") if entry.get(key) is not None}


def _headline(summary: Mapping[str, Any]) -> dict[str, float]:
    """Return each stage's main scores, prefixed by the stage's name.

    A finished job also has its last network's scores with no prefix, so that jobs can be compared.
    """
    stages = summary["stages"]
    by_stage = {}
    for name, stage in stages.items():
        scores = _scores(stage)
        if headline := wording.headline(scores):
            by_stage[name] = headline | wording.seen_counts(scores)
    results = {f"{name}/{key}": value for name, scores in by_stage.items() for key, value in scores.items()}
    if by_stage and summary["status"] == "finished":
        with_weights = [name for name in by_stage if stages[name].get("weights")]
        last_stage = with_weights[-1] if with_weights else list(by_stage)[-1]
        results |= by_stage[last_stage]
    return results


def _stage_tags(entry: Mapping[str, Any]) -> dict[str, Any]:
    return {f"vitrail.{key}": entry.get(key) for key in ("error", "weights", "best_step")}


def _status(entry: Mapping[str, Any]) -> str:
    # What has a run and is pending was interrupted, and has not been taken up again.
    return {"running": "RUNNING", "finished": "FINISHED", "failed": "FAILED"}.get(entry["status"], "KILLED")
