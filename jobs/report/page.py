"""Puts the report together, writes it under the first output, and attaches it to that job's MLflow run."""

import logging
import math
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib import resources

import jinja2

from vitrail.cluster import storage
from vitrail.cluster.errors import RunError, UserError
from vitrail.jobs.output import journal, lease
from vitrail.jobs.output.summary import Summary
from vitrail.jobs.report import charts, tables, vtab
from vitrail.jobs.report.inside import inside_views
from vitrail.jobs.report.naming import grouped, phrase
from vitrail.jobs.report.results import Model, Result, models, results
from vitrail.jobs.report.trials import Output, Trial, read_outputs
from vitrail.jobs.tracking.layout import REPORT_FILES
from vitrail.jobs.tracking.store import sqlite_file
from vitrail.jobs.tracking.sync import sync

logger = logging.getLogger(__name__)

MOST_PLOTS = 12  # in one section


def write_report(locations: list[str]) -> tuple[str, str]:
    """Returns the locations of the page and of the CSV file."""
    page, sheet = (storage.join(locations[0], name) for name in REPORT_FILES)
    html, rows = _render(read_outputs(locations))
    storage.write(sheet, tables.as_csv(rows))
    storage.write(page, html.encode())
    return page, sheet


def attach_report(output: str) -> None:
    """The mirror attaches whatever report an output holds. A failure is only a warning, since the report is made."""
    file = sqlite_file(Summary.open(output).snapshot()["tracking"]["uri"])
    if lease.is_held(output):
        logger.info("The job is still running, and will attach the report to its MLflow run itself.")
    elif file and not file.exists():
        logger.warning("The report is not attached to MLflow: this machine has no %s.", file)
    else:
        try:
            sync(output)
        except (RunError, UserError) as error:
            logger.warning("%s. `vitrail sync` will attach the report.", str(error).rstrip("."))


def _render(outputs: Sequence[Output]) -> tuple[str, list[Result]]:
    trials = [trial for output in outputs for trial in output.trials]
    model_of = models(trials)
    every_model, every_result = list(dict.fromkeys(model_of.values())), results(model_of)
    suites = vtab.vtab_scores(every_result)
    means = [mean for suite in suites for mean in suite.means.values()]
    in_suites = {id(result) for suite in suites for result in suite.tasks.values()}
    others = [result for result in every_result if id(result) not in in_suites]
    columns = grouped(means + others, lambda result: (result.kind, result.dataset, result.metric))
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    html = environment.from_string(resources.files(__package__).joinpath("page.html").read_text("utf-8")).render(
        outputs=outputs,
        trials=trials,
        unfinished=[trial for trial in trials if trial.status != "finished"],
        results=tables.vtab_tables(suites) + tables.result_tables(others),
        has_seeds=any(result.deviation is not None for result in every_result),
        differences=tables.difference_table(outputs) if len(outputs) > 1 else None,
        costs=tables.cost_table(every_model),
        by_images=_against([charts.IMAGES], columns, every_model),
        by_compute=_against([charts.FLOPS, charts.HOURS], columns, every_model),
        losses=_losses(trials, with_output=len(outputs) > 1),
        insides=inside_views(outputs, model_of),
        trial_table=tables.trial_table(trials, with_output=len(outputs) > 1),
    )
    return html, means + every_result


def _against(
    costs: Sequence[charts.Cost], columns: Sequence[Sequence[Result]], every_model: Sequence[Model]
) -> tuple[list[charts.Picture], int]:
    """Plots for the datasets whose models differ in the first cost, and the number of plots left out."""
    wanted = [
        (cost, column)
        for column in columns
        if len({costs[0].of(result.model) for result in column} - {None}) > 1
        for cost in costs
        if any(cost.of(result.model) for result in column)
    ]
    return [charts.accuracy_against(*pair, every_model) for pair in wanted[:MOST_PLOTS]], len(wanted[MOST_PLOTS:])


def _losses(trials: Sequence[Trial], *, with_output: bool) -> tuple[list[charts.Picture], int]:
    """A plot for each stage, split by model and then by count where it would be crowded; and the number left out."""

    def label(trial: Trial) -> str:
        keys = [key for key in trial.swept if key.rpartition(".")[2] != "seed"]
        return ": ".join(filter(None, (trial.output if with_output else "", phrase(trial.swept, keys))))

    panels = []
    for stage in grouped((trial for trial in trials if trial.kind.trains), lambda t: t.stage):
        settings = grouped(stage, label)
        by_model = grouped(settings, lambda seeds: seeds[0].facts["model"]["name"])
        for part in by_model if len(settings) >= 3 * len(by_model) else [settings]:
            title = stage[0].stage + (f": {part[0][0].facts['model']['name']}" if len(part) < len(settings) else "")
            count = math.ceil(len(part) / len(charts.COLOURS))
            for i in range(count):
                caption = f"{title} ({i + 1} of {count})" if count > 1 else title
                panels.append((caption, part[i * len(part) // count : (i + 1) * len(part) // count]))
    pictures = []
    with ThreadPoolExecutor(16) as pool:
        for caption, settings in panels[: 2 * MOST_PLOTS]:
            histories = {label(seeds[0]): pool.map(journal.history, [t.folder for t in seeds]) for seeds in settings}
            curves = {name: [h["train/loss"] for h in found if "train/loss" in h] for name, found in histories.items()}
            if any(curves.values()):
                pictures.append(charts.loss_curves(caption, curves))
    return pictures, len(panels[2 * MOST_PLOTS :])
