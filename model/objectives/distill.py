"""Distillation: the network learns to give what a frozen teacher gives for the same crop."""

import dataclasses
import functools
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from vitrail.cluster.errors import UserError
from vitrail.cluster.fields import DERIVED, Positive, Rate, Text
from vitrail.model.families import cost, retarget, training_cost
from vitrail.model.families.architecture import Architecture, Cost
from vitrail.model.families.external import source_digests
from vitrail.model.families.footprint import FLOAT, KERNEL, Bytes, Part
from vitrail.model.families.settings import Resolution
from vitrail.model.objectives.objective import Objective, Pass, Work
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import Weights

if TYPE_CHECKING:
    import torch
    from torch import Tensor, nn


@dataclass(frozen=True, kw_only=True)
class Distill(Objective):
    name: str = "distill"
    teacher: Text = field()
    match: Literal["logits", "features"] | None = None  # logits, where the teacher has a classifier
    temperature: Positive = 1
    teacher_resolution: Resolution | None = None  # its own
    label_weight: Rate = 0  # the share of the loss that is on the labels
    student_card: Annotated[Card | None, DERIVED] = None

    def given(self, start: Card | None, teacher: Card | None) -> Self:
        assert teacher
        t = teacher.architecture
        classifies = t.classes > 0 and teacher.loss != "regression"
        match = self.match or ("logits" if classifies else "features")
        if match == "logits" and not classifies:
            raise UserError(f"objective.match: the teacher {t.name} has no classifier, so no logits. Use `features`.")
        if match == "features" and self.temperature != 1:
            raise UserError("objective.temperature softens logits, and this stage matches features. Leave it out.")
        side = self.teacher_resolution or t.resolution
        card = dataclasses.replace(teacher, architecture=retarget(t, resolution=side, classes=None))
        return dataclasses.replace(self, match=match, teacher_resolution=side, teacher_card=card)

    @property
    def needs_labels(self) -> bool:
        return self.label_weight > 0

    @property
    def classes_from(self) -> Card | None:
        return self.teacher_card if self.match == "logits" else None

    def for_network(self, card: Card) -> Self:
        return dataclasses.replace(self, student_card=card)

    def side(self, a: Architecture) -> int:
        return max(a.resolution, self._teacher.architecture.resolution)

    def work(self, a: Architecture) -> Work:
        student, teacher = training_cost(a), cost(self._teacher.architecture)
        if self.match == "features":
            macs, errors = student.features * teacher.features, 2 * teacher.features * FLOAT
            projection = Part(errors, errors, errors, None, macs * KERNEL, macs + teacher.features)
            student += Cost(projection.parameters, macs, macs, (projection,))
        side = self._teacher.architecture.resolution
        if a.resolution < side:
            smaller = 3 * a.resolution**2 * FLOAT
            student = Cost(0, 0, 0, (Part(smaller, Bytes(), smaller),)) + student
        shown = 3 * side**2 * (side < a.resolution or self._is_renormalised) * FLOAT  # its own copy of the images
        parts = tuple(dataclasses.replace(part, passing=part.passing + shown) for part in teacher.parts)
        return Work(student, dataclasses.replace(teacher, parts=parts))

    def identity(self) -> dict[str, Any]:
        card = self._teacher
        model = card.architecture.to_dict() | {
            key: getattr(card, key) for key in ("mean", "std", "interpolation", "loss")
        }
        return super().identity() | {"teacher_model": model, "teacher_code": source_digests(card.architecture.factory)}

    def modules(self, a: Architecture, seed: int, start: Weights | None) -> "nn.Module | None":
        """A linear layer from the student's features to the teacher's."""
        from torch import nn

        from vitrail.model.families.networks import initial_tensor

        if self.match == "logits":
            return None
        own = nn.ModuleDict({"projection": nn.Linear(cost(a).features, cost(self._teacher.architecture).features)})
        own.load_state_dict({n: initial_tensor(f"objective.{n}", t.shape, seed) for n, t in own.state_dict().items()})
        return own

    def image_losses(self, each: Pass) -> "Tensor":
        import torch

        assert each.teacher and self.student_card
        student, teacher, replica = self.student_card, self._teacher, each.replica
        shown = _resized(each.images, teacher)
        if self._is_renormalised:
            scale, shift = _renormalising(shown.device, student.mean, student.std, teacher.mean, teacher.std)
            shown = torch.addcmul(shift, shown, scale)
        their_features, their_logits = each.teacher(shown)
        del shown

        def projected(images: "Tensor") -> "tuple[Tensor, Tensor]":
            features, logits = replica.backbone.outputs(images, each.noise)
            return replica.root.beside.get_submodule("projection")(features), logits

        if self.match == "logits":
            logits = replica.forward(replica.backbone, _resized(each.images, student), each.noise).float()
            losses = self._divergence(logits / self.temperature, their_logits / self.temperature) * self.temperature**2
        else:
            features, logits = replica.forward(projected, _resized(each.images, student))
            losses = (features.float() - their_features).square().mean(1)
        return losses.lerp(each.label_losses(logits), self.label_weight) if self.label_weight else losses

    def _divergence(self, ours: "Tensor", theirs: "Tensor") -> "Tensor":
        """KL(teacher, student). A sigmoid head has a distribution for each class, and theirs are summed."""
        from torch.nn import functional

        if self._teacher.loss == "sigmoid":
            ours, theirs = (functional.pad(logits[..., None], (0, 1)) for logits in (ours, theirs))
        terms = functional.kl_div(ours.log_softmax(-1), theirs.log_softmax(-1), reduction="none", log_target=True)
        return terms.flatten(1).sum(1)

    @property
    def _is_renormalised(self) -> bool:
        student, teacher = self.student_card, self._teacher
        return student is None or (student.mean, student.std) != (teacher.mean, teacher.std)

    @property
    def _teacher(self) -> Card:
        assert self.teacher_card
        return self.teacher_card


def _resized(images: "Tensor", card: Card) -> "Tensor":
    from torch.nn import functional

    if images.shape[-1] == (side := card.architecture.resolution):
        return images
    mode = "bilinear" if card.interpolation == "bilinear" else "bicubic"
    resized: Tensor = functional.interpolate(images, side, mode=mode, antialias=True)
    return resized


@functools.lru_cache(maxsize=1)
def _renormalising(device: "torch.device", *statistics: tuple[float, ...]) -> "tuple[Tensor, Tensor]":
    """The scale and shift from one mean and deviation to another."""
    import torch

    mean, std, new_mean, new_std = torch.tensor(statistics).to(device)[..., None, None]
    return std / new_std, (mean - new_mean) / new_std
