"""Scores in words, for the log, the terminal and the report."""

from collections.abc import Mapping

from vitrail.model.evaluation.metrics import METRICS

_DETAILS = ("top5", "loss", "count")


def title(metric: str) -> str:
    """top-1, macro F1, 5-shot."""
    return METRICS[metric].title if metric in METRICS else metric.replace("shot", "-shot")


def headline(metrics: Mapping[str, float]) -> dict[str, float]:
    """The scores that sum a stage up, where there is no room for all."""
    return {
        key: value
        for key, value in metrics.items()
        if key.rpartition("/")[2] not in _DETAILS and not key.endswith("_std")
    }


def by_dataset(metrics: Mapping[str, float]) -> dict[str, str]:
    """Such as {"val": "top-1 64.5%, loss 1.250, 300 images"}."""
    phrases: dict[str, list[str]] = {}
    for key, value in metrics.items():
        dataset, _, name = key.partition("/")
        if name == "count":
            text = f"{value:,.0f} images"
        elif name.endswith("_std"):
            continue
        elif f"{key}_std" in metrics:
            text = f"{title(name)} {100 * value:.1f} ± {metrics[f'{key}_std']:.1%}"
        elif name in METRICS and not METRICS[name].is_share:
            text = f"{title(name)} {value:.3f}"
        else:
            text = f"{title(name)} {value:.1%}"
        phrases.setdefault(dataset, []).append(text)
    return {dataset: ", ".join(texts) for dataset, texts in phrases.items()}


def sentence(metrics: Mapping[str, float]) -> str:
    return "; ".join(f"{dataset} {text}" for dataset, text in by_dataset(metrics).items())
