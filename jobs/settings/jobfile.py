"""A job file, checked and with its locations made absolute."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import pydantic
import yaml

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError, nearest
from vitrail.jobs.settings import document, schema, sweep

SectionT = TypeVar("SectionT", bound=schema.Section)


@dataclass(frozen=True)
class Variant:
    """A stage with one combination of its sweep filled in."""

    swept: dict[str, Any]
    brief: dict[str, Any]  # the same, as its label has it
    settings: schema.Stage


@dataclass(frozen=True)
class Stage:
    name: str
    kind: str
    variants: tuple[Variant, ...]  # one, with nothing swept, if the stage has no sweep
    select: str | None


@dataclass(frozen=True)
class Job:
    name: str
    output: str
    seed: int
    workers: schema.Workers | None
    max_restarts: int
    resources: schema.Resources
    tracking: schema.Tracking
    datasets: dict[str, schema.Dataset]
    stages: dict[str, Stage]
    folder: Path  # where relative paths start
    relative_keys: tuple[str, ...]  # the keys that were given as relative paths
    resolved: dict[str, Any]  # the file's content with overrides applied and locations absolute
    arguments: tuple[str, ...]  # the file and the overrides, as a command line would give them

    def locations(self) -> dict[str, str]:
        """Every place that the job reads or writes, by key."""
        return {key: holder[at] for key, holder, at in _locations(self.resolved)}

    def factories(self) -> list[str]:
        """The import paths of the user's own networks."""
        stages = (variant.settings for stage in self.stages.values() for variant in stage.variants)
        return sorted({s.model.factory for s in stages if isinstance(s, schema.Pretrain) and s.model.factory})


def is_stage_name(source: str) -> bool:
    """Whether a `from` is a bare word, and so names a stage."""
    return re.fullmatch(r"[A-Za-z0-9_-]+", source) is not None


def load_job(job: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> Job:
    """Read a job from a file, or from a mapping with a file's content."""
    if isinstance(job, Mapping):
        content, folder, origin = document.unshared(dict(job)), Path.cwd(), "JOB"
    else:
        path = Path(os.path.abspath(os.path.expanduser(job)))
        content, folder, origin = document.read(path), path.parent, str(job)
    content = {key: value for key, value in content.items() if not key.startswith("x-")}  # a place for anchors
    for argument in overrides:
        document.override(content, argument)
    try:
        return _check(content, folder, (origin, *overrides))
    except UserError as error:
        raise UserError(storage.redact(f"{origin}: {error}")) from None


def dump_job(job: Job) -> str:
    """The job as YAML that `load_job` reads back, with no secrets."""
    return yaml.safe_dump(_redacted(job.resolved), sort_keys=False, allow_unicode=True, default_style=None)


def _redacted(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _redacted(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_redacted(item) for item in value]
    return storage.redact(value) if isinstance(value, str) else value


def _check(content: dict[str, Any], folder: Path, arguments: tuple[str, ...]) -> Job:
    if isinstance(content.get("format"), int) and content["format"] > schema.FORMAT:
        raise UserError(f"format is {content['format']}, and this Vitrail reads up to {schema.FORMAT}. Upgrade.")
    top = _validate(schema.JobFile, content, "")
    resolved = document.unshared(top.model_dump(mode="json", exclude_none=True, exclude={"stages"}))
    resolved["stages"] = document.unshared(top.stages)
    resolved.setdefault("output", f"runs/{top.name}")
    relative = []
    for key, holder, at in _locations(resolved):
        parts = holder[at].split("::") if key.startswith("datasets.") else [holder[at]]  # as webdataset joins patterns
        if any(not (storage.is_remote(part) or part.startswith("/")) for part in parts):
            relative.append(key)
        holder[at] = "::".join(storage.resolve(part, folder) for part in parts)
    if (uri := top.tracking.uri) and re.match(r"sqlite:///[^/]", uri):
        resolved["tracking"]["uri"] = "sqlite:///" + storage.resolve(uri.removeprefix("sqlite:///"), folder)
    top = _validate(schema.JobFile, resolved, "")
    stages: dict[str, Stage] = {}
    for name, given in top.stages.items():
        stages[name] = _stage(name, given)
        for variant in stages[name].variants:
            _check_names(name, variant.settings, top, stages)
    shared = {key: getattr(top, key) for key in ("name", "seed", "workers", "max_restarts", "resources", "tracking")}
    return Job(
        **shared,
        output=resolved["output"],
        datasets=top.datasets,
        stages=stages,
        folder=folder,
        relative_keys=tuple(relative),
        resolved=resolved,
        arguments=arguments,
    )


def _locations(resolved: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """The key of each location in a job, with the list or mapping that holds it and its place there."""
    yield "output", resolved, "output"
    for name, dataset in resolved["datasets"].items():
        for i in range(len(dataset["shards"])):
            yield f"datasets.{name}" + (f".shards[{i}]" if i else ""), dataset["shards"], i
        if "labels" in dataset:
            yield f"datasets.{name}.labels", dataset, "labels"
    for name, stage in resolved["stages"].items():
        sources: list[tuple[str, Any, Any]] = [("from", stage, "from")] if "from" in stage else []
        for joined, rows in stage["sweep"].items() if isinstance(stage.get("sweep"), dict) else ():
            keys = [key.strip() for key in joined.split(",")]
            for i, row in enumerate(rows) if "from" in keys and isinstance(rows, list) else ():
                if len(keys) == 1:
                    sources.append((f"sweep.from[{i}]", rows, i))
                elif isinstance(row, list) and len(row) == len(keys):
                    sources.append((f"sweep.from[{i}]", row, keys.index("from")))
        for key, holder, at in sources:
            if isinstance(holder[at], str) and holder[at] and not is_stage_name(holder[at]):
                yield f"stages.{name}.{key}", holder, at


def _stage(name: str, given: dict[str, Any]) -> Stage:
    where = f"stages.{name}"
    base = {key: value for key, value in given.items() if key not in ("sweep", "select")}
    kind, select = base.get("kind"), given.get("select")
    if not isinstance(kind, str) or kind not in schema.KINDS:
        problem = "is missing" if kind is None else f"cannot be `{kind}`"
        raise UserError(f"{where}.kind {problem}. {nearest(str(kind or ''), schema.KINDS)}")
    if select is not None and not isinstance(select, str):
        raise UserError(f"{where}.select must name a metric, such as holdout/top1.")
    variants, combinations = [], sweep.combinations(given.get("sweep") or {}, f"{where}.sweep")
    for swept in combinations:
        filled = document.unshared(base)
        for key, value in sorted(swept.items(), key=lambda item: item[0].count(".")):  # `model`, then `model.depth`
            document.assign(filled, key, value)
        _check_kind(filled, where)
        variants.append(Variant(swept, sweep.brief(swept, combinations), _validate(schema.KINDS[kind], filled, where)))
    return Stage(name, kind, tuple(variants), select)


def _check_kind(filled: dict[str, Any], where: str) -> None:
    keys = [*schema.KINDS[filled["kind"]].known_keys(), "sweep", "select"]
    for key in filled.keys() - keys:
        others = [kind for kind, section in schema.KINDS.items() if key in section.known_keys()]
        if others:
            raise UserError(f"{where}.{key} is for {' and '.join(others)} stages, and this one is {filled['kind']}.")
        raise UserError(f"{where}: unknown key `{key}`. {nearest(key, keys)}")


def _check_names(name: str, stage: schema.Stage, top: schema.JobFile, stages: dict[str, Stage]) -> None:
    uses = {"eval": list(stage.eval)}
    if isinstance(stage, schema.Fewshot):
        uses["train"] = [stage.train]
    if isinstance(stage, schema.TrainStage):
        uses["train"] = list(stage.train)
        uses |= {f"probes.{key}": [probe.train, *probe.eval] for key, probe in stage.probes.items()}
    for key, datasets in uses.items():
        for dataset in datasets:
            if dataset not in top.datasets:
                hint = nearest(dataset, top.datasets)
                raise UserError(f"stages.{name}.{key}: there is no dataset `{dataset}`. {hint}")
    if isinstance(stage, schema.Sourced) and is_stage_name(stage.source):
        trained = [key for key, other in stages.items() if key != name and other.kind in ("pretrain", "finetune")]
        if stage.source not in trained:
            raise UserError(
                f"stages.{name}.from: no pretrain or finetune stage `{stage.source}` comes before this one. "
                f"{nearest(stage.source, trained)} For a folder, write ./{stage.source}"
            )


def _validate(section: type[SectionT], given: Any, where: str) -> SectionT:
    try:
        return section.model_validate(given)
    except pydantic.ValidationError as error:
        problems: dict[str, None] = {}
        for found in error.errors():
            key = ".".join(str(part) for part in (where, *found["loc"]) if part not in ("", "[key]"))
            key = re.sub(r"(?<=workers)\.(min|max)$", "", key) if found["type"] != "missing" else key
            message = found["msg"].removeprefix("Value error, ").removeprefix("Input ")
            if found["type"] == "missing":
                message = "is missing"
            elif found["type"] == "model_type":
                message = f"should be a mapping of keys to values, not {found['input']!r:.60}"
            elif found["type"] != "value_error":
                message += f", not {found['input']!r:.60}"
            problems[f"{key}: {message}" if key else message] = None
        raise UserError("\n".join(list(problems)[:10])) from None
