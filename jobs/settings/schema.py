"""Every key of the job file, with its type and default."""

import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from vitrail.cluster.errors import nearest

FORMAT = 1


def _name(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z0-9_-]{1,100}", text):
        raise ValueError(f"`{text}` is not a name: use up to 100 letters, digits, - and _")
    return text


def _number(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("should be a number, not true or false")
    return value


def _short_for(expand: Callable[[Any], Any]) -> BeforeValidator:
    return BeforeValidator(lambda value: value if isinstance(value, dict | BaseModel | None) else expand(value))


def _mix(value: Any) -> Any:
    names = value if isinstance(value, list) else [value]
    return {str(name): None for name in names}


Number = BeforeValidator(_number)
Off = BeforeValidator(lambda value: None if value is False or value in (0, "off", "none") else value)
Listed = BeforeValidator(lambda value: value if isinstance(value, list | tuple) else [] if value is None else [value])

Name = Annotated[str, AfterValidator(_name)]
Names = Annotated[tuple[Name, ...], Listed, AfterValidator(lambda names: tuple(dict.fromkeys(names)))]
Count = Annotated[int, Field(ge=1, le=10**12), Number]
Whole = Annotated[int, Field(ge=0, lt=2**63), Number]
Positive = Annotated[float, Field(gt=0), Number]
Amount = Annotated[float, Field(ge=0), Number]
Rate = Annotated[float, Field(ge=0, lt=1), BeforeValidator(lambda value: 0 if value is None else value)]
Fraction = Annotated[float, Field(ge=0, le=1), Number]
Resolution = Annotated[int, Field(ge=1, le=4096), Number]


class Section(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, coerce_numbers_to_str=True, defer_build=True)

    @classmethod
    def known_keys(cls) -> list[str]:
        return [field.alias or name for name, field in cls.model_fields.items()]

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, given: Any) -> Any:
        for key in given if isinstance(given, dict) else ():
            if key not in cls.known_keys():
                raise ValueError(f"unknown key `{key}`. {nearest(key, cls.known_keys())}")
        return given


class Tracking(Section):
    uri: str | None = None
    experiment: str = Field(default="vitrail", min_length=1)


class Workers(Section):
    min: Count
    max: Count

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.min > self.max:
            raise ValueError(f"min ({self.min}) is above max ({self.max})")
        return self


WorkerCount = Annotated[Workers | None, _short_for(lambda count: {"min": count, "max": count})]


class Resources(Section):
    device: Literal["auto", "cpu", "gpu"] = "auto"
    accelerator: str | None = None
    cpus_per_worker: Positive = 1
    decode_nodes: dict[str, str] | None = None
    readers: Count | None = None
    buffer_mb: Count = 512
    wait_minutes: Amount = 10


class Dataset(Section):
    shards: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(min_length=1), Listed]
    image: str | None = None
    label: str | None = None
    split: str | None = None
    labels: str | None = None
    skip_bad_shards: bool = False
    slice: tuple[Fraction, Fraction] = (0, 1)
    limit: Count | None = None
    read_run: Count | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.slice[0] >= self.slice[1]:
            raise ValueError(f"slice {list(self.slice)} is empty: its start must be below its end")
        return self


class Model(Section):
    name: str | None = None
    width: Count | None = None
    depth: Count | None = None
    heads: Count | None = None
    mlp: Count | None = None
    pool: Literal["token", "mean"] | None = None
    positions: Literal["learned", "sincos"] | None = None
    pre_logits: bool | None = None
    stages: tuple[Count, ...] | None = None
    stem_width: Count | None = None
    factory: str | None = None
    args: dict[str, Any] | None = None


class Optimizer(Section):
    name: Literal["adamw", "sgd"] = "adamw"
    lr: Amount = 1e-3
    weight_decay: Amount = 0.1
    schedule: Literal["linear", "cosine", "constant"] = "linear"
    warmup_steps: Whole | None = None
    end_lr: Amount | None = None
    clip: Annotated[Positive | None, Off] = 1
    betas: tuple[Rate, Rate] = (0.9, 0.999)
    momentum: Rate = 0.9
    layer_decay: Annotated[float, Field(gt=0, le=1), Number] = 1


class FinetuneOptimizer(Optimizer):
    name: Literal["adamw", "sgd"] = "sgd"
    lr: Amount = 0.01
    weight_decay: Amount = 0
    schedule: Literal["linear", "cosine", "constant"] = "cosine"


class RandAugment(Section):
    ops: Annotated[int, Field(ge=0, le=16), Number] = 2
    magnitude: Annotated[float, Field(ge=0, le=30), Number] = 10


class Augment(Section):
    crop: Annotated[Literal["inception", "none"], BeforeValidator(lambda value: value or "none")] = "inception"
    flip: bool = True
    randaugment: Annotated[RandAugment | None, Off, BeforeValidator(lambda on: {} if on is True else on)] = None
    mixup: Annotated[Positive | None, Off] = None


class Shots(Section):
    train: Name
    eval: Annotated[Names, Field(min_length=1)]
    shots: Annotated[tuple[Count, ...], Field(min_length=1), Listed] = (1, 5, 10, 25)
    repeats: Annotated[int, Field(ge=1, le=1000), Number] = 3


class Probe(Shots):
    every: Count | None = None


class Stage(Section):
    """What every kind of stage takes, beside `sweep` and `select`."""

    kind: str
    seed: Whole | None = None
    workers: WorkerCount = None
    eval: Names = ()
    eval_resize: Literal["squash", "center"] = "squash"
    resolution: Resolution | None = None
    precision: Literal["auto", "fp32", "bf16"] = "auto"
    parallel: Literal["ddp", "fsdp", "hsdp"] = "ddp"
    compile: Annotated[bool | None, BeforeValidator(lambda value: None if value == "auto" else value)] = None
    micro_batch_size: Count | None = None
    max_bad_samples: Whole | None = None


class TrainStage(Stage):
    train: Annotated[dict[Name, Positive | None], Field(min_length=1), _short_for(_mix)]
    epochs: Positive | None = None
    steps: Count | None = None
    batch_size: Count
    optimizer: Optimizer
    loss: Literal["softmax", "sigmoid"] = "softmax"
    head_bias: Annotated[float, Number] | None = None
    label_smoothing: Rate = 0
    dropout: Rate = 0
    stochastic_depth: Rate = 0
    ema: Annotated[Rate | None, Off] = None
    augment: Augment = Augment()
    activation_checkpointing: bool = False
    probes: dict[Name, Probe] = {}
    predictions: bool = False
    log_every: Count = 10
    eval_every: Count | None = None
    checkpoint_every: Count = 1000
    checkpoint_minutes: Positive = 30
    keep_checkpoints: Count = 2
    log_model: bool = False
    register_as: str | None = Field(None, alias="register", min_length=1)

    @model_validator(mode="after")
    def _check(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("give either `epochs` or `steps`")
        if len({weight is None for weight in self.train.values()}) > 1:
            raise ValueError("give every dataset in `train` a weight, or none")
        return self


class Pretrain(TrainStage):
    model: Annotated[Model, _short_for(lambda name: {"name": name})]
    resolution: Resolution = 224
    batch_size: Count = 4096
    optimizer: Optimizer = Optimizer()


class Sourced(Section):
    source: str = Field(alias="from", min_length=1)


class Finetune(TrainStage, Sourced):
    resolution: Resolution = 384
    batch_size: Count = 512
    optimizer: FinetuneOptimizer = FinetuneOptimizer()
    freeze_backbone: bool = False


class Fewshot(Shots, Stage, Sourced):
    pass


class Evaluate(Stage, Sourced):
    eval: Annotated[Names, Field(min_length=1)]
    loss: Literal["softmax", "sigmoid"] | None = None
    predictions: bool = False


KINDS: dict[str, type[Stage]] = {"pretrain": Pretrain, "finetune": Finetune, "fewshot": Fewshot, "evaluate": Evaluate}


class JobFile(Section):
    """The top level. A stage is checked once for each trial of its sweep, since the sweep may supply its keys."""

    format: Count = FORMAT
    name: Name
    output: str | None = Field(None, min_length=1)
    seed: Whole = 0
    workers: WorkerCount = None
    max_restarts: Whole = 3
    resources: Resources = Resources()
    tracking: Tracking = Tracking()
    datasets: dict[Name, Annotated[Dataset, _short_for(lambda shards: {"shards": shards})]]
    stages: Annotated[dict[Name, dict[str, Any]], Field(min_length=1)]
