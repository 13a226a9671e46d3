"""From a job's settings to its trials. All that can be checked before a worker starts is checked here."""

import itertools
import math
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

from vitrail.cluster import storage
from vitrail.cluster.resources import Request
from vitrail.errors import UserError, nearest
from vitrail.jobs.settings import sweep
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import Job, SweptStage, Variant, is_stage_name
from vitrail.jobs.stages.stage import JobParts, Stage
from vitrail.jobs.task import Task
from vitrail.model.cost import published_flops
from vitrail.model.families import FAMILIES, sizes
from vitrail.model.families.architecture import Use
from vitrail.model.families.external import user_code
from vitrail.model.training.tuning import Tuning
from vitrail.model.weights.store import Weights
from vitrail.model.weights.text_side import TextSide
from vitrail.pipeline.dataset import Dataset

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of a stage. Its task has no folder yet, and none of the weights that are an earlier trial's result."""

    stage: str
    swept: dict[str, Any]  # its own swept keys, and those of the trial it follows as `<stage>.<key>`
    brief: dict[str, Any]  # the same, as its label has it
    settings: Stage
    task: Task
    parameters: int
    request: Request
    follows: dict[str, "Trial"]  # the earlier trials whose weights it takes, by the key that names them
    reads: dict[str, "Trial"]  # the earlier trials whose datasets it takes, by their stages' names
    awaits: tuple[str, ...]  # the stages whose datasets are not made yet. Its task is then only good for checks

    @property
    def needs(self) -> list["Trial"]:
        """The earlier trials whose results it takes."""
        return [*self.follows.values(), *self.reads.values()]

    @property
    def parent(self) -> "Trial | None":
        """The earlier trial whose weights this one starts from, if any."""
        return self.follows.get("from")

    @property
    def ancestors(self) -> list["Trial"]:
        """All the trials that its result depends on."""
        return list(dict.fromkeys(ancestor for trial in self.needs for ancestor in (trial, *trial.ancestors)))

    @property
    def label(self) -> str:
        """The swept values as text, which is empty outside a sweep."""
        return sweep.label(self.brief)

    @property
    def title(self) -> str:
        """The stage's name and the label, as messages show them."""
        return f"{self.stage} ({self.label})" if self.swept else self.stage

    @property
    def lineage(self) -> list[Task]:
        """This trial's task, followed by those of its ancestors."""
        return [self.task, *(trial.task for trial in self.ancestors)]

    @property
    def images_seen(self) -> int:
        """The number of images in all its training steps."""
        return self.task.steps * self.task.training.sampler.batch_size if self.task.training else 0

    @property
    def flops(self) -> int:
        """The FLOPs of its training, as papers count them. Counting them imports torch."""
        return published_flops(self.task.setup) * self.images_seen if self.task.training else 0


Results = dict[Trial, Weights | Dataset]  # of the finished trials that later stages take


def resolve(
    job: Job,
    assets: Assets,
    upto: str | None = None,
    settled: Mapping[str, list[Trial]] | None = None,
    results: Results | None = None,
) -> dict[str, list[Trial]]:
    """Return each stage's checked trials, up to the stage `upto`.

    After a sweep with `select` there is a set of trials for each possible winner, with equal labels. The trials of the
    `settled` stages stay as they are, and later ones take the datasets among their `results`.
    """
    # A network may lie beside the job file, even if only stored weights name it.
    user_code.use_job_folder(str(job.folder), first=bool(job.factories()))
    trials: dict[str, list[Trial]] = dict(settled or {})
    for name, stage in job.stages.items():
        if name in trials:
            continue
        trials[name] = []
        labels = set()
        for variant in stage.variants:
            for earlier in _combinations(job, variant.settings, trials):
                trials[name].append(_trial(job, stage, variant, *earlier, assets, results or {}))
                labels.add(trials[name][-1].label)
                sweep.check_count(len(labels), f"stages.{name}, with the sweeps that it follows,")
        if stage.select and not any(trial.swept for trial in trials[name]):
            remedy = "Leave it out"
            if trials[name][0].settings.trains:
                remedy += f", or write `keep_best: {stage.select}` for the weights of the best evaluation"
            raise UserError(f"stages.{name}.select picks a sweep's winner, and there is no sweep. {remedy}.")
        if name == upto:
            break
    return trials


def stages_read(job: Job, settings: Stage) -> list[str]:
    """Return the names of the earlier stages that a stage uses as datasets."""
    used = dict.fromkeys(name for names in settings.uses().values() for name in names)
    return [name for name in used if name not in job.datasets]


def _combinations(
    job: Job, settings: Stage, trials: dict[str, list[Trial]]
) -> Iterator[tuple[dict[str, Trial], dict[str, Trial]]]:
    """Yield each choice of a stage's `follows` and `reads`. Two trials that descend from one sweep share its trial."""
    followed = {key: source for key, source in settings.sources().items() if is_stage_name(source)}
    read = stages_read(job, settings)
    names = list(dict.fromkeys([*followed.values(), *read]))
    for chosen in itertools.product(*(trials[name] for name in names)):
        involved = {ancestor for trial in chosen for ancestor in (trial, *trial.ancestors)}
        if len(involved) == len({ancestor.stage for ancestor in involved}):
            by_name = dict(zip(names, chosen, strict=True))
            yield {key: by_name[name] for key, name in followed.items()}, {name: by_name[name] for name in read}


def _trial(
    job: Job,
    stage: SweptStage,
    variant: Variant,
    follows: dict[str, Trial],
    reads: dict[str, Trial],
    assets: Assets,
    results: Results,
) -> Trial:
    settings, swept, brief = variant.settings, variant.swept, variant.brief
    needs = [*follows.values(), *reads.values()]
    awaits = [name for trial in needs for name in trial.awaits]
    awaits += [name for name, trial in reads.items() if trial not in results]

    def dataset(name: str) -> Dataset:
        if name not in reads:
            return assets.dataset(name)
        made = results.get(reads[name])
        return made if isinstance(made, Dataset) else reads[name].settings.expected_dataset(name, reads[name].task)

    for parent in needs:
        if job.stages[parent.stage].select:
            continue
        swept = {f"{parent.stage}.{key}": value for key, value in parent.swept.items()} | swept
        brief = {f"{parent.stage}.{key}": value for key, value in parent.brief.items()} | brief
    peek = ["vitrail", "peek", *job.arguments, "--stage", stage.name]
    if swept:
        peek += ["--trial", sweep.label(brief)]
    try:
        outside = {key: assets.weights(source) for key, source in settings.sources().items() if key not in follows}
        cards = {key: weights.card for key, weights in outside.items()}
        cards |= {key: replace(trial.task.card, text=None) for key, trial in follows.items()}
        card, seed = cards.get("from"), job.seed if settings.seed is None else settings.seed
        command = storage.redact(shlex.join(peek))
        start = outside.get("from")
        text = assets.with_captions, partial(_text_side, assets, start, follows.get("from")), assets.text_model
        task = settings.task(JobParts(dataset, seed, card, start, command, of_objective(cards), *text))
        task = replace(task, sources=of_objective(outside))
        if not awaits:  # a stand-in may hold images that the real dataset will not
            task = assets.seen.leave_out(task, [earlier for trial in needs for earlier in trial.lineage])
        _check_select(stage.select, task)
        task = replace(task, wanted=(*task.wanted, stage.select)) if stage.select else task
        parameters = sizes(task.card.architecture).parameters
        keeps_statistics = card is not None and not (task.training and task.training.tuning.train_batch_norm)
        _check_use(task, is_trained=keeps_statistics)
        if task.training and _needs_whole_batch(task, is_trained=keeps_statistics):
            task = replace(task, training=replace(task.training, needs_whole_batch=True))
    except UserError as error:
        if str(error).startswith("datasets."):
            raise
        raise UserError(f"stages.{stage.name}{f' ({sweep.label(brief)})' if swept else ''}: {error}") from None
    workers, resources = settings.workers or job.workers, job.resources
    request = Request(
        workers.min if workers else None,
        workers.max if workers else None,
        cpus=resources.cpus_per_worker,
        device=resources.device,
        accelerator=resources.accelerator,
        decode_nodes=resources.decode_nodes,
        wait_minutes=resources.wait_minutes,
        key=f"stages.{stage.name}.workers" if settings.workers else "workers",
    )
    return Trial(
        stage.name, swept, brief, settings, task, parameters, request, follows, reads, tuple(dict.fromkeys(awaits))
    )


def _text_side(assets: Assets, outside: Weights | None, parent: Trial | None) -> TextSide | None:
    """Return the text side of a stage's `from`, which is outside weights, an earlier trial or nothing."""
    if outside:
        return assets.text_side(outside)
    return parent.task.card.text if parent else None


def _check_use(task: Task, is_trained: bool) -> None:
    architecture, execution = task.card.architecture, task.execution
    batch_size = task.training.sampler.batch_size if task.training else 0
    in_parts = (execution.micro_batch_size or batch_size) < batch_size
    FAMILIES[architecture.family].check_use(
        architecture, Use(bool(batch_size), is_trained, in_parts, execution.parallel != "ddp")
    )
    if not task.training:
        return
    if task.training.tuning != Tuning():
        from vitrail.model.training.building import build_backbone, tune

        tune(build_backbone(architecture), task.training.tuning)  # which refuses what the network cannot take
    for source in task.setup.sources.values():
        FAMILIES[source.family].check_use(source, Use(False, True, False, execution.parallel != "ddp"))
    if execution.cuda_graphs and task.training.objective.coupled:
        raise UserError(f"`cuda_graphs` cannot record `{task.training.objective.name}`, a coupled loss. Turn it off.")


def _needs_whole_batch(task: Task, is_trained: bool) -> bool:
    """Return whether batch normalisation learns its statistics. A user's own objective is tried out for that."""
    assert task.training
    architecture, objective = task.card.architecture, task.training.objective
    if objective.job_settings is not None:
        from vitrail.model.training.objective_check import check_objective

        if check_objective(task.setup).has_batch_norm:
            if (task.execution.micro_batch_size or math.inf) < task.training.sampler.batch_size:
                raise UserError(
                    f"{objective.name} has batch normalisation, which needs the whole batch in one pass. Leave out "
                    "`micro_batch_size`, or use torch.nn.LayerNorm."
                )
            return True
    return not is_trained and FAMILIES[architecture.family].has_batch_norm(architecture)


def of_objective(by_key: Mapping[str, T]) -> dict[str, T]:
    """Return the values for an objective's sources by name, given those for all that a stage's `sources` lists."""
    return {key.removeprefix("objective."): value for key, value in by_key.items() if key != "from"}


def _check_select(select: str | None, task: Task) -> None:
    metrics = [name for name, _ in task.metrics]
    if twice := [name for name in metrics if metrics.count(name) > 1]:
        raise UserError(f"two of its probes give {twice[0]}, and would clash. Name the dataset twice under `datasets`.")
    if select and select not in metrics:
        raise UserError(f"select: the stage has no metric `{select}`. {nearest(select, metrics)}")
