"""How a network is trained. Plain values, so that a driver can plan a job without importing torch."""

import dataclasses
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from vitrail.errors import UserError
from vitrail.job_keys import (
    DERIVED,
    INCIDENTAL,
    Before,
    Count,
)
from vitrail.model.training.optimizers import OPTIMIZERS

# The share of the way from `end_lr` to `lr`, once this share of the decay is done.
SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda done: 1 - done,
    "cosine": lambda done: (1 + math.cos(math.pi * done)) / 2,
    "constant": lambda done: 1,
    "wsd": lambda done: 1 - math.sqrt(done),  # constant until its cooldown
}


@dataclass(frozen=True)
class Optimization:
    """The optimiser's settings and its schedule. `over` fills in those that depend on the stage's length."""

    steps: Annotated[int, DERIVED] = 0
    name: str = "adamw"
    lr: float = 1e-3
    weight_decay: float = 0.1
    end_weight_decay: float | None = None  # which it reaches by a cosine
    schedule: str = "linear"
    warmup_steps: int | None = None
    cooldown_steps: int | None = None
    end_lr: float | None = None
    clip: float | None = 1.0
    betas: tuple[float, float] = (0.9, 0.999)
    momentum: float | None = None  # None: the optimiser's own
    layer_decay: float = 1.0
    freeze_backbone: Annotated[bool, DERIVED] = False
    ema: Annotated[float | None, DERIVED] = None
    precision: Annotated[str, DERIVED] = "auto"
    seed: Annotated[int, DERIVED] = 0  # of the step's random numbers, and of a head that cannot start at zero

    def __post_init__(self) -> None:
        if self.freeze_backbone and OPTIMIZERS[self.name].rest:
            rest = OPTIMIZERS[self.name].rest
            raise UserError(
                f"{self.name} is for the backbone's matrices, which freeze_backbone keeps still. Use {rest}."
            )

    @property
    def cooldown_after(self) -> int | None:
        """The last step whose result does not depend on the run's length."""
        if not self.cooldown_steps:
            return self.cooldown_steps
        return self.steps - self.cooldown_steps

    @property
    def resolved_momentum(self) -> float:
        """The momentum that is set, or else the optimiser's default."""
        return OPTIMIZERS[self.name].momentum if self.momentum is None else self.momentum

    def over(self, steps: int, longest_warmup: int) -> Self:
        """Return these settings for a stage of this length, with the defaults that depend on it."""
        warmup, cooldown = steps // 5, None
        if self.schedule == "wsd":
            cooldown = self.cooldown_steps or max(1, steps // 5)
            if cooldown + (self.warmup_steps or 0) > steps:
                raise UserError(
                    f"{steps} steps do not hold a warm-up of {self.warmup_steps or 0} and a cooldown of {cooldown}. "
                    "Lower optimizer.warmup_steps or optimizer.cooldown_steps, or train for longer."
                )
            warmup = min(cooldown, steps - cooldown)  # so that a longer run with this cooldown starts alike
        if self.warmup_steps and self.warmup_steps > steps:
            raise UserError(
                f"optimizer.warmup_steps is {self.warmup_steps:,} and the stage ends at step {steps:,}, so it would "
                "never reach its learning rate. Lower it, or leave it out for a fifth of the steps."
            )
        default_end_lr = min(1e-5, self.lr) if self.schedule == "linear" else 0.0
        return dataclasses.replace(
            self,
            steps=steps,
            warmup_steps=min(longest_warmup, warmup) if self.warmup_steps is None else self.warmup_steps,
            cooldown_steps=cooldown,
            end_lr=default_end_lr if self.end_lr is None else self.end_lr,
            momentum=self.resolved_momentum,
        )

    def identity(self) -> dict[str, Any]:
        """Return the values that decide a stage's result."""
        keys = "name", "lr", "weight_decay", "schedule", "warmup_steps", "end_lr", "clip", "betas", "momentum"
        optional = [key for key in ("cooldown_steps", "end_weight_decay") if getattr(self, key) is not None]
        return {key: getattr(self, key) for key in (*keys, "layer_decay", *optional)}

    def weight_decay_at(self, step: int) -> float:
        """Return the weight decay of a step."""
        if self.end_weight_decay is None:
            return self.weight_decay
        share = SCHEDULES["cosine"]((step - 1) / self.steps)
        return self.end_weight_decay + (self.weight_decay - self.end_weight_decay) * share

    def held_learning_rate(self, step: int, held_steps: int) -> float:
        """Return the rate of a parameter that is still for so many steps, and then has a warm-up of its own."""
        if not held_steps:
            return self.learning_rate(step)
        warming = self.lr * max(0, step - held_steps) / max(1, self.warmup_steps or 0)
        return min(self.learning_rate(step), warming)

    def learning_rate(self, step: int) -> float:
        """Return the learning rate of a step, counted from 1.

        A linear warm-up ends at `lr`. The decay after it would reach `end_lr` one step past the last.
        """
        warmup, end_lr = self.warmup_steps or 0, self.end_lr or 0
        if step <= warmup:
            return self.lr * step / warmup
        peak = warmup + 1 if self.cooldown_after is None else self.cooldown_after  # the last step at `lr`
        if self.cooldown_steps and step <= peak:
            return self.lr
        done = (step - peak) / (self.steps + 1 - peak)
        return end_lr + (self.lr - end_lr) * SCHEDULES[self.schedule](done)


_AUTO = Before(lambda value: None if value == "auto" else value)


@dataclass(frozen=True)
class Execution:
    """How the work is laid out on devices. None of it changes the result, but for what is rounded to bf16."""

    precision: Literal["auto", "fp32", "bf16"] = "auto"
    parallel: Annotated[Literal["ddp", "fsdp", "hsdp"], INCIDENTAL] = "ddp"
    compile: Annotated[bool | None, _AUTO, INCIDENTAL] = None  # auto: on a GPU
    activation_checkpointing: bool = False
    micro_batch_size: Annotated[Count | None, _AUTO, INCIDENTAL] = None
    bf16_residual: bool = False  # this and the next act wherever the stage computes in bf16
    bf16_gather: bool = False
    cuda_graphs: bool = False
    deterministic: Annotated[bool, INCIDENTAL] = False
    # With `micro_batch_size: auto`, the most images in a pass that the devices are known to have room for.
    training_limit: Annotated[int | None, DERIVED] = None
    scoring_limit: Annotated[int | None, DERIVED] = None

    def __post_init__(self) -> None:
        for key in ("bf16_residual", "bf16_gather"):
            if getattr(self, key) and self.precision == "fp32":
                raise UserError(f"`{key}` is for a stage in bf16, and this one has `precision: fp32`. Remove one.")
        if self.bf16_gather and self.parallel == "ddp":
            raise UserError("`bf16_gather` is for `parallel: fsdp` or `hsdp`; ddp gathers nothing. Leave it out.")
        if self.cuda_graphs and self.activation_checkpointing:
            raise UserError(
                "`cuda_graphs` does not go with `activation_checkpointing`, which saves and restores random state on "
                "the host. Remove one."
            )

    @property
    def scoring_batch_size(self) -> int:
        """Most images in one pass of evaluation on one worker."""
        return self.micro_batch_size or self.scoring_limit or 128

    def uses_bf16(self, gpu: bool) -> bool:
        """Return whether networks run under bf16 autocast, on a GPU or on the CPU."""
        return self.precision == "bf16" or (self.precision == "auto" and gpu)

    def replays(self, gpu: bool) -> bool:
        """Return whether steps are replayed as CUDA graphs."""
        return self.cuda_graphs and gpu

    def passes(self, largest_slice: int) -> int:
        """Return the passes in a step. Every worker runs as many as the one with the `largest_slice` of the batch."""
        return math.ceil(largest_slice / (self.micro_batch_size or self.training_limit or largest_slice))


def shard_count(parallel: str, workers: int, node_size: int) -> int:
    """Return among how many workers one copy of the network is split.

    HSDP splits it within each node, or within each half of a lone node.
    """
    if parallel == "hsdp" and node_size < workers:
        return node_size
    if parallel == "hsdp" and workers % 2 == 0:
        return workers // 2
    return 1 if parallel == "ddp" else workers
