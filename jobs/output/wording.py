"""Scores and links in words, for the log, the terminal and the report."""

import re
from collections.abc import Mapping
from typing import Any

from vitrail.errors import counted
from vitrail.jobs.output import mlflow_store
from vitrail.model.evaluation.metrics import METRICS
from vitrail.model.evaluation.regression import REGRESSION_METRICS

_RECALL = re.compile(r"(image|text)_to_(text|image)_r(\d+)")
_REGRESSION = re.compile(rf"({'|'.join(REGRESSION_METRICS)})(?:_of_(.+))?")


def title(metric: str) -> str:
    """Return a metric's name as people write it, such as top-1, macro F1 or 5-shot."""
    if metric in METRICS:
        return METRICS[metric].title
    if regression := _REGRESSION.fullmatch(metric):
        return REGRESSION_METRICS[regression[1]].title + (f" of {regression[2]}" if regression[2] else "")
    if recall := _RECALL.fullmatch(metric):
        return f"{recall[1]} to {recall[2]} R@{recall[3]}"
    return metric.replace("shot", "-shot").replace("knn_top1", "kNN top-1")


def _is_headline(metric: str) -> bool:
    """Return whether the metric is a share that sums an evaluation up. There is not always room for the rest."""
    if metric in METRICS:
        return metric != "top5" and METRICS[metric].is_share
    if _REGRESSION.fullmatch(metric):
        return metric == "r2"
    return metric.endswith(("shot", "knn_top1", "_to_text_r1", "_to_image_r1"))


def _is_measured(metric: str) -> bool:
    """Return whether the metric is a score, and not a count."""
    return metric in METRICS or _is_headline(metric) or bool(_RECALL.fullmatch(metric) or _REGRESSION.fullmatch(metric))


def headline(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return only the metrics that sum an evaluation up, such as top-1, without details such as top-5 or the loss."""
    return {key: value for key, value in metrics.items() if _is_headline(key.rpartition("/")[2])}


def is_score(key: str) -> bool:
    """Return whether a metric's full name is that of an evaluation's result."""
    name = key.rpartition("/")[2].removesuffix("_std")
    return "/" in key and (_is_measured(name) or _is_seen_count(name))


def _is_seen_count(metric: str) -> bool:
    return metric.endswith(("seen", "seen_scored")) and "_of_" not in metric  # which a target's name follows


def seen_counts(metrics: Mapping[str, float]) -> dict[str, float]:
    """Return the counts of images that had been trained on, where there were any."""
    return {key: value for key, value in metrics.items() if _is_seen_count(key) and value}


def seen_phrase(metrics: Mapping[str, float], key: str) -> str:
    """Return what the count under `key`, such as val/seen, means for the scores."""
    images = counted(metrics[key], "image")
    name = key.partition("/")[2]
    probe = "" if name == "seen" else f"{title(name.removeprefix('probe_').removesuffix('_seen'))} "
    verb = "includes" if f"{key}_scored" in metrics else "leaves out"
    return f"{probe}{verb} {images} seen in training"


def by_dataset(metrics: Mapping[str, float]) -> dict[str, str]:
    """Return each dataset's scores in words.

    For example: {"val": "top-1 64.5%, loss 1.250, 300 images, leaves out 4 images seen in training"}.
    """
    phrases: dict[str, list[str]] = {}
    for key, value in sorted(metrics.items(), key=lambda item: _is_seen_count(item[0])):
        dataset, _, name = key.partition("/")
        if name == "count":
            text = f"{value:,.0f} images"
        elif regression := _REGRESSION.fullmatch(name):
            text = f"{title(name)} {value:.1%}" if regression[1] == "r2" else f"{title(name)} {value:,.5g}"
        elif name.endswith(("_std", "seen_scored")) or (name.endswith("seen") and not value):
            continue
        elif name.endswith("seen"):
            text = seen_phrase(metrics, key)
        elif f"{key}_std" in metrics:
            text = f"{title(name)} {100 * value:.1f} ± {metrics[f'{key}_std']:.1%}"
        elif name in METRICS and not METRICS[name].is_share:
            text = f"{title(name)} {value:.3f}"
        elif (recall := _RECALL.fullmatch(name)) and recall[3] != "1":  # it follows its direction's R@1
            text = f"R@{recall[3]} {value:.1%}"
        elif _is_measured(name):
            text = f"{title(name)} {value:.1%}"
        else:
            text = f"{value:,.0f} {name.replace('_', ' ')}"
        phrases.setdefault(dataset, []).append(text)
    return {dataset: ", ".join(texts) for dataset, texts in phrases.items()}


def sentence(metrics: Mapping[str, float]) -> str:
    """Return the scores of all datasets in one line."""
    return "; ".join(f"{dataset} {text}" for dataset, text in by_dataset(metrics).items())


def brief(metrics: Mapping[str, float]) -> str:
    """Return each dataset's first score in one line, such as `val top-1 93.5%, test top-1 92.0%`."""
    first: dict[str, str] = {}
    for key, value in headline(metrics).items():
        dataset, _, name = key.partition("/")
        first.setdefault(dataset, f"{dataset} {title(name)} {value:.1%}")
    return ", ".join(first.values())


def mlflow_link(summary: Mapping[str, Any]) -> str | None:
    """Return a line that says where the job's MLflow run is, or None until it has one."""
    if not (run := summary.get("mlflow_run_id")):
        return None
    uri, experiment = summary["tracking"]["uri"], summary.get("mlflow_experiment_id")
    page = f"/#/experiments/{experiment}/runs/{run}"
    if experiment and uri.startswith(("http://", "https://")):
        return f"MLflow: {uri.rstrip('/')}{page}"
    if experiment and mlflow_store.sqlite_file(uri) == mlflow_store.embedded_file():
        return f"MLflow: http://127.0.0.1:{mlflow_store.UI_PORT}{page} (with `vitrail ui` running)"
    return f"MLflow: run {run} in {uri}"
