"""The group of parameters that an optimiser's `update` takes."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class ParamGroup:
    """Parameters with one rate, decay and dtype. All are sharded, or none. The other lists hold local parts."""

    parameters: list[Tensor]
    weights: list[Tensor]
    gradients: list[Tensor]  # clipped, and free to be overwritten
    moments: list[list[Tensor]]  # a list for each of `Kind.moments`
    lr: float
    weight_decay: float
