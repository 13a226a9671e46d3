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
    losses: list[Picture]
    validation: list[Picture]
    losses_left_out: int
    validation_left_out: int


def curves(trials: Sequence[StoredTrial], *, with_output: bool) -> Curves:
    def label(trial: StoredTrial) -> str:
        keys = [key for key in trial.swept if key.rpartition(".")[2] != "seed"]
        return ": ".join(filter(None, (trial.output if with_output else "", phrase(trial.swept, keys))))

    stages = grouped((trial for trial in trials if trial.kind.trains), lambda trial: trial.stage)
    panels = [panel for stage in stages for panel in _panels(grouped(stage, label))]
    losses: list[Picture] = []
    wanted: list[Plot] = []
    with ThreadPoolExecutor(16) as pool:
        for caption, settings in panels[:MOST_PANELS]:
            histories = {
                label(seeds[0]): list(zip(seeds, pool.map(journal.history, [t.folder for t in seeds]), strict=True))
                for seeds in settings
            }
            if lines := _lines(histories, "train/loss", fewest=1):
                losses.append(charts.curves(caption, lines, "Training loss"))
            wanted += _validation(caption, histories)
    validation = [charts.curves(*each) for each in wanted[:MOST_PANELS]]
    return Curves(losses, validation, len(panels[MOST_PANELS:]), len(wanted[MOST_PANELS:]))


def _panels(settings: list[list[StoredTrial]]) -> Iterator[tuple[str, list[list[StoredTrial]]]]:
    """A stage's trials, split by model and then by count where one plot would be crowded."""
    by_model = grouped(settings, lambda seeds: seeds[0].facts["model"]["name"])
    for part in by_model if len(settings) >= 3 * len(by_model) else [settings]:
        first = part[0][0]
        title = first.stage + (f": {first.facts['model']['name']}" if len(part) < len(settings) else "")
        count = math.ceil(len(part) / len(charts.COLOURS))
        for i in range(count):
            caption = f"{title} ({i + 1} of {count})" if count > 1 else title
            yield caption, part[i * len(part) // count : (i + 1) * len(part) // count]


def _lines(histories: Histories, metric: str, fewest: int = 2, scale: float = 1) -> dict[str, list[Curve]]:
    """By label, the curves that have enough points."""
    lines: dict[str, list[Curve]] = {}
    for label, seeds in histories.items():
        for trial, history in seeds:
            if len(points := history.get(metric, {})) >= fewest:
                best = trial.best_step if metric != "train/loss" else None
                lines.setdefault(label, []).append(Curve({step: scale * y for step, y in points.items()}, best))
    return lines


def _validation(caption: str, histories: Histories) -> Iterator[Plot]:
    """One setting has a dataset's scores in one plot. Several have a plot for each score."""
    logged = {name: 0.0 for seeds in histories.values() for _, history in seeds for name in history}
    for names in grouped(wording.headline(logged), lambda name: name.partition("/")[0]):
        dataset = names[0].partition("/")[0]
        found = {wording.title(name.partition("/")[2]): _lines(histories, name, scale=100) for name in names}
        scores = {metric: lines for metric, lines in found.items() if lines}
        title = f"{caption}: {dataset}"
        if len(histories) == 1 and scores:
            yield title, {metric: curves for metric, lines in scores.items() for curves in lines.values()}, "Score (%)"
        else:
            yield from ((f"{title}, {metric}", lines, "Score (%)") for metric, lines in scores.items())
        [loss] = journal.beside_training({f"{dataset}/loss": 0})
        if lines := _lines(histories, loss):
            yield f"{title}, loss", lines, "Loss"
