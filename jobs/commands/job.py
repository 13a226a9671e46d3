"""`run`, `demo`, `plan` and `peek`."""

from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from vitrail.jobs.settings.assets import Assets
    from vitrail.jobs.settings.jobfile import Job
    from vitrail.jobs.settings.trials import Trial

JobFile = Annotated[Path, typer.Argument(metavar="JOB", help="The job file.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Overrides by full path: stages.pretrain.steps=5 workers=2"),
]
Address = Annotated[str | None, typer.Option(help="A Ray cluster: auto, or host:port. Default: an embedded Ray.")]


def run(
    job: JobFile,
    overrides: Overrides = None,
    address: Address = None,
    restart: Annotated[list[str] | None, typer.Option(metavar="STAGE", help="Start this stage afresh.")] = None,
) -> None:
    """Run a job, or resume it."""
    from vitrail import jobs
    from vitrail.jobs.commands.results import print_results

    summary = jobs.run(job, overrides or (), address=address, restart=restart or ())
    print_results(summary)


def demo() -> None:
    """Pretrain, fine-tune and few-shot score a tiny ViT on handwritten digits, offline, under ./vitrail-demo/."""
    from vitrail.jobs.demo import prepare

    job = prepare(Path("vitrail-demo"))
    run(job)
    typer.echo(f"\nOr edit {job}, and run it again with `vitrail run {job}`.", err=True)


def plan(
    job: JobFile,
    overrides: Overrides = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    assume: Annotated[
        list[str] | None, typer.Option(metavar="NAME=NUMBER", help="For the estimate of speed: network_gb_s=5")
    ] = None,
) -> None:
    """Check a job without training, and show its steps, FLOPs, memory, reads and likely speed."""
    from vitrail.cluster import storage
    from vitrail.jobs.commands.tables import print_plan
    from vitrail.jobs.driver.changed_defaults import advice
    from vitrail.jobs.planning import plan as planning
    from vitrail.jobs.planning.scaling import Hardware

    hardware = Hardware().assuming(assume or ())
    figures = planning.plan(*_resolved(job, overrides), hardware)
    if as_json:
        typer.echo(storage.to_json(figures, indent=1))
    else:
        print_plan(figures)
        if figures["keep"]:
            typer.echo(f"\n{advice(figures['keep'])}")


def peek(
    job: JobFile,
    overrides: Overrides = None,
    stage: Annotated[str | None, typer.Option(help="Default: the first stage that trains.")] = None,
    step: Annotated[int, typer.Option(min=1, help="Steps count from 1.")] = 1,
    trial: Annotated[str | None, typer.Option(help="In a sweep, the trial's label. Default: the first.")] = None,
    png: Annotated[Path | None, typer.Option(help="Draw the augmented images in this file.")] = None,
) -> None:
    """List a step's batch, one `shard<TAB>key<TAB>label` line a sample."""
    from vitrail.jobs.commands.tables import print_row
    from vitrail.jobs.driver.outlook import outlook
    from vitrail.jobs.log import without_warnings
    from vitrail.jobs.planning.peek import choose, save_picture

    with without_warnings():  # `plan` and `run` give them
        loaded, assets, trials = _resolved(job, overrides, upto=stage)
    if any(each.awaits for stage_trials in trials.values() for each in stage_trials):
        outlook(loaded, assets, trials)  # which finds the datasets that earlier stages have made
    chosen = choose(trials, stage, trial, step, draws=png is not None)
    assert chosen.task.training
    if png:  # first, since a reader such as `head` may end this process at any line
        save_picture(chosen.task, step, str(png))
    if awaited := " and ".join(chosen.awaits):
        typer.echo(f"{png} shows an example batch. Which images step {step} has is known once {awaited} has run.")
        return
    for shard, key, labels in chosen.task.training.sampler.describe(step):
        print_row(shard, key, ",".join(map(str, labels)))


def _resolved(
    path: Path, overrides: list[str] | None, upto: str | None = None
) -> tuple["Job", "Assets", dict[str, list["Trial"]]]:
    """Return a job, its datasets and weights, and its trials. Ray starts only if a large dataset has no index yet."""
    from vitrail.jobs.driver.executor import RayExecutor
    from vitrail.jobs.settings.assets import Assets
    from vitrail.jobs.settings.jobfile import load_job
    from vitrail.jobs.settings.trials import resolve

    job = load_job(path, overrides or ())
    with ExitStack() as stack:
        assets = Assets(job, RayExecutor(job, None, stack).start_ray)
        return job, assets, resolve(job, assets, upto)
