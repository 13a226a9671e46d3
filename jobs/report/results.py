"""Scores by model and dataset. Trials that differ in nothing but their seeds share a cell."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from vitrail.cluster import storage
from vitrail.jobs.output import wording
from vitrail.jobs.report.naming import fingerprint, grouped, phrase, telling_keys
from vitrail.jobs.report.trials import StoredTrial
from vitrail.jobs.stages import KINDS


@dataclass(frozen=True, eq=False)
class ComparedModel:
    """One way to pretrain, over its seeds; or weights that came from outside, of which the cost is not known."""

    name: str
    settings: str  # what tells it from others of its name
    family: str
    parameters: int
    network: str  # the name, with what tells its architecture from others of that name
    trials: tuple[StoredTrial, ...]  # none, for weights from outside
    images: int | None = None  # the size of the pretraining set
    images_seen: int | None = None
    flops: float | None = None
    device_hours: float | None = None


@dataclass(frozen=True)
class Result:
    """One model's score on one dataset by one metric, for each of its seeds."""

    kind: str
    model: ComparedModel
    variant: str  # what tells it from other results of this model on this dataset
    dataset: str
    metric: str  # top1, macro_f1, 5shot and the like
    by_seeds: Mapping[tuple[Any, ...], float]
    seen: int | None = None  # the dataset's images that had been trained on; None where that was not counted
    includes_seen: bool = False  # else they were left out of the score

    @property
    def is_accuracy(self) -> bool:
        """Whether the metric is top-1 or few-shot accuracy, which papers plot and VTAB averages."""
        return self.metric == "top1" or self.metric.endswith("shot")

    @property
    def mean(self) -> float:
        """The mean score over the seeds."""
        return statistics.fmean(self.by_seeds.values())

    @property
    def deviation(self) -> float | None:
        """The standard deviation over the seeds, or None if there is only one."""
        return statistics.stdev(self.by_seeds.values()) if len(self.by_seeds) > 1 else None

    @property
    def settings(self) -> str:
        """The settings that tell this result from others of the same model name, as text."""
        return ", ".join(filter(None, (self.model.settings, self.variant)))


def models(trials: Iterable[StoredTrial]) -> dict[StoredTrial, ComparedModel]:
    """Return the pretrained model that each finished trial descends from."""
    finished = [trial for trial in trials if trial.status == "finished"]
    roots = list(dict.fromkeys(trial.chain[0] for trial in finished))
    recipes = {root: _origin(root) for root in roots}
    by_name = grouped(roots, lambda root: root.facts["model"]["name"])
    swept = [key for root in roots if root.kind.pretrains for key in root.swept]

    def differ(group: Sequence[StoredTrial]) -> bool:
        return len({fingerprint(recipes[root]) for root in group}) > 1

    keys = telling_keys(by_name, recipes.__getitem__, swept, differ)
    model_of_root: dict[StoredTrial, ComparedModel] = {}
    for group in grouped(roots, lambda root: fingerprint(recipes[root])):
        first, facts = group[0], group[0].facts
        name, is_pretrained_here = facts["model"]["name"], first.kind.pretrains
        shape = phrase(recipes[first], [key for key in keys if key.startswith("model.")])
        hours = [root.device_hours for root in group if root.device_hours is not None]
        cost = (
            facts["train_samples"],
            facts["images_seen"],
            facts["flops"],
            statistics.fmean(hours) if hours else None,
        )
        model = ComparedModel(
            name,
            phrase(recipes[first], keys if is_pretrained_here else ["from"]),
            facts["model"]["family"],
            facts["model"]["parameters"],
            f"{name} ({shape})" if shape else name,
            tuple(group) if is_pretrained_here else (),
            *(cost if is_pretrained_here else ()),
        )
        model_of_root |= dict.fromkeys(group, model)
    return {trial: model_of_root[trial.chain[0]] for trial in finished}


def _origin(root: StoredTrial) -> dict[str, Any]:
    """Return the settings that decide a chain's first weights: its pretraining recipe and what it loaded."""
    location = root.facts.get("source")
    source = {"from": storage.redact(location)} if location else {}
    return root.recipe() | source if root.kind.pretrains else source


@dataclass(frozen=True)
class _Score:
    trial: StoredTrial
    dataset: str
    metric: str
    value: float

    @property
    def seen_key(self) -> str:
        """The metric that counts its images that had been trained on. A probe may have a count of its own."""
        probe_key = f"{self.dataset}/probe_{self.metric}_seen"
        return probe_key if probe_key in self.trial.metrics else f"{self.dataset}/seen"


def results(model_of: Mapping[StoredTrial, ComparedModel]) -> list[Result]:
    """Return the trials' scores, with seeds merged.

    Of a stage that selects, only the winner counts, but every pretrained model is shown.
    """
    shown = [trial for trial in model_of if trial.selected is not False or trial.kind.pretrains]
    return [result for kind in KINDS.values() for result in _of_kind([t for t in shown if t.kind == kind], model_of)]


def _of_kind(trials: list[StoredTrial], model_of: Mapping[StoredTrial, ComparedModel]) -> list[Result]:
    scores = [
        _Score(trial, name.partition("/")[0], name.partition("/")[2], value)
        for trial in trials
        for name, value in wording.headline(trial.metrics).items()
    ]
    recipes = {trial: _after_pretraining(trial) for trial in trials}
    described = {t: recipes[t] | {"output": t.output, "stage": t.stage, "trial": t.label} for t in trials}

    def cell(score: _Score) -> tuple[ComparedModel, str, str]:
        return model_of[score.trial], score.dataset, score.metric

    def is_mixed(group: Sequence[_Score]) -> bool:
        repeated = len({score.trial.seeds for score in group}) < len(group)
        return repeated or len({fingerprint(recipes[score.trial]) for score in group}) > 1

    swept = [key for trial in trials for key in trial.swept]
    keys = telling_keys(grouped(scores, cell), lambda score: described[score.trial], swept, is_mixed)
    variants = {trial: phrase(described[trial], keys) for trial in trials}
    merged = []
    for group in grouped(scores, lambda score: (cell(score), variants[score.trial])):
        trial, (model, dataset, metric) = group[0].trial, cell(group[0])
        by_seeds = {score.trial.seeds: score.value for score in group}
        counts = [
            int(member.trial.metrics[member.seen_key]) for member in group if member.seen_key in member.trial.metrics
        ]
        includes_seen = any(f"{member.seen_key}_scored" in member.trial.metrics for member in group)
        kind, seen = trial.facts["kind"], max(counts, default=None)
        merged.append(Result(kind, model, variants[trial], dataset, metric, by_seeds, seen, includes_seen))
    return merged


def _after_pretraining(trial: StoredTrial) -> dict[str, Any]:
    """Return the settings of what was done to the pretrained model. Those of an earlier stage carry its name."""
    settings: dict[str, Any] = {}
    for link in reversed(trial.chain):
        if not link.kind.pretrains:
            prefix = "" if link is trial else f"{link.stage}: "
            settings |= {prefix + key: value for key, value in link.recipe().items()}
    return settings
