"""The keys that keep a stored stage as it was, where it ran under defaults that have changed since."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from vitrail.jobs.driver.folders import StageFolders
from vitrail.jobs.driver.identity import identify, stored_identity
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Trial
from vitrail.jobs.stages.pretrain import Pretrain
from vitrail.jobs.stages.train import TrainStage
from vitrail.pipeline.decoding.crop import Crop

logger = logging.getLogger(__name__)


def keys_to_keep(job: Job, trials: dict[str, list[Trial]]) -> dict[str, list[str]]:
    """Return, for each stage that leaned on a default that has changed, the overrides that give it its old values."""
    by_stage = {}
    for name, candidates in trials.items():
        folders = StageFolders(job.output, name)
        pairs = []
        for trial in candidates:
            if record := folders.under_older_defaults(trial.label):
                pairs.append((trial, record))
        overrides = _stage_overrides(name, pairs)
        overrides += [override for trial, record in pairs for override in _dataset_overrides(job, trial, record)]
        if overrides:
            by_stage[name] = list(dict.fromkeys(overrides))
    return by_stage


def advice(keep: dict[str, list[str]]) -> str:
    """Return what `plan` and `run` say about the result of `keys_to_keep`."""
    overrides = dict.fromkeys(override for stage_overrides in keep.values() for override in stage_overrides)
    return (
        f"Defaults have changed since this output's {', '.join(keep)} ran. To keep what is stored, add these keys to "
        "the job, or give them as overrides. Without them the new defaults apply:"
        + "".join(f"\n  {override}" for override in overrides)
    )


def warn_of_changed_defaults(job: Job, trials: dict[str, list[Trial]]) -> None:
    """Log the overrides that would keep stored stages as they are, if any default has changed under them."""
    if keep := keys_to_keep(job, trials):
        logger.warning("%s", advice(keep))


def _stage_overrides(stage: str, pairs: list[tuple[Trial, dict[str, Any]]]) -> list[str]:
    """Return one override for each key that changed, or one for each trial where the trials had different values."""
    old_values: dict[str, dict[str, str]] = defaultdict(dict)  # by key, then by the trial's label
    changed = []
    for trial, record in pairs:
        for key, old, new in _left_to_defaults(trial, record):
            old_values[key][trial.label] = old if isinstance(old, str) else json.dumps(old, separators=(",", ":"))
            if old != new:
                changed.append(key)
    overrides = []
    for key in dict.fromkeys(changed):
        values = set(old_values[key].values())
        if len(values) == 1:
            overrides.append(f"stages.{stage}.{key}={values.pop()}")
        else:
            overrides += [f"{key}={old} in the sweep of {stage}, for {label}" for label, old in old_values[key].items()]
    return overrides


def _left_to_defaults(trial: Trial, record: dict[str, Any]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each key with a changed default that the stage leaves out, with its stored value and today's."""
    stage, card = trial.settings, trial.task.card
    if record["kind"] != stage.kind or (trial.parent and not stage.trains):  # that one takes all from its parent
        return
    new = identify(stage, trial.task)
    old = stored_identity(record, new, card)
    if stage.eval_resize is None:
        yield "eval_resize", record["settings"]["eval_resize"], card.resize
    stated: dict[str, Any] = {"resolution": stage.resolution}
    if isinstance(stage, TrainStage):
        stated["batch_size"] = stage.batch_size
        for key in ("name", "lr", "weight_decay", "layer_decay"):
            stated[f"optimizer.{key}"] = getattr(stage.optimizer, key)
        stated |= {"augment.crop_area": stage.augment.crop_area, "augment.interpolation": stage.augment.interpolation}
        stated["loss"] = stage.loss
        if stage.head == "new" and stage.head_bias is None:
            yield "head_bias", old.get("model.head_bias", 0), new.get("model.head_bias", 0)
    if isinstance(stage, Pretrain) and stage.model:
        stated |= {"model.mean": stage.model.mean, "model.std": stage.model.std}
    when_absent = {"augment.crop_area": list(Crop.area), "augment.interpolation": Crop.interpolation}
    for key, value in stated.items():
        if value is None:
            yield key, old.get(key, when_absent.get(key)), new.get(key, when_absent.get(key))


def _dataset_overrides(job: Job, trial: Trial, record: dict[str, Any]) -> Iterator[str]:
    for dataset in trial.task.datasets:
        if dataset.name not in record["data"] or dataset.name not in job.datasets:
            continue
        settings = job.datasets[dataset.name]
        if settings.images and settings.slice_by is None and (settings.slice != (0, 1) or settings.limit):
            yield f"datasets.{dataset.name}.slice_by=position"
        if "left_out" in dataset.identity():
            yield f"datasets.{dataset.name}.keep_seen=true"
