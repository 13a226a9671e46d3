"""Classification. Targets are multi-hot, [n, classes]."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated

from vitrail.cluster.fields import Rate, one_of

if TYPE_CHECKING:
    from torch import Tensor

Loss = Annotated[str, one_of(("softmax", "sigmoid"))]


@dataclass(frozen=True)
class Classify:
    loss: Loss = "softmax"
    label_smoothing: Rate = 0

    def losses(self, logits: "Tensor", targets: "Tensor") -> "Tensor":
        """One for each image."""
        from torch.nn import functional

        logits, smoothing = logits.float(), self.label_smoothing
        if self.loss == "sigmoid":
            targets = targets * (1 - smoothing) + smoothing / targets.shape[1] if smoothing else targets
            return functional.binary_cross_entropy_with_logits(logits, targets, reduction="none").sum(1)
        shares = targets / targets.sum(1, keepdim=True).clamp(min=1)  # several labels share the probability
        return functional.cross_entropy(logits, shares, reduction="none", label_smoothing=smoothing)
