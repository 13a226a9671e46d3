"""Classification: the backbone's head gives logits, and the stage's `loss` compares them with the labels."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from vitrail.model.objectives.base import Objective, Tensors

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model


@dataclass(frozen=True, kw_only=True)
class Classification(Objective):
    """The network learns each image's labels."""

    uses_every_parameter = True
    reads_length = False

    name: str = "classify"

    @property
    def needs_labels(self) -> bool:
        return True

    def identity(self) -> dict[str, Any]:
        return {}

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        return {"logits": model.backbone(batch["image"])}

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        return context.loss_fn(batch["logits"], batch["targets"]), {}


@dataclass(frozen=True, kw_only=True)
class HeadOnFeatures(Classification):
    """Classification whose batch has a frozen backbone's features [n, width] in place of its images."""

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        return {"logits": model.backbone.head(batch["image"])}
