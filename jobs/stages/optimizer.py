"""A training stage's `optimizer`, as its job gives it."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Self

from vitrail.errors import UserError
from vitrail.job_keys import Amount, Before, Count, Off, Positive, Rate, Whole, Within, one_of
from vitrail.jobs.stages import defaults
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import SCHEDULES, Optimization

_DEFAULT = "adamw"
_SGD_RATE = 3e-3  # from this learning rate up, AdamW erases what a network has learnt
_TINY_NETWORK = 1_000_000  # a network of fewer parameters than this survives such a rate


@dataclass(frozen=True)
class OptimizerSettings:
    """The keys under `optimizer`. One that is None gets a default to suit the optimiser, stage and network."""

    name: Annotated[str, one_of(OPTIMIZERS)] | None = None
    lr: Amount | None = None
    weight_decay: Amount | None = None
    end_weight_decay: Amount | None = None
    schedule: Annotated[str, one_of(SCHEDULES)] | None = None
    warmup_steps: Whole | None = None
    cooldown_steps: Count | None = None
    end_lr: Amount | None = None
    clip: Annotated[Positive | None, Off] = 1.0
    betas: tuple[Rate, Rate] | None = None
    momentum: Annotated[Rate | None, Before(lambda value: value or 0)] = None
    layer_decay: Annotated[float, Within(gt=0, le=1)] | None = None

    def __post_init__(self) -> None:
        name = self.name or _DEFAULT
        for key in ("betas", "momentum"):
            if getattr(self, key) is not None and key not in OPTIMIZERS[name].reads:
                alternatives = " or ".join(other for other, kind in OPTIMIZERS.items() if key in kind.reads)
                raise ValueError(f"{name} has no `{key}`. Leave it out, or set `name` to {alternatives}")
        if self.cooldown_steps and self.schedule != "wsd":
            raise ValueError("cooldown_steps is for `schedule: wsd`. Leave it out, or set that")
        if self.end_lr and self.schedule == "constant":
            raise ValueError("`schedule: constant` never falls to `end_lr`. Remove one of the two")

    def with_defaults(self, usual: Mapping[str, Any]) -> Self:
        """Return these settings with an objective's defaults for the keys that the job leaves out."""
        if (self.name or _DEFAULT) not in ("adamw", "muon"):
            return self
        unset = {key: value for key, value in usual.items() if getattr(self, key) is None}
        if self.weight_decay is not None:  # a decay that is given stays as it is
            unset.pop("end_weight_decay", None)
        return dataclasses.replace(self, **unset)

    def resolved(self, mode: defaults.Mode, parameters: int) -> Optimization:
        """Return these settings with every default filled in, for a network of so many `parameters`.

        The result has no number of steps yet: `Optimization.over` gives it one.
        """
        if mode == "head" and self.layer_decay not in (None, 1):
            raise UserError("optimizer.layer_decay would do nothing, as `freeze_backbone` trains only the head.")
        has_sgd_rate = self.lr is not None and self.lr >= _SGD_RATE
        if mode == "finetune" and not self.name and has_sgd_rate and parameters >= _TINY_NETWORK:
            raise UserError(
                f"optimizer.lr is {self.lr:g}, a rate for SGD, and the default optimiser is AdamW, which would erase "
                "the weights at that rate. Say which you mean: `optimizer.name: sgd`, or `adamw`."
            )
        name = self.name or _DEFAULT
        weight_decay = defaults.weight_decay(name, mode) if self.weight_decay is None else self.weight_decay
        return Optimization(
            name=name,
            lr=defaults.learning_rate(name, mode, parameters, weight_decay) if self.lr is None else self.lr,
            weight_decay=weight_decay,
            end_weight_decay=self.end_weight_decay,
            schedule=self.schedule or ("linear" if mode in ("new", "continue") else "cosine"),
            warmup_steps=self.warmup_steps,
            cooldown_steps=self.cooldown_steps,
            end_lr=self.end_lr,
            clip=self.clip,
            betas=self.betas or Optimization.betas,
            momentum=self.momentum,
            layer_decay=self.layer_decay or defaults.layer_decay(name, mode),
            freeze_backbone=mode == "head",
        )
