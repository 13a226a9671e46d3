"""Distillation: the network learns to give what a frozen teacher gives for the same crop."""

import dataclasses
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, cast

from vitrail.errors import UserError
from vitrail.job_keys import DERIVED, Positive, Rate, Text
from vitrail.model.families import retarget
from vitrail.model.families.external import source_digests
from vitrail.model.families.settings import ResolutionSetting
from vitrail.model.objectives.base import WEIGHTS, Head, Objective, Tensors
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights
from vitrail.pipeline.batch import IMAGE, BatchSpec, View

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn

    from vitrail.model.families.backbone import Backbone
    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model


@dataclass(frozen=True, kw_only=True)
class Distillation(Objective):
    """The keys of `objective: distill`, and its step."""

    uses_every_parameter = True
    reads_length = False

    name: str = "distill"
    teacher: Annotated[Text, WEIGHTS] = field()
    match: Literal["logits", "features"] | None = None  # logits, where the teacher has a classifier
    temperature: Positive = 1
    teacher_resolution: ResolutionSetting | None = None  # its own
    label_weight: Rate = 0  # the share of the loss that is on the labels
    student_card: Annotated[Card | None, DERIVED] = None
    teacher_card: Annotated[Card | None, DERIVED] = None  # at the resolution that it is run at

    def update_from_config(self, start: Card | None, sources: Mapping[str, Card]) -> Self:
        teacher = sources["teacher"]
        t = teacher.architecture
        classifies = t.classes > 0 and not teacher.regresses
        match = self.match or ("logits" if classifies else "features")
        if match == "logits" and not classifies:
            raise UserError(f"objective.match: the teacher {t.name} has no classifier, so no logits. Use `features`.")
        if match == "features" and self.temperature != 1:
            raise UserError("objective.temperature softens logits, and this stage matches features. Leave it out.")
        side = self.teacher_resolution or t.resolution
        card = dataclasses.replace(teacher, architecture=retarget(t, resolution=side, classes=None))
        return dataclasses.replace(self, match=match, teacher_resolution=cast(Any, side), teacher_card=card)

    def source_card(self, name: str, card: Card) -> Card:
        return self._teacher

    @property
    def needs_labels(self) -> bool:
        return self.label_weight > 0

    @property
    def backbone_head(self) -> Head | None:
        if self.match != "logits":
            return None
        return Head(self._teacher.architecture.classes, self._teacher.class_names, self._teacher.loss)

    def for_network(self, card: Card) -> Self:
        return dataclasses.replace(self, student_card=card)

    def batch_spec(self, image: View) -> BatchSpec:
        """Crops are decoded at the larger of the two networks' sizes."""
        height, width = map(max, image.size, self._teacher.architecture.size)
        return BatchSpec({IMAGE: dataclasses.replace(image, size=(height, width))})

    def identity(self) -> dict[str, Any]:
        card = self._teacher
        model = card.architecture.to_dict() | {
            key: getattr(card, key) for key in ("mean", "std", "interpolation", "loss")
        }
        return super().identity() | {"teacher_model": model, "teacher_code": source_digests(card.architecture.factory)}

    def build(self, backbone: "Backbone", sources: Mapping[str, "Backbone"]) -> "nn.Module | None":
        """On features, a linear layer maps the student's to the teacher's."""
        from torch import nn

        if self.match == "logits":
            return None
        return nn.ModuleDict({"projection": nn.Linear(backbone.width, sources["teacher"].width)})

    def initialise(self, modules: "nn.Module", seed: int, start: Weights | None) -> None:
        from vitrail.model.families.networks import initial_tensor

        shapes = {name: tensor.shape for name, tensor in modules.state_dict().items()}
        modules.load_state_dict({name: initial_tensor(f"objective.{name}", shapes[name], seed) for name in shapes})

    def forward_teacher(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        student, teacher = self._student, self._teacher
        images = _resized(batch[IMAGE], teacher)
        if (student.mean, student.std) != (teacher.mean, teacher.std):
            scale, shift = _renormalising(images.device, student.mean, student.std, teacher.mean, teacher.std)
            images = shift.addcmul(images, scale)
        features, logits = model["teacher"].outputs(images)
        return {"teacher": logits if self.match == "logits" else features}

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        images = _resized(batch[IMAGE], self._student)
        if self.match == "logits":
            return {"logits": model.backbone(images)}
        features, logits = model.backbone.outputs(images)
        return {"projected": model["projection"](features), "logits": logits}

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        if self.match == "logits":
            softened = batch["logits"] / self.temperature, batch["teacher"] / self.temperature
            losses = self._divergence(*softened) * self.temperature**2
        else:
            losses = (batch["projected"] - batch["teacher"]).square().mean(1)
        if not self.label_weight:
            return losses, {}
        on_labels = context.loss_fn(batch["logits"], batch["targets"])
        return losses.lerp(on_labels, self.label_weight), {"teacher_loss": losses, "label_loss": on_labels}

    def _divergence(self, ours: "Tensor", theirs: "Tensor") -> "Tensor":
        """Return KL(teacher, student). A sigmoid head has a distribution for each class, and theirs are summed."""
        from torch.nn import functional

        if self._teacher.loss == "sigmoid":
            ours, theirs = (functional.pad(logits[..., None], (0, 1)) for logits in (ours, theirs))
        terms = functional.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="none", log_target=True)
        return terms.flatten(1).sum(1)

    @property
    def _student(self) -> Card:
        assert self.student_card
        return self.student_card

    @property
    def _teacher(self) -> Card:
        assert self.teacher_card
        return self.teacher_card


def _resized(images: "Tensor", card: Card) -> "Tensor":
    from torch.nn import functional

    if images.shape[-2:] == (size := card.architecture.size):
        return images
    mode = "bilinear" if card.interpolation == "bilinear" else "bicubic"
    resized: Tensor = functional.interpolate(images, size, mode=mode, antialias=True)
    return resized


@functools.lru_cache(maxsize=1)
def _renormalising(device: "torch.device", *statistics: tuple[float, ...]) -> "tuple[Tensor, Tensor]":
    """Return the scale and shift from one mean and deviation to another."""
    import torch

    mean, std, new_mean, new_std = torch.tensor(statistics).to(device)[..., None, None]
    return std / new_std, (mean - new_mean) / new_std
