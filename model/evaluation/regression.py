"""The metrics of a regression, from sums that workers can add up. They are scikit-learn's."""

import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class RegressionMetric(NamedTuple):
    """A metric's name in words, and 1 if higher is better or -1 if lower is."""

    title: str
    sign: int


REGRESSION_METRICS = {
    "r2": RegressionMetric("R\N{SUPERSCRIPT TWO}", 1),
    "rmse": RegressionMetric("RMSE", -1),
    "mean_abs_error": RegressionMetric("mean absolute error", -1),
}


def error_sums(predicted: NDArray[np.float64], true: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return [5, targets] for values [n, targets]. Subtract a typical target from both, so that no digits are lost."""
    errors = predicted - true
    return np.array([each.sum(0) for each in (np.ones_like(true), true, true**2, errors**2, np.abs(errors))])


def regression_metrics(sums: NDArray[np.float64], names: Sequence[str]) -> dict[str, float]:
    """Return each metric's mean over the targets, and with several targets each one's own, as `rmse_of_<name>`."""
    count, total, squares, squared_error, absolute_error = sums
    variation = squares - np.square(total) / count
    unexplained = np.divide(squared_error, variation, np.sign(squared_error), where=variation > 0)
    by_target = {
        "r2": 1 - unexplained,
        "rmse": np.sqrt(squared_error / count),
        "mean_abs_error": absolute_error / count,
    }
    metrics = {metric: float(values.mean()) for metric, values in by_target.items()}
    if len(names) > 1:
        plain = [re.sub(r"[^\w.-]+", "_", name)[:60] for name in names]  # as MLflow allows
        if len(set(plain)) < len(plain):
            plain = [f"{name}_{number}" for number, name in enumerate(plain, 1)]
        for place, name in enumerate(plain):
            metrics |= {f"{metric}_of_{name}": float(values[place]) for metric, values in by_target.items()}
    return metrics | {"count": int(count[0])}
