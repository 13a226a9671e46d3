"""The loss on labels. Targets are multi-hot, [n, classes]."""

import dataclasses
import functools
import pkgutil
import re
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Self

from vitrail.errors import UserError, nearest
from vitrail.job_keys import After

if TYPE_CHECKING:
    import torch
    from torch import Tensor

BUILT_IN = ("softmax", "sigmoid")


def _loss(name: str) -> str:
    if name not in BUILT_IN and not re.fullmatch(r"[\w.]+:[\w.]+", name):
        raise ValueError(f"cannot be `{name}`. {nearest(name, BUILT_IN)} A loss of your own is module:function.")
    return name


Loss = Annotated[str, After(_loss)]


def own_code(loss: str | None) -> list[str]:
    """Return the import path of a `loss` that is the user's own, if it is."""
    return [loss] if loss and loss not in BUILT_IN else []


@dataclass(frozen=True)
class ClassificationLoss:
    """The loss on labels, in training and in evaluation."""

    loss: str = "softmax"  # or sigmoid: how logits become probabilities, and the loss unless there is an `own`
    label_smoothing: float = 0
    class_weights: tuple[float, ...] | None = None
    own: str | None = None  # module:function
    mean_over_classes: bool = False  # of the sigmoid loss, in place of the sum
    whole_mixed_labels: bool = False  # both labels of a mixed image count as 1

    @classmethod
    def named(cls, loss: str, otherwise: str) -> Self:
        """Return the loss that a job's `loss` names. Under a user's own, probabilities are those of `otherwise`."""
        return cls(otherwise, own=loss) if ":" in loss else cls(loss)

    @property
    def name(self) -> str:
        return self.own or self.loss

    def for_scoring(self) -> Self:
        """Return the loss without the options that are only for training."""
        return dataclasses.replace(self, label_smoothing=0, class_weights=None, mean_over_classes=False)

    def losses(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """Return the loss of each image, [n]."""
        from torch.nn import functional

        logits, smoothing = logits.float(), self.label_smoothing
        weights = _on(logits.device, self.class_weights) if self.class_weights else None
        targets = (targets > 0).to(targets.dtype) if self.whole_mixed_labels else targets
        smoothed = targets * (1 - smoothing) + smoothing / targets.shape[1] if smoothing else targets
        if self.name == "sigmoid":
            each = functional.binary_cross_entropy_with_logits(logits, smoothed, reduction="none", pos_weight=weights)
            return each.mean(1) if self.mean_over_classes else each.sum(1)
        shares = targets / targets.sum(1, keepdim=True).clamp(min=1)  # several labels share the probability
        if not self.own:
            return functional.cross_entropy(logits, shares, weights, reduction="none", label_smoothing=smoothing)
        found: Tensor = pkgutil.resolve_name(self.own)(logits, smoothed)
        return found if weights is None else found * (shares @ weights)

    def check(self, classes: int) -> None:
        """Try a user's loss, before any worker starts."""
        if not self.own:
            return
        import torch

        from vitrail.model.families.external import user_code

        try:
            function = user_code.resolve(self.own)
        except (ImportError, AttributeError, SyntaxError, ValueError) as error:
            remedy = "Put its module beside the job file, or install its package."
            raise UserError(f"Cannot import the loss {self.own}: {error}. {remedy}") from None
        logits = torch.randn(3, classes, generator=torch.Generator().manual_seed(0), requires_grad=True)
        targets = torch.nn.functional.one_hot(torch.arange(3) % classes, classes).float()
        try:
            together, apart = function(logits, targets), function(logits[:2], targets[:2])
        except Exception as error:
            raise UserError(f"The loss {self.own} fails on logits and targets [3, {classes}]: {error!r}") from None
        found = list(together.shape) if isinstance(together, torch.Tensor) else type(together).__name__
        if found != [3]:
            raise UserError(
                f"The loss {self.own} must return one loss for each of 3 images, not {found}. Take no mean."
            )
        if not together.requires_grad:
            raise UserError(f"The loss {self.own} has no gradient with respect to the logits.")
        if not torch.allclose(together[:2], apart, rtol=1e-4, atol=1e-6, equal_nan=True):
            raise UserError(
                f"The loss {self.own} is random, or lets an image's loss depend on the other images. The result "
                "would then depend on the number of workers."
            )


@functools.lru_cache(maxsize=1)
def _on(device: "torch.device", values: tuple[float, ...]) -> "Tensor":
    import torch

    return torch.tensor(values, dtype=torch.float32).to(device)
