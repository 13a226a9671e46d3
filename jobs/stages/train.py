"""What the `pretrain` and `finetune` stages share: their keys, and the making of a training task."""

import dataclasses
import math
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Annotated, Any, ClassVar

from vitrail.errors import UserError
from vitrail.job_keys import (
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
)
from vitrail.jobs.stages import defaults, keep_best
from vitrail.jobs.stages.classes import ClassSettings
from vitrail.jobs.stages.evaluate import evaluation_of
from vitrail.jobs.stages.optimizer import OptimizerSettings
from vitrail.jobs.stages.probes import ProbeSettings, datasets_of, scorings_of
from vitrail.jobs.stages.stage import JobParts, Stage
from vitrail.jobs.stages.zeroshot import Prompted
from vitrail.jobs.task import Cadence, Scoring, Task, Training
from vitrail.model.families import retarget, sizes
from vitrail.model.families.external import source_digests
from vitrail.model.objectives import ObjectiveSettings
from vitrail.model.objectives.base import Objective
from vitrail.model.objectives.classification.loss import ClassificationLoss, own_code
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import Optimization
from vitrail.model.training.tuning import Tuning
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import LABELS, BatchSpec, View
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.decoding.crop import Crop
from vitrail.pipeline.sampling.sampler import TrainSampler
from vitrail.pipeline.transforms.settings import Augmentation

_RANDOMNESS = ("dropout", "stochastic_depth", "uniform_stochastic_depth", "patch_dropout")  # the network takes them
_UNSTATED_AUGMENTATION = Augmentation(flip=None)


def _mix(value: Any) -> Any:
    """Expand one dataset's name, or a list of names, into a mix with no weights."""
    if isinstance(value, dict | None):
        return value
    return {str(name): None for name in (value if isinstance(value, list) else [value])}


def _shared_bit_depth(datasets: tuple[Dataset, ...]) -> int | None:
    """Return the `bit_depth` that the training sets state, which the weights then apply. None if they differ."""
    stated = {dataset.bit_depth for dataset in datasets if dataset.bit_depth}
    return stated.pop() if len(stated) == 1 else None


def _captioned(dataset: Dataset, job: JobParts, objective: Objective) -> Dataset:
    """Return a training set with its captions, or raise UserError if most of its samples have none."""
    dataset = job.with_captions(dataset)
    if not dataset.captions:
        raise UserError(
            f"`objective: {objective.name}` needs captions, and {dataset.name} has none. Its fields are "
            f"{', '.join(dataset.index.manifest['fields'])}. Its key `caption` takes txt, json:<field> or a column."
        )
    if 2 * dataset.captions.empty > dataset.index.samples and not dataset.masks:
        raise UserError(
            f"{dataset.captions.empty:,} of the {dataset.index.samples:,} captions of {dataset.name} are empty, or are "
            "not UTF-8 text. Check the dataset key `caption`, or list the captioned samples under `only`."
        )
    return dataset


@dataclass(frozen=True, kw_only=True)
class TrainStage(Stage, Cadence, ClassSettings, Tuning):
    """The keys that pretraining and fine-tuning share, and the making of a training task from them."""

    trains = True
    longest_warmup: ClassVar[int]  # of those that it chooses itself
    largest_batch: ClassVar[int]

    train: Annotated[dict[Name, Positive | None], Filled, Before(_mix)]
    objective: ObjectiveSettings = field(default_factory=Classification)
    epochs: Positive | None = None
    steps: Count | None = None
    batch_size: BatchSize | None = None
    optimizer: OptimizerSettings = OptimizerSettings()
    head_bias: Annotated[float, Within()] | None = None
    dropout: Rate = 0
    stochastic_depth: Rate = 0
    uniform_stochastic_depth: bool = False
    patch_dropout: Rate = 0
    ema: Annotated[Rate | None, Off] = None
    augment: Augmentation = _UNSTATED_AUGMENTATION
    activation_checkpointing: Annotated[bool, INCIDENTAL] = False
    cuda_graphs: Annotated[bool, INCIDENTAL] = False
    probes: Annotated[dict[Name, ProbeSettings], INCIDENTAL] = field(default_factory=dict)
    keep_best: Text | None = None
    patience: Count | None = None
    calibrate: Annotated[Name | None, Off] = None
    predictions: Annotated[bool, INCIDENTAL] = False
    log_model: Annotated[bool, INCIDENTAL] = False
    register_as: Annotated[Text | None, Key("register"), INCIDENTAL] = None

    def __post_init__(self) -> None:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either `epochs` or `steps`")
        has_weight = [weight is not None for weight in self.train.values()]
        if any(has_weight) and not all(has_weight):
            raise ValueError("give every dataset in `train` a weight, or none")
        if self.uniform_stochastic_depth and not self.stochastic_depth:
            raise ValueError("`uniform_stochastic_depth` needs `stochastic_depth`, which gives the rate")
        if self.whole_mixed_labels and not (self.augment.mixup or self.augment.cutmix):
            raise ValueError("`whole_mixed_labels` needs `augment.mixup` or `augment.cutmix`")
        if self.patience and not self.keep_best:
            raise ValueError("`patience` needs `keep_best`, which names the metric to watch")
        if self.calibrate and (self.calibrate not in self.eval or self.calibrate in self.train):
            raise ValueError("`calibrate` must name a dataset of `eval` that is not trained on")
        if self.head == "keep" and self.head_bias is not None:
            raise ValueError("`head_bias` is for a new head, and this stage has `head: keep`")

        if part(Tuning, self) != Tuning() and self.mode in ("new", "head"):
            raise ValueError("`lora`, `train_blocks` and `train_batch_norm` need `from`, and no `freeze_backbone`")
        if self.lora and (self.objective.averaged_backbone or not self.objective.trains_backbone):
            raise ValueError(f"`lora` does not go with this `objective: {self.objective.name}`. Use `train_blocks`")

    def factories(self) -> list[str]:
        return own_code(self.loss) + self.objective.factories()

    def sources(self) -> dict[str, str]:
        return super().sources() | {f"objective.{name}": where for name, where in self.objective.sources().items()}

    def uses(self) -> dict[str, list[str]]:
        probes = {f"probes.{key}": datasets_of(probe) for key, probe in self.probes.items()}
        return super().uses() | {"train": list(self.train)} | probes

    @property
    def mode(self) -> defaults.Mode:
        """Which kind of training this is, which decides the defaults."""
        raise NotImplementedError

    def task(self, job: JobParts) -> Task:
        objective = self.objective.update_from_config(job.card, job.sources)
        for key, why in objective.refused_keys.items():
            if getattr(self, key, None):
                raise UserError(f"`{key}` does not go with `objective: {objective.name}`: {why}. Leave it out.")
        objective, datasets = objective.for_data([job.dataset(name) for name in self.train])
        self._refuse_unused(objective)
        self._refuse_without_eval()
        datasets, classes, class_names = self._numbered(job, objective, datasets)
        loss_fn = self._loss(job, objective, datasets)
        randomness = {key: getattr(self, key) for key in _RANDOMNESS}
        card = self._network(job, classes, head_bias=self._head_bias(loss_fn, classes, datasets), **randomness)
        card = dataclasses.replace(card, class_names=class_names, loss=loss_fn.loss, objective=objective.saved_config())
        card = dataclasses.replace(card, bit_depth=_shared_bit_depth(datasets), calibration=None)
        if self.augment.crop == "none" and not self.eval_resize:  # it learns from whole images, so it scores them whole
            card = dataclasses.replace(card, resize="squash", crop_share=None)
        if objective.needs_captions:
            objective = objective.with_text(card, job.text_side, job.text_model)
            card = dataclasses.replace(card, text=objective.text_side)
            datasets = tuple(_captioned(dataset, job, objective) for dataset in datasets)
        objective = objective.for_network(card)
        sampler = self._sampler(job, card, objective, datasets)
        if objective.needs_labels:
            loss_fn = self._with_options(loss_fn, sampler)
        steps = self._steps(sampler)
        objective = self.objective.finish_planning(objective.for_length(steps))
        training = Training(
            sampler,
            self._optimization(card, objective, sampler, steps),
            part(Cadence, self),
            job.peek,
            keep_head=self.head == "keep",
            objective=objective,
            source_cards={name: objective.source_card(name, source) for name, source in job.sources.items()},
            tuning=part(Tuning, self),
            calibrate=self.calibrate,
        )
        if self.calibrate and (card.text or objective.needs_targets):
            raise UserError("`calibrate` is for a classifier. Leave it out.")
        scorings = self._scorings(job, card)
        task = self._task(job, card, training=training, loss_fn=loss_fn, scorings=scorings, steps=steps)
        return keep_best.watching(task, self.keep_best, self.patience) if self.keep_best else task

    def identity(self, task: Task) -> dict[str, Any]:
        assert task.training
        sampler, optimization = task.training.sampler, task.training.optimization
        order = sampler.identity()
        sources = {name: weights.digest for name, weights in task.sources.items()}
        augment, crop = self._augment.identity(), self._crop(task.card)
        if crop.area != Crop.area:
            augment["crop_area"] = crop.area
        if crop.interpolation != Crop.interpolation:
            augment["interpolation"] = crop.interpolation
        reads_length = task.training.objective.reads_length or optimization.end_weight_decay is not None
        return {
            **({"schedule_steps": optimization.steps} if reads_length else {}),  # so a longer run shares no step
            "views": {name: view.identity() for name, view in sampler.spec.views.items() if sampler.spec.crops > 1},
            **{key: getattr(optimization, key) for key in ("steps", "ema", "freeze_backbone")},
            "seed": task.seed,
            "train": order | {"datasets": dict(enumerate(order["datasets"]))},
            "objective": task.training.objective.identity() | sources,
            "objective_code": {name: source_digests(name) for name in self.objective.factories()},
            "batch_size": sampler.batch_size,
            "label_smoothing": self.label_smoothing,
            "optimizer": optimization.identity(),
            "augment": augment,
            "loss_code": source_digests(task.loss_fn.own),
            "calibrate_on": {
                "data": [each.identity() for each in task.datasets if each.name == self.calibrate][:1],
                "resize": task.card.cropping,
            }
            if self.calibrate
            else {},
            "keep_best_on": keep_best.identity(task, self.keep_best) if self.keep_best else {},
        }

    def resolved(self, task: Task) -> dict[str, Any]:
        assert task.training
        sampler, optimization = task.training.sampler, task.training.optimization
        unused_keys = {"betas", "momentum"} - set(OPTIMIZERS[optimization.name].reads)
        if optimization.end_weight_decay is None:
            unused_keys.add("end_weight_decay")
        crop = sampler.spec.first_view.crop
        return super().resolved(task) | {
            "steps": task.steps,
            "batch_size": sampler.batch_size,
            "loss": task.loss_fn.name,
            "optimizer": {key: value for key, value in plain(optimization).items() if key not in unused_keys},
            "augment": plain(self._augment) | {"crop_area": list(crop.area), "interpolation": crop.interpolation},
            "objective": task.training.objective.settings(),
        }

    def _scorings(self, job: JobParts, card: Card) -> tuple[Scoring, ...]:
        """Return the scorings of `eval`, by the head or else zero-shot, and then those of the probes."""
        scorings: list[Scoring] = []
        if self.eval and card.text:
            scorings += Prompted(eval=self.eval).scorings(job, self.eval_every, self.predictions)
        elif self.eval:
            scorings.append(evaluation_of(card, self.eval, job, self.eval_every, self.predictions))
        for probe in self.probes.values():
            scorings += scorings_of(probe, job, has_text_tower=card.text is not None)
        return tuple(scorings)

    @property
    def _augment(self) -> Augmentation:
        """`augment`, with the objective's defaults for the keys that the job leaves out."""
        usual = {"flip": True, **self.objective.augment_defaults}
        if self.augment.crop == "none":
            usual.pop("crop_area", None)
        unset: dict[str, Any] = {key: value for key, value in usual.items() if getattr(self.augment, key) is None}
        return dataclasses.replace(self.augment, **unset)

    def _refuse_without_eval(self) -> None:
        for key in ("eval_every", "predictions"):
            if getattr(self, key) and not self.eval:
                raise UserError(f"`{key}` would do nothing. List a dataset under `eval`, or leave it out.")

    def _head_bias(self, loss_fn: ClassificationLoss, classes: int, datasets: tuple[Dataset, ...]) -> float:
        if self.head_bias is not None:
            return self.head_bias
        return defaults.sigmoid_bias(classes, datasets) if loss_fn.name == "sigmoid" else 0.0

    def _network(self, job: JobParts, classes: int, head_bias: float, **changes: Any) -> Card:
        """Return the card of the network to train: that of `from`, with this stage's head and resolution."""
        assert job.card
        original = job.card.architecture
        changes |= {"classes": None} if self.head == "keep" else {"classes": classes, "head_bias": head_bias}
        if (pooling := self._pooling(original)) and self.head == "keep":
            raise UserError("`head: keep` cannot be used: `pool` changes the features that the head was trained on.")
        changes |= pooling | {"resolution": self.resolution or original.resolution}
        architecture = dataclasses.replace(retarget(original, **changes), classes=classes)  # a kept head may gain some
        return dataclasses.replace(job.card, architecture=architecture)

    def _crop(self, card: Card) -> Crop:
        augment = self._augment
        area = Crop.area if self.mode == "new" or augment.crop == "none" else defaults.TRAINED_CROP_AREA
        return Crop(augment.crop, None, augment.interpolation or card.interpolation, augment.crop_area or area)

    def _batch_spec(self, job: JobParts, card: Card, objective: Objective) -> BatchSpec:
        """Return the objective's views, each with the stage's seed and the network's normalisation."""
        try:
            spec = objective.batch_spec(View(card.architecture.size, self._crop(card), self._augment))
        except UserError:
            raise
        except Exception as error:
            raise UserError(f"{objective.name}.batch_spec fails: {error!r}") from None
        if not isinstance(spec, BatchSpec):
            raise UserError(f"{objective.name}.batch_spec must return a BatchSpec, not a {type(spec).__name__}.")
        views = {}
        for name, view in spec.views.items():
            transforms: Any = view.transforms
            transforms = dataclasses.replace(transforms, seed=job.seed, mean=card.mean, std=card.std)
            views[name] = dataclasses.replace(view, transforms=transforms)
        return BatchSpec(views, tuple(dict.fromkeys((LABELS, *spec.fields))), spec.tokenizer)

    def _sampler(self, job: JobParts, card: Card, objective: Objective, datasets: tuple[Dataset, ...]) -> TrainSampler:
        augment = self.augment
        weights = tuple(
            weight or dataset.samples for weight, dataset in zip(self.train.values(), datasets, strict=True)
        )
        default_size = defaults.batch_size(sum(dataset.samples for dataset in datasets), self.largest_batch)
        batch_size = self.batch_size or max(default_size, 2 * augment.repeats)  # a batch holds every crop of two images
        spec = self._batch_spec(job, card, objective)
        return TrainSampler(datasets, weights, batch_size, job.seed, spec, augment.repeats)

    def _steps(self, sampler: TrainSampler) -> int:
        if self.steps:
            return self.steps
        steps = math.ceil(Fraction(str(self.epochs)) * sampler.samples / sampler.batch_size)  # so that 0.1 x 30 is 3
        if steps > MAX_COUNT:
            raise UserError(f"epochs is {self.epochs:g}, which is more than the limit of {MAX_COUNT:,} steps.")
        return steps

    def _optimization(self, card: Card, objective: Objective, sampler: TrainSampler, steps: int) -> Optimization:
        settings = self.optimizer.with_defaults(objective.optimizer_defaults(sampler.batch_size))
        optimization = settings.resolved(self.mode, sizes(card.architecture).parameters)
        optimization = optimization.over(steps, self.longest_warmup)
        return dataclasses.replace(optimization, ema=self.ema, precision=self.precision, seed=sampler.seed)
