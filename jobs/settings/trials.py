"""From a job's settings to its trials. All that can be checked before a worker starts is checked here."""

import dataclasses
import functools
import logging
import math
import shlex
import sys
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError, nearest
from vitrail.cluster.resources import Request
from vitrail.jobs.settings import schema, sweep
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import Job, Stage, Variant, is_stage_name
from vitrail.jobs.task import Cadence, Evaluation, Probe, Task, Training
from vitrail.model.families.architecture import describe, retarget
from vitrail.model.families.cost import Cost, cost
from vitrail.model.training.settings import Execution, Objective, Optimization
from vitrail.model.weights.card import Card
from vitrail.pipeline.dataset import shared_numbering
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation

SIGMOID_HEAD_BIAS = -10.0  # every class starts as unlikely, as nearly all of 20,000 are

_warn_once = functools.cache(logging.getLogger(__name__).warning)  # a sweep resolves a stage many times


@dataclass(frozen=True, eq=False)
class Trial:
    """One run of a stage. Its task has no folder yet, and no source if that is an earlier trial's result."""

    stage: str
    swept: dict[str, Any]  # its own swept keys, and those of the trial it follows as `<stage>.<key>`
    brief: dict[str, Any]  # the same, as its label has it
    settings: schema.Stage
    task: Task
    cost: Cost
    request: Request
    parent: "Trial | None"

    @property
    def label(self) -> str:
        return sweep.label(self.brief)

    @property
    def title(self) -> str:
        return f"{self.stage} ({self.label})" if self.swept else self.stage

    @property
    def images_seen(self) -> int:
        return self.task.steps * self.task.training.sampler.batch_size if self.task.training else 0

    @property
    def flops(self) -> int:
        """Of training: two for each multiply-add forward, and four backward."""
        return 6 * self.cost.macs * self.images_seen


def resolve(job: Job, assets: Assets, upto: str | None = None) -> dict[str, list[Trial]]:
    """Each stage's trials. After a sweep with `select` there is a set for each possible winner, with equal labels."""
    if job.factories() and str(job.folder) not in sys.path:
        sys.path.insert(0, str(job.folder))  # so that a network can lie beside its job file
    trials: dict[str, list[Trial]] = {}
    for name, stage in job.stages.items():
        trials[name] = []
        labels = set()
        for variant in stage.variants:
            source = getattr(variant.settings, "source", "")
            parents: list[Trial] | list[None] = trials[source] if source and is_stage_name(source) else [None]
            for parent in parents:
                trials[name].append(_trial(job, stage, variant, parent, assets))
                labels.add(trials[name][-1].label)
                sweep.check_count(len(labels), f"stages.{name}, with the sweeps that it follows,")
        if name == upto:
            break
    return trials


def _trial(job: Job, stage: Stage, variant: Variant, parent: Trial | None, assets: Assets) -> Trial:
    settings, swept, brief = variant.settings, variant.swept, variant.brief
    if parent and not job.stages[parent.stage].select:
        swept = {f"{parent.stage}.{key}": value for key, value in parent.swept.items()} | swept
        brief = {f"{parent.stage}.{key}": value for key, value in parent.brief.items()} | brief
    peek = ["vitrail", "peek", *job.arguments, "--stage", stage.name]
    peek += ["--trial", sweep.label(brief)] if swept else []
    try:
        task = _task(job, settings, parent, assets, storage.redact(shlex.join(peek)))
        _check_select(stage.select, task)
        price = cost(task.card.architecture)
    except UserError as error:
        if str(error).startswith("datasets."):
            raise
        raise UserError(f"stages.{stage.name}{f' ({sweep.label(brief)})' if swept else ''}: {error}") from None
    workers, wanted = settings.workers or job.workers, job.resources
    request = Request(
        workers.min if workers else None,
        workers.max if workers else None,
        cpus=wanted.cpus_per_worker,
        device=wanted.device,
        accelerator=wanted.accelerator,
        decode_nodes=wanted.decode_nodes,
        wait_minutes=wanted.wait_minutes,
        key=f"stages.{stage.name}.workers" if settings.workers else "workers",
    )
    return Trial(stage.name, swept, brief, settings, task, price, request, parent)


def _task(job: Job, settings: schema.Stage, parent: Trial | None, assets: Assets, peek: str) -> Task:
    seed = job.seed if settings.seed is None else settings.seed
    source = assets.weights(settings.source) if isinstance(settings, schema.Sourced) and not parent else None
    before = parent.task.card if parent else source.card if source else None
    training, probes = None, []
    if isinstance(settings, schema.TrainStage):
        card, training = _training(settings, before, seed, assets, peek)
        probes = [_probe(probe, probe.every, assets) for probe in settings.probes.values()]
    else:
        assert before is not None
        resolution = settings.resolution or before.architecture.resolution
        card = dataclasses.replace(
            before, architecture=retarget(before.architecture, resolution=resolution, classes=None)
        )
        if isinstance(settings, schema.Fewshot):
            probes = [_probe(settings, None, assets)]
        elif source and not source.has_head:
            raise UserError(f"{source.location} has no classifier to evaluate. Use a finetune or a fewshot stage.")
    evaluations = tuple(
        Evaluation(assets.dataset(name).numbered_as(card.architecture.classes, card.class_names), settings.predictions)
        for name in settings.eval
        if isinstance(settings, schema.TrainStage | schema.Evaluate)
    )
    return Task(
        folder="",
        card=dataclasses.replace(card, resize=settings.eval_resize),
        seed=seed,
        source=source,
        training=training,
        objective=Objective(getattr(settings, "loss", None) or card.loss, getattr(settings, "label_smoothing", 0)),
        evaluations=evaluations,
        probes=tuple(probes),
        steps=training.optimization.steps if training else 0,
        max_bad_samples=settings.max_bad_samples,
        execution=Execution(
            settings.precision,
            settings.parallel,
            settings.compile,
            getattr(settings, "activation_checkpointing", False),
            settings.micro_batch_size,
        ),
    )


def _training(s: schema.TrainStage, before: Card | None, seed: int, assets: Assets, peek: str) -> tuple[Card, Training]:
    assert s.resolution is not None
    datasets, classes, class_names = shared_numbering([assets.dataset(name) for name in s.train])
    weights = tuple(weight or dataset.samples for weight, dataset in zip(s.train.values(), datasets, strict=True))
    sampler = TrainSampler(datasets, weights, s.batch_size, seed, s.resolution, Crop(s.augment.crop))

    overrides = {"dropout": s.dropout, "stochastic_depth": s.stochastic_depth}
    overrides["head_bias"] = _head_bias(s, classes)
    if isinstance(s, schema.Pretrain):
        given = s.model.model_dump(exclude={"name"})
        architecture = describe(s.model.name, classes=classes, resolution=s.resolution, **given, **overrides)
        if s.model.pre_logits is None and architecture.family in ("vit", "hybrid"):
            architecture = dataclasses.replace(architecture, pre_logits=True)
        card = Card(architecture, class_names=class_names, loss=s.loss)
    else:
        assert before is not None
        architecture = retarget(before.architecture, resolution=s.resolution, classes=classes, **overrides)
        card = dataclasses.replace(before, architecture=architecture, class_names=class_names, loss=s.loss)

    rand = s.augment.randaugment or schema.RandAugment(ops=0, magnitude=0)
    augmentation = Augmentation(
        seed, s.augment.flip, rand.ops, rand.magnitude, s.augment.mixup or 0, card.mean, card.std
    )
    cadence = Cadence(s.log_every, s.eval_every, s.checkpoint_every, s.checkpoint_minutes, s.keep_checkpoints)
    return card, Training(sampler, augmentation, _optimization(s, sampler), cadence, peek)


def _head_bias(s: schema.TrainStage, classes: int) -> float:
    if s.head_bias is not None or s.loss != "sigmoid" or not isinstance(s, schema.Pretrain):
        return s.head_bias or 0.0
    if classes < 1000:  # the tanh layer saturates to make up the difference, and then passes little gradient
        _warn_once(
            f"The sigmoid head's bias starts at {SIGMOID_HEAD_BIAS:g}, which suits thousands of classes. With "
            f"{classes}, learning may stall: try `head_bias: {-math.log(classes):.1f}`."
        )
    return SIGMOID_HEAD_BIAS


def _optimization(s: schema.TrainStage, sampler: TrainSampler) -> Optimization:
    steps = s.steps or math.ceil(Fraction(str(s.epochs)) * sampler.samples / s.batch_size)  # exact: 0.1 x 30 is 3
    given = s.optimizer.model_dump(exclude_none=True)
    defaults: dict[str, Any] = {
        "warmup_steps": min(10_000 if isinstance(s, schema.Pretrain) else 500, steps // 5),
        "end_lr": min(1e-5, s.optimizer.lr) if s.optimizer.schedule == "linear" else 0.0,
        "clip": None,
    }
    return Optimization(steps, **defaults | given, freeze_backbone=getattr(s, "freeze_backbone", False), ema=s.ema)


def _probe(settings: schema.Shots, every: int | None, assets: Assets) -> Probe:
    support = assets.dataset(settings.train)
    queries = tuple(assets.dataset(name).numbered_as(support.classes, support.class_names) for name in settings.eval)
    return Probe(support, queries, tuple(sorted(set(settings.shots))), settings.repeats, every)


def _check_select(select: str | None, task: Task) -> None:
    metrics = [f"{each.dataset.name}/{name}" for each in task.evaluations for name in ("top1", "top5", "loss")]
    metrics += [f"{query.name}/{shots}shot" for each in task.probes for query in each.queries for shots in each.shots]
    if len(set(metrics)) < len(metrics):
        raise UserError("two of its probes score the same dataset at the same shots, so their metrics would clash.")
    if select and select not in metrics:
        raise UserError(f"select: the stage has no metric `{select}`. {nearest(select, metrics)}")
