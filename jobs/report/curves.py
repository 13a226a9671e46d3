"""The plots of training: each stage's loss, and its scores on the way."""

import math
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from vitrail.jobs.output import journal, wording
from vitrail.jobs.report import charts
from vitrail.jobs.report.charts import Curve, Picture
from vitrail.jobs.report.naming import grouped, phrase
from vitrail.jobs.report.trials import StoredTrial

MOST_PANELS = 24

Plot = tuple[str, dict[str, list[Curve]], str]  # its caption, its curves by label, and what they measure
Histories = Mapping[str, Sequence[tuple[StoredTrial, dict[str, dict[int, float]]]]]  # by label, a trial for each seed


@dataclass(frozen=True)
class Curves:
    """The plots of training, and how many more there was no room for."""

    losses: list[Picture]
    validation: list[Picture]
    losses_left_out: int
    validation_left_out: int


def curves(trials: Sequence[StoredTrial], *, with_output: bool) -> Curves:
    """Plot the training loss and the validation scores of the trials that train, from their journals."""

    def label(trial: StoredTrial) -> str:
        keys = [key for key in trial.swept if key.rpartition(".")[2] != "seed"]
        return ": ".join(filter(None, (trial.output if with_output else "", phrase(trial.swept, keys))))

    stages = grouped((trial for trial in trials if trial.kind.trains), lambda trial: trial.stage)
    panels = [panel for stage in stages for panel in _panels(grouped(stage, label))]
    losses: list[Picture] = []
    validation_plots: list[Plot] = []
    with ThreadPoolExecutor(16) as pool:
        for caption, settings in panels[:MOST_PANELS]:
            histories = {
                label(seeds[0]): list(zip(seeds, pool.map(journal.history, [t.folder for t in seeds]), strict=True))
                for seeds in settings
            }
            if lines := _lines(histories, "train/loss", fewest=1):
                losses.append(charts.curves(caption, lines, "Training loss"))
            validation_plots += _validation(caption, histories)
    validation = [charts.curves(*plot) for plot in validation_plots[:MOST_PANELS]]
    return Curves(losses, validation, len(panels[MOST_PANELS:]), len(validation_plots[MOST_PANELS:]))


def _panels(settings: list[list[StoredTrial]]) -> Iterator[tuple[str, list[list[StoredTrial]]]]:
    """Yield a caption and trials for each of a stage's plots, split by model and then by count if crowded."""
    by_model = grouped(settings, lambda seeds: seeds[0].facts["model"]["name"])
    parts = by_model if len(settings) >= 3 * len(by_model) else [settings]
    for part in parts:
        first = part[0][0]
        title = first.stage + (f": {first.facts['model']['name']}" if len(part) < len(settings) else "")
        count = math.ceil(len(part) / len(charts.COLOURS))
        for i in range(count):
            caption = f"{title} ({i + 1} of {count})" if count > 1 else title
            yield caption, part[i * len(part) // count : (i + 1) * len(part) // count]


def _lines(histories: Histories, metric: str, fewest: int = 2, scale: float = 1) -> dict[str, list[Curve]]:
    """Return, by label, the curves of `metric` that have at least `fewest` points."""
    lines: dict[str, list[Curve]] = {}
    for label, seeds in histories.items():
        for trial, history in seeds:
            points = history.get(metric, {})
            if len(points) >= fewest:
                best = trial.best_step if metric != "train/loss" else None
                lines.setdefault(label, []).append(Curve({step: scale * y for step, y in points.items()}, best))
    return lines


def _validation(caption: str, histories: Histories) -> Iterator[Plot]:
    """Yield the validation plots: one for each dataset if there is one setting, else one for each score."""
    logged = {name: 0.0 for seeds in histories.values() for _, history in seeds for name in history}
    for names in grouped(wording.headline(logged), lambda name: name.partition("/")[0]):
        dataset = names[0].partition("/")[0]
        lines_by_metric = {wording.title(name.partition("/")[2]): _lines(histories, name, scale=100) for name in names}
        scores = {metric: lines for metric, lines in lines_by_metric.items() if lines}
        title = f"{caption}: {dataset}"
        if len(histories) == 1 and scores:
            yield title, {metric: curves for metric, lines in scores.items() for curves in lines.values()}, "Score (%)"
        else:
            yield from ((f"{title}, {metric}", lines, "Score (%)") for metric, lines in scores.items())
        [loss] = journal.renamed_for_charts({f"{dataset}/loss": 0})
        if lines := _lines(histories, loss):
            yield f"{title}, loss", lines, "Loss"
