"""The `pretrain` stage."""

import dataclasses
from dataclasses import dataclass
from typing import Annotated, Any

from vitrail.job_keys import (
    Key,
    short_for,
)
from vitrail.jobs.stages import defaults
from vitrail.jobs.stages.stage import JobParts
from vitrail.jobs.stages.train import TrainStage
from vitrail.model.families import describe
from vitrail.model.families.settings import ModelSettings
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.weights.card import Card, new_card


@dataclass(frozen=True, kw_only=True)
class Pretrain(TrainStage):
    """The `pretrain` stage, which trains a new network (`model`) or goes on from weights (`from`)."""

    title, pretrains = "Pretrained", True
    longest_warmup, largest_batch = 10_000, 4096

    source: Annotated[str, Key("from")] = ""
    model: Annotated[ModelSettings | None, short_for("name")] = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if bool(self.source) == bool(self.model):
            raise ValueError("give either `from` or `model`: weights to go on from, or a new network")
        if self.model and self.pool:
            raise ValueError("`pool` is for weights that `from` names. A new network takes `model.pool`")
        if self.model and self.model.positions == "learned" and "positions" in self.objective.frozen_parameters:
            raise ValueError(
                f"`objective: {self.objective.name}` keeps the positions fixed. Leave out `model.positions`"
            )

    def factories(self) -> list[str]:
        return super().factories() + ([self.model.factory] if self.model and self.model.factory else [])

    @property
    def mode(self) -> defaults.Mode:
        if self.model:
            return "new"
        return "lora" if self.lora else "continue"

    def _network(self, job: JobParts, classes: int, head_bias: float, **changes: Any) -> Card:
        if not self.model:
            return super()._network(job, classes, head_bias, **changes)
        changes |= dataclasses.asdict(self.model) | {"head_bias": head_bias}
        changes |= {"resolution": self.resolution or defaults.RESOLUTION, "classes": classes}
        mean, std = changes.pop("mean"), changes.pop("std")
        architecture = describe(pretraining=isinstance(self.objective, Classification), **changes)
        return new_card(architecture, mean, std)
