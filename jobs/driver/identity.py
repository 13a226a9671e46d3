"""What decides a trial's result. Workers, strategy, micro-batches, cadences, `eval` and locations are no part of it.

An identity is flat, and a key that is missing counts as null. So a setting added in a later release must be null, or
left out, when it has the value that earlier releases behaved by.
"""

import dataclasses
import json
from typing import Any

from vitrail.jobs.settings.document import flattened
from vitrail.jobs.task import Task

Identity = dict[str, Any]


def identify(kind: str, task: Task) -> Identity:
    """The task's source must be filled in, if it has one."""
    model = task.card.architecture.to_dict()
    settings: dict[str, Any] = {
        "kind": kind,
        "from": task.source and task.source.digest,
        "resolution": model.pop("resolution"),
        "model": model | {"mean": task.card.mean, "std": task.card.std},
        "precision": task.execution.precision,
        "loss": task.objective.loss,
    }
    if training := task.training:
        optimizer, augment = dataclasses.asdict(training.optimization), training.augmentation
        sampler = training.sampler.identity()
        settings |= {key: optimizer.pop(key) for key in ("steps", "ema", "freeze_backbone")}
        settings |= {
            "seed": task.seed,
            "train": sampler | {"datasets": dict(enumerate(sampler["datasets"]))},
            "batch_size": training.sampler.batch_size,
            "label_smoothing": task.objective.label_smoothing,
            "optimizer": optimizer,
            "augment": {
                "crop": training.sampler.crop.mode,
                "flip": augment.flip,
                "randaugment": {"ops": augment.randaugment_ops, "magnitude": augment.randaugment_magnitude},
                "mixup": augment.mixup,
            },
        }
    else:
        settings["eval_resize"] = task.card.resize
        for probe in task.probes:
            settings |= {"seed": task.seed, "train": probe.support.identity(), "repeats": probe.repeats}
    return flattened(json.loads(json.dumps(settings)))


def differences(old: Identity, new: Identity) -> dict[str, tuple[Any, Any]]:
    return {key: (old.get(key), new.get(key)) for key in old | new if old.get(key) != new.get(key)}
