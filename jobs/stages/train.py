"""The stages that train. Pretraining and fine-tuning differ in their defaults, and only one takes a new network."""

import dataclasses
import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any, ClassVar

from vitrail.cluster.errors import UserError
from vitrail.cluster.fields import (
    INCIDENTAL,
    MAX_COUNT,
    BatchSize,
    Before,
    Count,
    Filled,
    Key,
    Name,
    Off,
    Positive,
    Rate,
    Text,
    Within,
    part,
    plain,
    short_for,
)  # fmt: skip
from vitrail.jobs.stages import keep_best
from vitrail.jobs.stages.classes import Classes, warn_once
from vitrail.jobs.stages.evaluate import Evaluation, numbered_for
from vitrail.jobs.stages.probes import ProbeSettings
from vitrail.jobs.stages.stage import From, Given, Stage
from vitrail.jobs.task import Cadence, Scoring, Task, Training
from vitrail.model.families import describe, retarget
from vitrail.model.families.external import source_digests
from vitrail.model.families.settings import ModelSettings
from vitrail.model.objectives import ObjectiveSettings
from vitrail.model.objectives.classify import Supervised, own_code
from vitrail.model.training.settings import Optimization
from vitrail.model.weights.card import Card, new_card
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation

PRETRAIN_RESOLUTION, FINETUNE_RESOLUTION = 224, 384  # the paper's, for the paper's networks
_RANDOMNESS = ("dropout", "stochastic_depth", "uniform_stochastic_depth", "patch_dropout")  # the network takes them
SIGMOID_HEAD_BIAS = -10.0  # every class starts as unlikely, as nearly all of 20,000 are


def _mix(value: Any) -> Any:
    """A dataset, or a list of them, is short for a mix with no weights."""
    if isinstance(value, dict | None):
        return value
    return {str(name): None for name in (value if isinstance(value, list) else [value])}


@dataclass(frozen=True, kw_only=True)
class TrainStage(Stage, Cadence, Classes):
    trains = True
    longest_warmup: ClassVar[int]

    train: Annotated[dict[Name, Positive | None], Filled, Before(_mix)]
    objective: ObjectiveSettings = field(default_factory=Supervised)
    epochs: Positive | None = None
    steps: Count | None = None
    batch_size: BatchSize
    optimizer: Optimization
    head_bias: Annotated[float, Within()] | None = None
    dropout: Rate = 0
    stochastic_depth: Rate = 0
    uniform_stochastic_depth: bool = False
    patch_dropout: Rate = 0
    ema: Annotated[Rate | None, Off] = None
    augment: Augmentation = Augmentation(flip=True)
    activation_checkpointing: Annotated[bool, INCIDENTAL] = False
    cuda_graphs: Annotated[bool, INCIDENTAL] = False
    probes: Annotated[dict[Name, ProbeSettings], INCIDENTAL] = field(default_factory=dict)
    keep_best: Text | None = None
    patience: Count | None = None
    predictions: Annotated[bool, INCIDENTAL] = False
    log_model: Annotated[bool, INCIDENTAL] = False
    register_as: Annotated[Text | None, Key("register"), INCIDENTAL] = None

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either `epochs` or `steps`")
        if len({weight is None for weight in self.train.values()}) > 1:
            raise ValueError("give every dataset in `train` a weight, or none")
        if self.uniform_stochastic_depth and not self.stochastic_depth:
            raise ValueError("`uniform_stochastic_depth` needs `stochastic_depth`, which gives the rate")
        if self.whole_mixed_labels and not (self.augment.mixup or self.augment.cutmix):
            raise ValueError("`whole_mixed_labels` needs `augment.mixup` or `augment.cutmix`")
        if self.patience and not self.keep_best:
            raise ValueError("`patience` needs `keep_best`, which names the metric to watch")
        if self.head == "keep" and self.head_bias is not None:
            raise ValueError("`head_bias` is for a new head, and this stage has `head: keep`")

    def factories(self) -> list[str]:
        return own_code(self.loss)

    def sources(self) -> dict[str, str]:
        return super().sources() | ({"objective.teacher": self.objective.teacher} if self.objective.teacher else {})

    def uses(self) -> dict[str, list[str]]:
        probes = {f"probes.{key}": [probe.train, *probe.eval] for key, probe in self.probes.items()}
        return super().uses() | {"train": list(self.train)} | probes

    def task(self, given: Given) -> Task:
        objective = self.objective.given(given.card, given.teacher)
        self._refuse_unused(objective)
        datasets, classes, class_names = self._numbered(given, objective, [given.dataset(name) for name in self.train])
        card = self._network(given, classes, **{key: getattr(self, key) for key in _RANDOMNESS})
        weights = tuple(weight or each.samples for weight, each in zip(self.train.values(), datasets, strict=True))
        interpolation = card.interpolation if card.sets_defaults else Crop.interpolation
        crop = Crop(self.augment.crop, interpolation=interpolation, area=self.augment.crop_area)
        side = objective.side(card.architecture)
        sampler = TrainSampler(datasets, weights, self.batch_size, given.seed, side, crop, self.augment.repeats)
        steps = self.steps or math.ceil(Fraction(str(self.epochs)) * sampler.samples / self.batch_size)  # 0.1 x 30 is 3
        if steps > MAX_COUNT:
            raise UserError(f"epochs is {self.epochs:g}, which is more than the limit of {MAX_COUNT:,} steps.")
        labels = self._classify(given, objective, sampler)
        card = dataclasses.replace(card, class_names=class_names, loss=labels.loss, objective=objective.kept())
        augmentation = dataclasses.replace(self.augment, seed=given.seed, mean=card.mean, std=card.std)
        training = Training(
            sampler,
            augmentation,
            self._optimization(steps),
            part(Cadence, self),
            given.peek,
            keep_head=self.head == "keep",
            objective=objective.for_network(card),
        )
        scorings: list[Scoring] = [probe.scoring(given, probe.every) for probe in self.probes.values()]
        if queries := numbered_for(card, self.eval, given):
            scorings.insert(0, Evaluation(queries, self.eval_every, predictions=self.predictions))
        task = self._task(given, card, training=training, objective=labels, scorings=tuple(scorings), steps=steps)
        return keep_best.watching(task, self.keep_best, self.patience) if self.keep_best else task

    def identity(self, task: Task) -> dict[str, Any]:
        assert task.training
        sampler, optimization = task.training.sampler.identity(), task.training.optimization
        teacher = {"teacher": task.teacher.digest} if task.teacher else {}
        return {
            **{key: getattr(optimization, key) for key in ("steps", "ema", "freeze_backbone")},
            "seed": task.seed,
            "train": sampler | {"datasets": dict(enumerate(sampler["datasets"]))},
            "objective": task.training.objective.identity() | teacher,
            "batch_size": self.batch_size,
            "label_smoothing": self.label_smoothing,
            "optimizer": optimization.identity(),
            "augment": self.augment.identity(),
            "loss_code": source_digests(task.objective.own),
            "keep_best_on": keep_best.identity(task, self.keep_best) if self.keep_best else {},
        }

    def resolved(self, task: Task) -> dict[str, Any]:
        assert task.training
        found = {"steps": task.steps, "loss": task.objective.name, "optimizer": plain(task.training.optimization)}
        return super().resolved(task) | found | {"objective": plain(task.training.objective)}

    def _network(self, given: Given, classes: int, **changes: Any) -> Card:
        raise NotImplementedError

    def _adapted(self, card: Card, usual_resolution: int, classes: int, **changes: Any) -> Card:
        changes |= {"classes": None} if self.head == "keep" else {"classes": classes, "head_bias": self._bias(classes)}
        if (pooling := self._pooling(card.architecture)) and self.head == "keep":
            raise UserError("`head: keep` cannot be used: `pool` changes the features that the head was trained on.")
        changes |= pooling | {"resolution": self.resolution or usual_resolution}
        return dataclasses.replace(card, architecture=retarget(card.architecture, **changes))

    def _bias(self, classes: int) -> float:
        return self.head_bias or 0.0

    def _optimization(self, steps: int) -> Optimization:
        return dataclasses.replace(
            self.optimizer.over(steps, self.longest_warmup), ema=self.ema, precision=self.precision
        )


@dataclass(frozen=True, kw_only=True)
class Pretrain(TrainStage):
    title, pretrains, longest_warmup = "Pretrained", True, 10_000

    source: Annotated[str, Key("from")] = ""
    model: Annotated[ModelSettings | None, short_for("name")] = None
    batch_size: BatchSize = 4096
    optimizer: Optimization = Optimization()

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.source) == bool(self.model):
            raise ValueError("give either `from` or `model`: weights to go on from, or a new network")
        if self.model and self.pool:
            raise ValueError("`pool` is for weights that `from` names. A new network takes `model.pool`")
        if self.model and self.model.positions == "learned" and "positions" in self.objective.frozen:
            raise ValueError(
                f"`objective: {self.objective.name}` keeps the positions fixed. Leave out `model.positions`"
            )

    def factories(self) -> list[str]:
        return super().factories() + ([self.model.factory] if self.model and self.model.factory else [])

    def _network(self, given: Given, classes: int, **changes: Any) -> Card:
        if not self.model:
            assert given.card
            return self._adapted(given.card, given.card.architecture.resolution, classes, **changes)
        changes |= dataclasses.asdict(self.model) | {"head_bias": self._bias(classes)}
        changes |= {"resolution": self.resolution or PRETRAIN_RESOLUTION, "classes": classes}
        pixels = changes.pop("mean"), changes.pop("std")
        return new_card(describe(pretraining=isinstance(self.objective, Supervised), **changes), *pixels)

    def _bias(self, classes: int) -> float:
        if self.head_bias is not None or self.loss != "sigmoid":
            return super()._bias(classes)
        if classes < 1000:  # the tanh layer saturates to make up the difference, and then passes little gradient
            warn_once(
                f"The sigmoid head's bias starts at {SIGMOID_HEAD_BIAS:g}, which suits thousands of classes. With "
                f"{classes}, learning may stall: try `head_bias: {-math.log(classes):.1f}`."
            )
        return SIGMOID_HEAD_BIAS


@dataclass(frozen=True, kw_only=True)
class Finetune(TrainStage):
    title, longest_warmup = "Fine-tuned", 500

    source: From = field()
    batch_size: BatchSize = 512
    optimizer: Optimization = Optimization(name="sgd", lr=0.01, weight_decay=0, schedule="cosine")
    freeze_backbone: bool = False

    def _network(self, given: Given, classes: int, **changes: Any) -> Card:
        assert given.card
        usual = given.card.architecture.resolution if given.card.sets_defaults else FINETUNE_RESOLUTION
        return self._adapted(given.card, usual, classes, **changes)

    def _optimization(self, steps: int) -> Optimization:
        return dataclasses.replace(super()._optimization(steps), freeze_backbone=self.freeze_backbone)
