"""Scores a regression on each worker, and draws its predictions against the truth."""

import io
import math
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.output import privacy, scores
from vitrail.jobs.task import Task
from vitrail.jobs.worker import predictions
from vitrail.jobs.worker.scoring import Scorer
from vitrail.model.evaluation.regression import error_sums, regression_metrics
from vitrail.model.objectives.regression.objective import Regression
from vitrail.pipeline.dataset import Dataset

_MOST_POINTS, _MOST_PLOTS = 5000, 12


def evaluate(dataset: Dataset, scorer: Scorer, predictions_file: str | None) -> dict[str, float]:
    """Return a dataset's metrics. At the end of a stage, also store its plot and its predictions."""
    task, targets = scorer.task, dataset.expect_targets()
    count = min(dataset.samples, _MOST_POINTS)
    plotted = dataset.ids(np.arange(count) * dataset.samples // count)
    origin, sums, rows = targets.of(plotted[:1]), np.zeros((5, len(targets.names))), []
    for inputs, _, outputs in scorer.outputs(dataset):
        ids, _, predicted = scorer.real_rows(inputs, outputs)
        predicted = _in_own_units(task, predicted.astype(np.float64))
        sums += error_sums(predicted - origin, targets.of(ids) - origin)
        if scorer.final:
            is_wanted = np.isin(ids, plotted) | bool(predictions_file)
            rows.append([ids[is_wanted], predicted[is_wanted]])
    sums = np.reshape(scorer.context.world.all_reduce(sums.ravel().tolist()), sums.shape)
    if not sums[0, 0]:
        raise UserError(f"The dataset {dataset.name} has no image that decodes.")
    if scorer.final and (columns := scorer.collect(rows)):
        ids, predicted = columns
        true, is_plotted = targets.of(ids), np.isin(ids, plotted)
        location = storage.join(task.folder, privacy.PICTURES, f"{privacy.PREDICTED}{dataset.name}.png")
        plot = _plot(predicted[is_plotted], true[is_plotted], targets.names)
        storage.write(location, plot, privacy.readers_of([dataset], location))
        if predictions_file:
            scores.forget(task, dataset, "rmse")  # or those of other settings would vouch for this file
            table = {"target": predictions.numbers(true), "prediction": predictions.numbers(predicted)}
            predictions.write(predictions_file, predictions.named(dataset, ids, table))
    return regression_metrics(sums, targets.names)


def _in_own_units(task: Task, outputs: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return a network's outputs as targets. They are standardised while it trains, and not in saved weights."""
    if task.training and isinstance(objective := task.training.objective, Regression):
        return np.asarray(outputs * objective.std + objective.mean)
    return outputs


def _plot(predicted: NDArray[np.float64], true: NDArray[np.float64], names: Sequence[str]) -> bytes:
    """Return a PNG with a square plot for each of the first few targets."""
    from matplotlib.figure import Figure

    count = min(len(names), _MOST_PLOTS)
    across, down = min(count, 3), math.ceil(count / 3)
    figure, file = Figure(figsize=(3.5 * across, 3.5 * down), layout="constrained"), io.BytesIO()
    for place, name in enumerate(names[:count]):
        axes = figure.add_subplot(down, across, place + 1)
        axes.scatter(true[:, place], predicted[:, place], s=9, alpha=0.45, linewidths=0, color="#0072b2")
        limits = min(axes.get_xlim()[0], axes.get_ylim()[0]), max(axes.get_xlim()[1], axes.get_ylim()[1])
        axes.plot(limits, limits, color="#7b828a", linewidth=1, zorder=0)
        axes.set(xlim=limits, ylim=limits, xlabel="True", ylabel="Predicted")
        axes.set_title(name[:40], parse_math=False, fontsize=10)
        axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(file, format="png", dpi=100)
    return file.getvalue()
