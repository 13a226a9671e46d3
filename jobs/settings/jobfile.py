"""A job file, checked and with its locations made absolute."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from vitrail import job_keys, job_schema
from vitrail.cluster import storage
from vitrail.errors import UserError, nearest
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.output.saved_job import as_yaml
from vitrail.jobs.settings import document, sweep
from vitrail.jobs.settings.job import FORMAT, JobSettings
from vitrail.jobs.stages import KINDS
from vitrail.jobs.stages.stage import Stage
from vitrail.model.objectives import names_weights
from vitrail.pipeline.sources.files import split_patterns


@dataclass(frozen=True)
class Variant:
    """A stage with one combination of its sweep filled in."""

    swept: dict[str, Any]
    brief: dict[str, Any]  # the same, as its label has it
    settings: Stage


@dataclass(frozen=True)
class SweptStage:
    """A stage of a job, with its settings for each combination of its sweep."""

    name: str
    kind: str
    variants: tuple[Variant, ...]  # one, with nothing swept, if the stage has no sweep
    select: str | None


@dataclass(frozen=True, kw_only=True)
class Job(JobSettings):
    """A checked job, with its overrides applied, its locations absolute and its sweeps expanded."""

    stages: dict[str, SweptStage]  # type: ignore[assignment]
    folder: Path  # where relative paths start
    relative_keys: tuple[str, ...]  # the keys that were given as relative paths
    resolved: dict[str, Any]  # the file's content with overrides applied and locations absolute
    arguments: tuple[str, ...]  # the file and the overrides, as a command line would give them
    file: Path | None = None  # what it was read from, unless it was given as a mapping

    def locations(self) -> dict[str, str]:
        """Return every place that the job reads or writes, by key."""
        return {key: holder[at] for key, holder, at in _locations(self.resolved)}

    def factories(self) -> list[str]:
        """Return the import paths of the user's own networks, losses and objectives."""
        stages = (variant.settings for stage in self.stages.values() for variant in stage.variants)
        return sorted({factory for stage in stages for factory in stage.factories()})


def is_stage_name(source: str) -> bool:
    """Return whether a `from` is a bare word, and so names a stage."""
    return re.fullmatch(r"[A-Za-z0-9_-]+", source) is not None


def load_job(job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Read a job from a file, or from a mapping with a file's content."""
    path = None
    if isinstance(job, Mapping):
        content, folder, origin = document.unshared(dict(job)), Path.cwd(), "JOB"
    else:
        path = Path(os.path.abspath(os.path.expanduser(job)))
        content, folder, origin = document.read(path), path.parent, str(job)
    content = {key: value for key, value in content.items() if not str(key).startswith("x-")}  # a place for anchors
    declared = set(content["datasets"]) if isinstance(content.get("datasets"), dict) else set()
    for argument in overrides:
        _learn_secrets(argument.partition("=")[2])
        document.override(content, argument)
    _learn_secrets(content)
    try:
        checked = _check(content, folder, (origin, *overrides))
    except UserError as error:
        raise UserError(storage.redact(f"{origin}: {error}")) from None
    for argument in overrides:
        _check_takes_effect(argument, content, checked, declared)
    return replace(checked, file=path)


def load_datasets(saved: Mapping[str, Any], output: str) -> Job:
    """Return a saved job with only its datasets, so that what a later release refuses in its stages is no matter."""
    content = {key: saved.get(key) for key in ("name", "datasets", "stages")} | {"output": output}
    top: dict[str, Any] = vars(job_schema.validate(JobSettings, content, "")) | {"stages": {}}
    return Job(**top, folder=Path.cwd(), relative_keys=(), resolved=content, arguments=())


def _check_takes_effect(argument: str, content: dict[str, Any], job: Job, declared: set[str]) -> None:
    """Refuse an override that changes nothing, since something else in the job takes its place."""
    path = argument.partition("=")[0]
    first, name, *_ = (*path.split("."), "")
    stages = [variant.settings for stage in job.stages.values() for variant in stage.variants]
    if axis := document.overruling(content, argument):
        raise UserError(
            f"The override of {path} is overruled by the stage's sweep over `{axis}`. Override the sweep instead: "
            f"'stages.{name}.sweep.{axis}=[...]'"
        )
    if first in ("seed", "workers") and all(getattr(stage, first) is not None for stage in stages):
        raise UserError(
            f"The override of {path} is overruled, as every stage has its own `{first}`. "
            f"Override that instead: stages.{next(iter(job.stages))}.{first}=..."
        )
    used = {dataset for stage in stages for datasets in stage.uses().values() for dataset in datasets}
    if first == "datasets" and name and name not in declared | used:
        raise UserError(f"{path}: the job has no dataset `{name}`, and no stage uses one. {nearest(name, declared)}")


def _learn_secrets(value: Any) -> None:
    """Make the passwords in a value's URLs known to `storage.redact`, which could not guess one with a space in it."""
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            _learn_secrets(item)
    elif isinstance(value, str) and storage.is_remote(value):
        storage.redact_url(value)


def dump_job(job: Job) -> str:
    """Return the job as YAML that `load_job` reads back, with no secrets."""
    return as_yaml(_redacted(job.resolved))


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return storage.redact(value) if isinstance(value, str) else value


def _check(content: dict[str, Any], folder: Path, arguments: tuple[str, ...]) -> Job:
    if isinstance(content.get("format"), int) and content["format"] > FORMAT:
        raise UserError(f"format is {content['format']}, and this Vitrail reads up to {FORMAT}. Upgrade.")
    top = job_schema.validate(JobSettings, content, "")
    resolved = document.unshared(_without_nulls(job_keys.plain(top)) | {"output": top.output or f"runs/{top.name}"})
    resolved["stages"] = document.unshared(top.stages)
    relative = []
    for key, holder, at in _locations(resolved):
        parts = split_patterns(holder[at]) if key.startswith("datasets.") else [holder[at]]
        if any(not (storage.is_remote(part) or part.startswith("/")) for part in parts):
            relative.append(key)
        holder[at] = "::".join(storage.resolve(part, folder) for part in parts)
        _check_encodable(key, holder[at])
    if (uri := top.tracking.uri) and re.match(r"sqlite:///[^/]", uri):
        resolved["tracking"]["uri"] = "sqlite:///" + storage.resolve(uri.removeprefix("sqlite:///"), folder)
    elif uri:
        resolved["tracking"]["uri"] = mlflow_store.escaped(uri)
    top = job_schema.validate(JobSettings, resolved, "")
    store_uri = mlflow_store.tracking_uri(top.tracking.uri)
    mlflow_store.check_uri(store_uri, "tracking.uri" if top.tracking.uri else "MLFLOW_TRACKING_URI")
    mlflow_store.check_experiment(store_uri, top.tracking.experiment)
    if top.resources.accelerator and top.resources.device == "cpu":
        raise UserError("resources.accelerator names a kind of GPU, and resources.device is cpu. Take one of them out.")
    sweep.check_total(top.stages)
    stages: dict[str, SweptStage] = {}
    for name, stage_keys in top.stages.items():
        stages[name] = _stage(name, stage_keys)
        for variant in stages[name].variants:
            _check_names(name, variant.settings, top, stages)
            if model_name := getattr(variant.settings, "register_as", None):
                mlflow_store.check_model_name(store_uri, model_name, f"stages.{name}.register")
    checked: dict[str, Any] = vars(top) | {"stages": stages}
    return Job(**checked, folder=folder, relative_keys=tuple(relative), resolved=resolved, arguments=arguments)


def _check_encodable(key: str, location: str) -> None:
    """The command chooses UTF-8 for itself, but a program that calls `run` keeps the locale that it began with."""
    try:
        if not storage.is_remote(location):
            os.fsencode(location)
    except UnicodeEncodeError:
        raise UserError(f"{key}: this locale cannot name {location!a}. Start Python with PYTHONUTF8=1.") from None


def _without_nulls(value: Any) -> Any:
    return (
        {key: _without_nulls(item) for key, item in value.items() if item is not None}
        if isinstance(value, dict)
        else value
    )


def _locations(resolved: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield the key of each location in a job, with the list or mapping that holds it and its place there."""
    yield "output", resolved, "output"
    for name, dataset in resolved["datasets"].items():
        for i in range(len(dataset["shards"])):
            yield f"datasets.{name}" + (f".shards[{i}]" if i else ""), dataset["shards"], i
        for key in ("images", "labels", "only", "except"):
            if key in dataset:
                yield f"datasets.{name}.{key}", dataset, key
    for name, stage in resolved["stages"].items():
        for shown, key, holder, at in _values(stage):
            for path, inner, place in _leaves(holder, at):
                is_weights_key = key + path == "from" or names_weights((key + path).partition("objective.")[2])
                if (
                    is_weights_key
                    and isinstance(inner[place], str)
                    and inner[place]
                    and not is_stage_name(inner[place])
                ):
                    yield f"stages.{name}.{shown}{path}", inner, place


def _leaves(holder: Any, at: Any, path: str = "") -> Iterator[tuple[str, Any, Any]]:
    """Yield `holder[at]`, or each value within it if it is a mapping: its path from there, its holder and its place."""
    if not isinstance(holder[at], dict):
        yield path, holder, at
        return
    for key in holder[at]:
        yield from _leaves(holder[at], key, f"{path}.{key}")


def _values(stage: dict[str, Any]) -> Iterator[tuple[str, str, Any, Any]]:
    """Yield each value of a stage or its sweep as: its key as messages show it, its key, its holder and its place."""
    yield from ((key, key, stage, key) for key in stage)
    if not isinstance(stage.get("sweep"), dict):
        return
    for joined, rows in stage["sweep"].items():
        if not isinstance(rows, list):
            continue
        keys = [key.strip() for key in joined.split(",")]
        for i, row in enumerate(rows):
            if len(keys) == 1:
                yield f"sweep.{keys[0]}[{i}]", keys[0], rows, i
            elif isinstance(row, list) and len(row) == len(keys):
                yield from ((f"sweep.{key}[{i}]", key, row, at) for at, key in enumerate(keys))


def _stage(name: str, stage_keys: dict[str, Any]) -> SweptStage:
    where = f"stages.{name}"
    base = {key: value for key, value in stage_keys.items() if key not in ("sweep", "select")}
    kind, select = base.get("kind"), stage_keys.get("select")
    if not isinstance(kind, str) or kind not in KINDS:
        problem = "is missing" if kind is None else f"cannot be `{kind}`"
        raise UserError(f"{where}.kind {problem}. {nearest(str(kind or ''), KINDS)}")
    if select is not None and not isinstance(select, str):
        raise UserError(f"{where}.select must name a metric, such as holdout/top1.")
    variants, combinations = [], sweep.combinations(stage_keys.get("sweep") or {}, f"{where}.sweep")
    for swept in combinations:
        filled = document.unshared(base)
        for key, value in sorted(swept.items(), key=lambda item: item[0].count(".")):  # `model`, then `model.depth`
            document.assign(filled, key, value)
        _check_kind(filled, where)
        variants.append(
            Variant(swept, sweep.brief(swept, combinations), job_schema.validate(KINDS[kind], filled, where))
        )
    return SweptStage(name, kind, tuple(variants), select)


def _check_kind(filled: dict[str, Any], where: str) -> None:
    keys = [*job_schema.known_keys(KINDS[filled["kind"]]), "sweep", "select"]
    unknown_keys = filled.keys() - keys
    if unknown_keys:
        key = next(iter(unknown_keys))
        others = [kind for kind, section in KINDS.items() if key in job_schema.known_keys(section)]
        if others:
            raise UserError(f"{where}.{key} is for {' and '.join(others)} stages, and this one is {filled['kind']}.")
        raise UserError(f"{where}: unknown key `{key}`. {nearest(key, keys)}")


def _check_names(name: str, stage: Stage, top: JobSettings, stages: dict[str, SweptStage]) -> None:
    if stage.kind == "curate" and name in top.datasets:
        raise UserError(
            f"stages.{name}: its name is a dataset for later stages, and datasets.{name} exists. Rename one."
        )
    known = [*top.datasets, *(key for key, other in stages.items() if key != name and KINDS[other.kind].makes_dataset)]
    for key, datasets in stage.uses().items():
        for dataset in datasets:
            if dataset not in known:
                hint = nearest(dataset, known)
                if dataset in top.stages:
                    hint = "A stage is one only if it is a curate or predict stage that comes before this one."
                raise UserError(f"stages.{name}.{key}: there is no dataset `{dataset}`. {hint}")
    trained = [key for key, other in stages.items() if key != name and KINDS[other.kind].trains]
    for key, source in stage.sources().items():
        if is_stage_name(source) and source not in trained:
            raise UserError(
                f"stages.{name}.{key}: no pretrain or finetune stage `{source}` comes before this one. "
                f"{nearest(source, trained)} For a folder, write ./{source}"
            )
