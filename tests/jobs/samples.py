"""Small jobs, and ways to read what they leave."""

import dataclasses
import json
from pathlib import Path

import pytest
import yaml

from vitrail.jobs.output import journal

TINY = {"name": "ViT-Ti/4", "width": 32, "depth": 2, "heads": 4, "mlp": 64}
MAE = {"name": "mae", "decoder": {"width": 16, "depth": 2, "heads": 2}}


def digits_job(digits, output, **pretrain):
    stage = {"kind": "pretrain", "model": TINY, "train": "train", "eval": ["test"], "resolution": 8, "steps": 12}
    stage |= {"batch_size": 32, "optimizer": {"lr": 1e-2}, "augment": {"crop": "none", "flip": False}, "log_every": 1}
    datasets = {"train": str(digits / "train"), "test": str(digits / "test")}
    return {"name": "job", "output": str(output), "datasets": datasets, "stages": {"pre": stage | pretrain}}


def finetune(source="pre", **settings):
    stage = {"kind": "finetune", "from": source, "train": "train", "eval": ["test"], "resolution": 8, "steps": 6}
    stage |= {"batch_size": 32, "optimizer": {"name": "sgd"}, "augment": {"crop": "none", "flip": False}}
    return stage | settings


def augmented_job(cifar, output, **pretrain):
    """Every random part of the pipeline is on, and no worker count from 2 to 4 cuts the batch evenly into pairs."""
    stage = {"model": TINY | {"name": "ViT-Ti/8"}, "resolution": 32, "steps": 40, "batch_size": 22}
    stage |= {"optimizer": {"lr": 1e-3}, "stochastic_depth": 0.1}
    stage["augment"] = {"randaugment": {"ops": 2, "magnitude": 10}, "mixup": 0.2}
    return digits_job(cifar, output, **stage | pretrain)


def save(job, path):
    path.write_text(yaml.safe_dump(job, sort_keys=False))
    return path


def trial_of(job, stage="pre"):
    from vitrail.jobs.settings.assets import Assets
    from vitrail.jobs.settings.jobfile import load_job
    from vitrail.jobs.settings.trials import resolve

    loaded = load_job(job)
    return resolve(loaded, Assets(loaded))[stage][0]


def task_of(job, folder, stage="pre"):
    """The task that the driver would hand to workers for a stage with no source."""
    return dataclasses.replace(trial_of(job, stage).task, folder=str(folder))


def summary_of(output):
    return json.loads(Path(output, "summary.json").read_text())


def curve(folder):
    return journal.history(str(folder))["train/loss"]


def assert_same_curve(folder, expected):
    """Every value that was ever logged counts, those of steps that were taken again too."""
    assert list(curve(folder)) == list(expected)
    for segment in journal.segments(str(folder)):
        for record in journal.read_segment(segment):
            if "train/loss" in record.metrics:
                assert record.metrics["train/loss"] == pytest.approx(expected[record.step], abs=1e-5), record.step


def mae_job(cifar, output, **pretrain):
    stage = {"model": TINY | {"name": "ViT-Ti/8"}, "resolution": 32, "objective": dict(MAE), "train": "web", "eval": []}
    job = digits_job(cifar, output, **stage | pretrain)
    job["datasets"]["web"] = {"shards": str(cifar / "train"), "label": "none"}
    return job


def first_inputs(task):
    """The whole batch of step 1, as the objective gets it."""
    from vitrail.pipeline.loading.local import read
    from vitrail.pipeline.loading.prefetch import to_device

    sampler = task.training.sampler
    batches = read(sampler, range(1, 2), range(sampler.batch_size))
    [inputs] = to_device(batches, sampler.spec, task.label_classes, "cpu")
    return inputs
