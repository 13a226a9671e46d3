"""Puts the report together, and writes it under the first output."""

import logging
from collections.abc import Sequence

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.output import breakdown, journal, privacy, report_files, wording
from vitrail.jobs.output.history import trials_in
from vitrail.jobs.report import charts, classes, patches, stored_pictures, tables, vtab
from vitrail.jobs.report.curves import curves
from vitrail.jobs.report.earlier import as_date, earlier_tables
from vitrail.jobs.report.inside import inside_views
from vitrail.jobs.report.naming import grouped
from vitrail.jobs.report.outcome import outcomes
from vitrail.jobs.report.results import ComparedModel, Result, models, results
from vitrail.jobs.report.templates import render
from vitrail.jobs.report.trials import Output, StoredTrial, read_outputs

logger = logging.getLogger(__name__)

MOST_PLOTS = 12  # in one section
MOST_BREAKDOWNS = 6


def write_report(locations: list[str]) -> tuple[str, str]:
    """Write the report on the outputs at `locations`, and return the locations of its page and its CSV file."""
    page, sheet = (storage.join(locations[0], name) for name in report_files.NAMES)
    outputs = read_outputs(locations)
    for name, file in zip(report_files.NAMES, (page, sheet), strict=True):
        if storage.exists(file) and not report_files.is_ours(name, storage.read(file)):
            raise UserError(f"{storage.redact(file)} exists, and Vitrail did not write it. Move it away first.")
    html, rows = _render(outputs)
    storage.write(sheet, tables.results_csv(rows))
    storage.write(page, html.encode(errors="backslashreplace"), _readers(outputs, page))
    return page, sheet


def _readers(outputs: Sequence[Output], page: str) -> storage.Readers:
    """Return who may read the page. Its mistakes and its pictures of patches are copies of images."""
    sources = []
    for output in outputs:
        copies = [location for trial in output.trials for location in trial.breakdowns.values()]
        copies += [location for trial in output.trials for location in patches.component_files(trial)]
        copies += [location for trial in output.trials for location in stored_pictures.picture_files(trial).values()]
        if copies:
            sources += copies + privacy.sources_in(output.job)
    return storage.readers_of(sources, page)


def _render(outputs: Sequence[Output]) -> tuple[str, list[Result]]:
    """Return the page's HTML, and the results that go in the CSV file."""
    trials = [trial for output in outputs for trial in output.trials]
    model_of = models(trials)
    every_model, every_result = list(dict.fromkeys(model_of.values())), results(model_of)
    suites = vtab.vtab_scores([result for result in every_result if result.is_accuracy])
    means = [mean for suite in suites for mean in suite.means.values()]
    in_suites = {id(result) for suite in suites for result in suite.tasks.values()}
    tasks = {result.dataset for suite in suites for result in suite.tasks.values()}
    others = [r for r in every_result if id(r) not in in_suites and (r.is_accuracy or r.dataset not in tasks)]
    accuracies = (result for result in means + others if result.is_accuracy)
    columns = grouped(accuracies, lambda result: (result.kind, result.dataset, result.metric))
    evaluations, several = _evaluations(outputs), len(outputs) > 1
    histories = {output.title: trials_in(output.location) for output in outputs}
    last_written = max((journal.last_written(trial.folder) for trial in trials), default=0)
    html = render(
        "page.html",
        outputs=outputs,
        trials=trials,
        date=as_date(last_written) if last_written else None,
        outcomes=[outcome for output in outputs for outcome in outcomes(output, with_output=several)],
        earlier=[
            table
            for title, held in histories.items()
            for table in earlier_tables(held, f"{title} / " if several else "")
        ],
        earlier_count=sum(not trial.current for held in histories.values() for trial in held),
        unfinished=[trial for trial in trials if trial.status != "finished"],
        results=tables.vtab_tables(suites) + tables.result_tables(others),
        has_seeds=any(result.deviation is not None for result in every_result),
        left_out_of=list(dict.fromkeys(r.dataset for r in every_result if r.seen and not r.includes_seen)),
        included_in=list(dict.fromkeys(r.dataset for r in every_result if r.includes_seen)),
        differences=tables.difference_table(outputs) if several else None,
        costs=tables.cost_table(every_model),
        by_images=_against([charts.IMAGES], columns, every_model),
        by_compute=_against([charts.FLOPS, charts.HOURS], columns, every_model),
        curves=curves(trials, with_output=several),
        views=[_view(*evaluation, with_output=several) for evaluation in evaluations[:MOST_BREAKDOWNS]],
        views_left_out=len(evaluations[MOST_BREAKDOWNS:]),
        patch_views=patches.patch_views(trials, with_output=several),
        curated=stored_pictures.views([t for t in trials if t.facts["kind"] == "curate"], with_output=several),
        regressions=stored_pictures.views([t for t in trials if t.facts["kind"] != "curate"], with_output=several),
        insides=inside_views(outputs, model_of),
        trial_table=tables.trial_table(trials, with_output=several),
    )
    return html, means + every_result


def _against(
    costs: Sequence[charts.CostAxis], columns: Sequence[Sequence[Result]], every_model: Sequence[ComparedModel]
) -> tuple[list[charts.Picture], int]:
    """Return plots for the datasets whose models differ in the first cost, and the number of plots left out."""
    plots = [
        (cost, column)
        for column in columns
        if len({costs[0].of(result.model) for result in column} - {None}) > 1
        for cost in costs
        if any(cost.of(result.model) for result in column)
    ]
    return [charts.accuracy_against(*pair, every_model) for pair in plots[:MOST_PLOTS]], len(plots[MOST_PLOTS:])


def _evaluations(outputs: Sequence[Output]) -> list[tuple[StoredTrial, str]]:
    """Return the trials and datasets that have a breakdown, except a sweep's losers. Later stages come first."""
    stages = [stage for output in outputs for stage in grouped(output.trials, lambda trial: trial.stage)[::-1]]
    trials = [trial for stage in stages for trial in stage if trial.selected is not False]
    return [(trial, dataset) for trial in trials for dataset in trial.breakdowns]


def _view(trial: StoredTrial, dataset: str, *, with_output: bool) -> classes.ClassScores:
    scores = wording.by_dataset(trial.metrics)[dataset]
    return classes.view(f"{trial.title(with_output)}: {dataset}", scores, breakdown.read(trial.breakdowns[dataset]))
