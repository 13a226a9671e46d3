"""The keys of a training stage that concern its classes: the loss, the head and the classes' weights."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

import numpy as np

from vitrail.errors import UserError, counted
from vitrail.job_keys import After, Off, Rate, keys
from vitrail.jobs.stages.stage import JobParts
from vitrail.model.objectives.base import Objective
from vitrail.model.objectives.classification.loss import ClassificationLoss, Loss
from vitrail.pipeline.dataset import Dataset, shared_numbering
from vitrail.pipeline.numbering import with_new_classes
from vitrail.pipeline.sampling.sampler import TrainSampler

# Keys of a training stage that do nothing without labels in its loss, and those that do nothing without a head.
_FOR_LABELS = ("label_smoothing", "class_weights", "mean_over_classes", "whole_mixed_labels")
_FOR_A_HEAD = ("loss", "head", "head_bias", "freeze_backbone", "log_model", "register")
_FOR_A_HEAD_OR_TEXT = ("eval", "eval_every", "predictions")


def _class_weights(value: Any) -> Any:
    """Check the value of `class_weights`, and return a list of numbers as a tuple of floats."""
    if value in (None, "balanced"):
        return value
    is_number_list = isinstance(value, list) and all(
        type(weight) in (int, float) and 0 <= weight < math.inf for weight in value
    )
    if not (is_number_list and any(value)):
        raise ValueError("should be `balanced`, or a list with a number of at least 0 for each class")
    return tuple(map(float, value))


@dataclass(frozen=True, kw_only=True)
class ClassSettings:
    """A training stage's keys for its loss and its head, with the checks that they suit its objective and data."""

    loss: Loss | None = None  # None: sigmoid on multi-label data, else that of a head that is kept, else softmax
    head: Literal["new", "keep"] = "new"
    label_smoothing: Rate = 0
    class_weights: Annotated[Any, Off, After(_class_weights)] = None
    mean_over_classes: bool = False
    whole_mixed_labels: bool = False

    def _refuse_unused(self, objective: Objective) -> None:
        """Refuse the keys that this objective has no use for."""
        if objective.needs_labels:
            return
        stated = {key for key, field, _ in keys(self) if getattr(self, field.name) != field.default}
        if unused := [key for key in _FOR_LABELS if key in stated]:
            raise UserError(
                f"`{unused[0]}` would do nothing, as this `{objective.name}` stage learns no labels. Leave it out."
            )
        for_a_head = _FOR_A_HEAD if objective.needs_captions else _FOR_A_HEAD + _FOR_A_HEAD_OR_TEXT
        unused = [key for key in for_a_head if key in stated]
        if unused and not objective.backbone_head:
            key = unused[0]
            remedy = "Score its features with `probes`, or a knn stage" if key.startswith("eval") else "Leave it out"
            raise UserError(f"`{key}` needs a head, and this `{objective.name}` stage trains none. {remedy}.")

    def _numbered(
        self, job: JobParts, objective: Objective, datasets: Sequence[Dataset]
    ) -> tuple[tuple[Dataset, ...], int, tuple[str, ...] | None]:
        """Return the training sets in the head's numbering, with the head's class count and class names."""
        if self.head == "keep" and not job.has_head:
            raise UserError("`head: keep` needs `from` to name weights that have a classifier.")
        kept_head = job.card if self.head == "keep" else None
        if objective.backbone_head:
            classes, names = objective.backbone_head.outputs, objective.backbone_head.names
        elif kept_head:
            classes, names = kept_head.architecture.classes, kept_head.class_names
        else:
            return shared_numbering(datasets) if objective.needs_labels else (tuple(datasets), 0, None)
        if kept_head:
            names_differ = bool(names) and kept_head.class_names not in (None, names)
            if kept_head.architecture.classes != classes or names_differ or objective.needs_targets:
                raise UserError(
                    "`head: keep` cannot be used: the weights' classes are not those that the objective gives."
                )
        if not objective.needs_labels:
            return tuple(datasets), classes, names
        if not objective.backbone_head:
            classes, names = with_new_classes((dataset.index for dataset in datasets), classes, names)
        try:
            return tuple(dataset.numbered_as(classes, names) for dataset in datasets), classes, names
        except UserError as error:
            raise UserError(f"{'`head: keep`' if kept_head else 'The labels'} cannot be used. {error}") from None

    def _loss(self, job: JobParts, objective: Objective, datasets: Sequence[Dataset]) -> ClassificationLoss:
        """Return the loss on labels, without its options."""
        head = objective.backbone_head
        if head and self.loss not in (None, head.loss):
            raise UserError(f"`loss` cannot be {self.loss}: `{objective.name}` gives the network a {head.loss} head.")
        if head:
            default = head.loss
        elif objective.needs_labels and any(dataset.multi_label for dataset in datasets):
            default = "sigmoid"
        elif job.card and self.head == "keep":
            default = job.card.loss
        else:
            default = "softmax"
        return ClassificationLoss.named(self.loss or default, default)

    def _with_options(self, loss_fn: ClassificationLoss, sampler: TrainSampler) -> ClassificationLoss:
        """Return the loss with the stage's smoothing, class weights and other options."""
        loss_fn.check(sampler.datasets[0].classes)
        if self.mean_over_classes and loss_fn.name != "sigmoid":
            raise UserError("`mean_over_classes` is for `loss: sigmoid`.")
        if self.whole_mixed_labels and loss_fn.name == "softmax":
            raise UserError("`whole_mixed_labels` is for `loss: sigmoid`: under the softmax, labels share 1.")
        options = {key: getattr(self, key) for key in ("label_smoothing", "mean_over_classes", "whole_mixed_labels")}
        return replace(loss_fn, class_weights=self._weights(sampler), **options)

    def _weights(self, sampler: TrainSampler) -> tuple[float, ...] | None:
        """Return each class's weight in the loss, or None if classes are not weighted."""
        classes = sampler.datasets[0].classes
        if self.class_weights == "balanced":  # scikit-learn's: each class that occurs gets an equal share of the loss
            pairs = zip(sampler.shares, sampler.datasets, strict=True)
            rates = np.sum([share * dataset.class_counts() / dataset.samples for share, dataset in pairs], 0)
            weights = np.divide(rates.sum() / np.count_nonzero(rates), rates, np.ones(classes), where=rates > 0)
            return tuple(weights.tolist())
        if self.class_weights and len(self.class_weights) != classes:
            raise UserError(f"class_weights has {len(self.class_weights)} numbers for {counted(classes, 'class')}.")
        listed_weights: tuple[float, ...] | None = self.class_weights
        return listed_weights
