"""The report's tables, as text that is ready to show, and the results as CSV."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field

from vitrail.cluster import storage
from vitrail.jobs.output import wording
from vitrail.jobs.report import vtab
from vitrail.jobs.report.naming import grouped, text
from vitrail.jobs.report.results import ComparedModel, Result
from vitrail.jobs.report.sheets import as_csv
from vitrail.jobs.report.trials import Output, StoredTrial
from vitrail.jobs.settings.document import flattened
from vitrail.jobs.stages import KINDS
from vitrail.model.families import FAMILIES

_NONE = "\N{EN DASH}"
_LONGEST = 300


@dataclass(frozen=True)
class Cell:
    """One cell of an HTML table."""

    text: str
    aside: str = ""  # in smaller type
    style: str = ""  # CSS classes


@dataclass(frozen=True)
class Table:
    """An HTML table: its header, its rows and its title."""

    head: Sequence[Cell]
    rows: Sequence[Sequence[Cell]] = field(default_factory=list)
    title: str = ""


def short_number(value: float) -> str:
    """Format a number in three digits with a suffix, such as 1.28M, 50k or 640."""
    for size, letter in ((1e12, "T"), (1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value >= 0.9995 * size:
            return f"{value / size:.3g}{letter}"
    return f"{value:.3g}"


def scientific(value: float) -> str:
    """Format a number in at most three digits with an exponent, such as 3.56e8 or 2e21."""
    mantissa, _, exponent = f"{value:.2e}".partition("e")
    return f"{float(mantissa):g}e{int(exponent)}"


def _number(value: float | None, show: Callable[[float], str] = short_number) -> Cell:
    return Cell(_NONE if value is None else show(value), style="number")


def _hours(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _accuracies(rivals: Sequence[Result | None]) -> list[Cell]:
    """Return cells for the scores of several models on one dataset, with the best in bold."""
    means = [result.mean for result in rivals if result]
    cells = []
    for result in rivals:
        if result is None:
            cells.append(_number(None))
            continue
        spread = ""
        if result.deviation is not None:
            spread = f"\N{PLUS-MINUS SIGN} {100 * result.deviation:.2f} ({len(result.by_seeds)})"
        is_best = len(means) > 1 and result.mean == max(means)
        cells.append(Cell(f"{100 * result.mean:.2f}", spread, "number best" if is_best else "number"))
    return cells


def _model_cell(result: Result) -> Cell:
    return Cell(result.model.name, result.settings, "name")


def result_tables(results: Sequence[Result]) -> list[Table]:
    """Return a table for each kind of stage. Models are its rows, unless they are few and the datasets many."""
    tables = []
    for of_kind in grouped(results, lambda result: result.kind):
        rows = grouped(of_kind, lambda result: (result.model, result.variant))
        models, datasets, cells = [_model_cell(row[0]) for row in rows], [], []
        for of_dataset in grouped(of_kind, lambda result: result.dataset):
            for column in grouped(of_dataset, lambda result: result.metric):
                by_row = {(result.model, result.variant): result for result in column}
                datasets.append(Cell(column[0].dataset, wording.title(column[0].metric), "name"))
                cells.append(_accuracies([by_row.get((row[0].model, row[0].variant)) for row in rows]))
            if any(result.seen for result in of_dataset):
                name = of_dataset[0].dataset
                datasets.append(Cell(name, "images seen in training", "name"))
                cells.append([_seen_cell([result for result in row if result.dataset == name]) for row in rows])
        if len(datasets) > max(7, len(models)):
            table = _table("Dataset", models, datasets, cells)
        else:
            table = _table("Model", datasets, models, zip(*cells, strict=True))
        tables.append(Table(table.head, table.rows, KINDS[of_kind[0].kind].title))
    return tables


def _seen_cell(results: Sequence[Result]) -> Cell:
    """Return how many of a dataset's images one model had been trained on, and what became of them."""
    most = max(results, key=lambda result: (result.includes_seen, result.seen or 0), default=None)
    if most is None or not most.seen:
        return _number(most.seen if most else None)
    if most.includes_seen:
        return Cell(f"{most.seen:,}", "included", "number inflated")
    return Cell(f"{most.seen:,}", "left out", "number")


def _table(corner: str, across: Sequence[Cell], down: Sequence[Cell], cells: Iterable[Sequence[Cell]]) -> Table:
    head = [Cell(corner), *(Cell(cell.text, cell.aside, "name number") for cell in across)]
    return Table(head, [[name, *row] for name, row in zip(down, cells, strict=True)])


def vtab_tables(scores: Sequence[vtab.Vtab]) -> list[Table]:
    """Return a VTAB-1k table for each kind of stage and metric, with tasks as rows and models as columns."""
    tables = []
    for comparable in grouped(scores, lambda score: (_first_mean(score).kind, _first_mean(score).metric)):
        names = [Cell("Mean of all 19 tasks", style="total")]
        cells = [_accuracies([score.means.get(vtab.MEAN) for score in comparable])]
        for group, tasks in vtab.GROUPS.items():
            names += [Cell(f"{group} ({len(tasks)})", style="total"), *(Cell(task, style="member") for task in tasks)]
            cells.append(_accuracies([score.means.get(group) for score in comparable]))
            cells += [_accuracies([score.tasks.get(task) for score in comparable]) for task in tasks]
        table, first = (
            _table("Task", [_model_cell(_first_mean(score)) for score in comparable], names, cells),
            _first_mean(comparable[0]),
        )
        tables.append(
            Table(table.head, table.rows, f"VTAB-1k: {KINDS[first.kind].title.lower()}, {wording.title(first.metric)}")
        )
    return tables


def _first_mean(score: vtab.Vtab) -> Result:
    return next(iter(score.means.values()))


def cost_table(models: Iterable[ComparedModel]) -> Table:
    """Return a table of each model's size and the cost of its pretraining."""
    numbers = ("Parameters", "Pretraining images", "Images seen", "FLOPs", "Device-hours")
    rows = [
        [
            Cell(model.name, model.settings, "name"),
            Cell(FAMILIES[model.family].title),
            *map(_number, (model.parameters, model.images, model.images_seen)),
            _number(model.flops, scientific),
            _number(model.device_hours, _hours),
        ]
        for model in models
    ]
    return _without_empty_columns(
        [Cell("Model"), Cell("Family"), *(Cell(name, style="number") for name in numbers)], rows
    )


def _without_empty_columns(head: Sequence[Cell], rows: Sequence[Sequence[Cell]]) -> Table:
    """Return a table without the columns that have nothing in them."""
    columns = [i for i in range(len(head)) if any(row[i].text not in ("", _NONE) for row in rows)]
    return Table([head[i] for i in columns], [[row[i] for i in columns] for row in rows])


def trial_table(trials: Iterable[StoredTrial], *, with_output: bool) -> Table:
    """Return a table with a row for each trial: its status, its cost, and its scores or its error."""
    rows = []
    for trial in trials:
        scores = [f"{name} {100 * value:.2f}" for name, value in wording.headline(trial.metrics).items()]
        seen = [key for key in wording.seen_counts(trial.metrics) if key.endswith("seen")]
        scores += [f"{key.partition('/')[0]} {wording.seen_phrase(trial.metrics, key)}" for key in seen]
        scores += [f"predictions for {dataset}" for dataset in trial.predictions]
        rows.append(
            [
                Cell(f"{trial.output} / {trial.stage}" if with_output else trial.stage, trial.label, "name"),
                Cell("selected" if trial.selected else trial.status, style="best" if trial.selected else trial.status),
                _number(trial.facts["steps"] if trial.kind.trains else None, "{:,}".format),
                _number(trial.best_step, "{:,}".format),
                _number(trial.device_hours, _hours),
                _number(trial.restarts, "{:,}".format),
                _number(trial.goodput, "{:.1%}".format),
                Cell(_shortened(trial.error) if trial.error else ", ".join(scores), style="prose"),
            ]
        )
    numbers = (Cell(name, style="number") for name in ("Steps", "Best step", "Device-hours", "Restarts", "Goodput"))
    return _without_empty_columns([Cell("Stage"), Cell("Status"), *numbers, Cell("Result")], rows)


def difference_table(outputs: Sequence[Output]) -> Table:
    """Return a table of the keys in which the jobs differ. A stage or dataset that some job lacks takes one row."""
    jobs = [flattened(output.job) for output in outputs]
    rows: dict[str, list[str]] = {}
    for key in dict.fromkeys(key for job in jobs for key in job):
        section, _, rest = key.partition(".")
        name = rest.partition(".")[0]
        present = [name in output.job.get(section, ()) for output in outputs] if rest else []
        if section in ("stages", "datasets") and not all(present):
            rows[f"{section}.{name}"] = ["present" if is_present else "absent" for is_present in present]
        values = [_shortened(text(job[key])) if key in job else _NONE for job in jobs]
        holders = [job for job, is_present in zip(jobs, present, strict=False) if is_present]
        compared = holders if section in ("stages", "datasets") else jobs
        if key not in ("name", "output") and len({text(job.get(key)) for job in compared}) > 1:
            rows[key] = values
    head = [Cell("Setting"), *(Cell(output.title, style="name") for output in outputs)]
    return Table(head, [[Cell(key), *(Cell(value, style="prose") for value in row)] for key, row in rows.items()])


def _shortened(value: str) -> str:
    value = storage.redact(value)
    if len(value) <= _LONGEST:
        return value
    return f"{value[: _LONGEST // 2]} \N{HORIZONTAL ELLIPSIS} {value[-_LONGEST // 2 :]}"


def results_csv(results: Iterable[Result]) -> bytes:
    """Return a CSV file with a line for each result. Scores are fractions."""
    names = "kind model settings family dataset metric mean std seeds parameters"
    names += " pretraining_images images_seen flops device_hours seen seen_scored"
    rows = []
    for result in results:
        model = result.model
        words = (result.kind, model.name, result.settings, model.family, result.dataset, result.metric)
        cost = (model.parameters, model.images, model.images_seen, model.flops, model.device_hours)
        seen = (result.seen, result.seen if result.includes_seen or result.seen is None else 0)
        rows.append([*words, result.mean, result.deviation, len(result.by_seeds), *cost, *seen])
    return as_csv(names.split(), rows)
