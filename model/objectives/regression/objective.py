"""Regression. The head learns standardised targets, and is saved so that it gives them in their own units."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np

from vitrail.errors import UserError
from vitrail.job_keys import DERIVED
from vitrail.model.objectives.base import Head, Objective, Tensors
from vitrail.pipeline.batch import IMAGE, VALUES, BatchSpec, View
from vitrail.pipeline.dataset import Dataset

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.model.families.backbone import Backbone
    from vitrail.model.objectives.context import StepContext
    from vitrail.model.objectives.model import Model

REGRESSION = "regression"  # the `loss` of such a head's card


@dataclass(frozen=True, kw_only=True)
class Regression(Objective):
    """The network learns each image's `target`, by the mean squared error in standard deviations."""

    uses_every_parameter = True
    reads_length = False
    needs_targets = True
    refused_keys = MappingProxyType({"head_bias": "the head starts at each target's mean"})
    # A mirror or a hard crop would change an angle, a count or a size, and leave the target as it was.
    augment_defaults = MappingProxyType({"flip": False, "crop_area": (0.9, 1.0)})

    name: str = "regress"
    targets: Annotated[tuple[str, ...], DERIVED] = ()
    mean: Annotated[tuple[float, ...], DERIVED] = ()
    std: Annotated[tuple[float, ...], DERIVED] = ()

    def for_data(self, datasets: Sequence[Dataset]) -> tuple[Self, tuple[Dataset, ...]]:
        names = datasets[0].expect_targets().names
        datasets = tuple(dataset.with_targets_as(len(names), names) for dataset in datasets)
        origin = datasets[0].expect_targets().of(datasets[0].ids(np.zeros(1, np.int64)))[0]  # keeps the sums small
        sums, squares = np.zeros((2, len(names)))
        for dataset in datasets:
            for ids in dataset.chunks():
                values = dataset.expect_targets().of(ids) - origin
                sums += values.sum(0)
                squares += np.square(values).sum(0)
        count = sum(dataset.samples for dataset in datasets)
        std = np.sqrt((squares / count - np.square(sums / count)).clip(min=0))
        if not std.all():
            raise UserError(f"Every training image has the same {names[std.argmin()]}, so there is nothing to learn.")
        mean = origin + sums / count
        return replace(self, targets=names, mean=tuple(mean.tolist()), std=tuple(std.tolist())), datasets

    @property
    def backbone_head(self) -> Head:
        return Head(len(self.targets), self.targets, REGRESSION)

    def batch_spec(self, image: View) -> BatchSpec:
        if image.transforms.mixup or image.transforms.cutmix:
            raise UserError("mixup and cutmix mix classes, and `objective: regress` has none. Leave them out.")
        return BatchSpec({IMAGE: image}, (VALUES,))

    def build(self, backbone: "Backbone", sources: Mapping[str, "Backbone"]) -> None:
        has_bias = any(parameter.ndim == 1 for parameter in backbone.head.parameters())
        backbone.architecture.require(has_bias, "`objective: regress` needs a head with a bias")

    def forward(self, model: "Model", batch: Tensors, context: "StepContext") -> Tensors:
        return {"outputs": model.backbone(batch[IMAGE])}

    def loss(self, model: "Model", batch: Tensors, context: "StepContext") -> tuple["Tensor", Tensors]:
        import torch

        # By column with plain numbers, since a tensor of the means would be a blocking copy to the GPU at each step.
        columns = zip(batch[VALUES].unbind(1), self.mean, self.std, strict=True)
        standardised = torch.stack([(column - mean) / std for column, mean, std in columns], 1)
        standardised = standardised.float() * batch["weights"][:, None]  # a filler's zeros may be far from the mean
        return (batch["outputs"].float() - standardised).square().mean(1), {}

    def saved_tensors(self, backbone: "Backbone", tensors: Tensors) -> Tensors:
        saved = dict(tensors)
        for name in backbone.head_names():
            tensor = tensors[name].double()
            scaled = (tensor.movedim(0, -1) * tensor.new_tensor(self.std)).movedim(-1, 0)
            is_bias = tensor.ndim == 1
            saved[name] = (scaled + tensor.new_tensor(self.mean) if is_bias else scaled).float().contiguous()
        return saved
