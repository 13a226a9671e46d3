"""A training stage's `calibrate`: fits its final weights' probabilities to one dataset."""

import dataclasses
import logging

import numpy as np
import torch

from vitrail.jobs.task import Task
from vitrail.jobs.worker.scoring import Scorer
from vitrail.model.evaluation.calibration import fit_temperature, fit_thresholds
from vitrail.model.weights.card import Calibration
from vitrail.pipeline.dataset import Dataset

_MOST_LOGITS = 2**25  # a larger dataset gives an evenly spaced sample


def calibration_set(task: Task) -> Dataset:
    """Return the dataset that `calibrate` names, without the images that were trained on."""
    assert task.training
    return next(query for query in task.scorings[0].queries if query.name == task.training.calibrate)


def calibrate(task: Task, scorer: Scorer) -> Task:
    """Return the task with the calibration in its card. Every worker must call this.

    A temperature is also divided out of the head, so that every export has it with no further code.
    """
    dataset, world = calibration_set(task), scorer.context.world
    count = min(dataset.samples, max(1000, _MOST_LOGITS // dataset.classes))
    ids = dataset.ids(np.arange(count) * dataset.samples // count)
    columns = scorer.collect([scorer.real_rows(inputs, logits) for inputs, _, logits in scorer.outputs(dataset, ids)])
    fitted = None
    if columns and np.isfinite(columns[2]).all() and (columns[1] >= 0).any():
        labels, logits = torch.from_numpy(columns[1]), torch.from_numpy(columns[2])
        is_label = (labels[:, :, None] == torch.arange(dataset.classes)).any(1)
        if task.card.loss == "softmax":
            fitted = Calibration(temperature=fit_temperature(logits[is_label.any(1)], is_label[is_label.any(1)]))
            found = f"a temperature of {fitted.temperature:.3g}"
        else:
            fitted = Calibration(thresholds=tuple(fit_thresholds(logits, is_label)), fitted_on=dataset.digest)
            found = f"thresholds from {min(fitted.thresholds):.3g} to {max(fitted.thresholds):.3g}"
        scorer.context.reporter.say(logging.INFO, f"Calibrated on {dataset.name}: {found}.")
    fitted = world.broadcast(fitted)
    if fitted and fitted.temperature:
        with torch.no_grad():
            for parameter in scorer.cache.replica.backbone.head.parameters():
                parameter.div_(fitted.temperature)
    return dataclasses.replace(task, card=dataclasses.replace(task.card, calibration=fitted))
