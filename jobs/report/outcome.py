"""The first lines of a report: each sweep's winner, and the last stage's scores."""

from collections.abc import Iterator
from typing import NamedTuple

from vitrail.jobs.output import wording
from vitrail.jobs.report.trials import Output


class Outcome(NamedTuple):
    """A stage's name, and a sentence on its result."""

    stage: str
    sentence: str


def outcomes(output: Output, *, with_output: bool) -> Iterator[Outcome]:
    """Yield each winner with the metric that chose it, and the scores of the last network and the last stage."""
    prefix = f"{output.title} / " if with_output else ""
    lone = [trial for trial in output.trials if not trial.swept and wording.headline(trial.metrics)]
    for trial in output.trials:
        metric = output.job.get("stages", {}).get(trial.stage, {}).get("select")
        if trial.selected and metric in trial.metrics:
            rivals = sum(other.stage == trial.stage for other in output.trials)
            score = wording.sentence({metric: trial.metrics[metric]})
            yield Outcome(prefix + trial.stage, f"The winner of {rivals} by {metric} is {trial.label}, with {score}.")
        elif trial in lone[-1:] or (trial in lone and trial is _last_trained(output)):
            yield Outcome(prefix + trial.stage, f"{wording.brief(trial.metrics)}.")


def _last_trained(output: Output) -> object:
    return next((trial for trial in reversed(output.trials) if trial.kind.trains), None)
