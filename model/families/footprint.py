"""The memory that a network takes on a GPU, part by part, as its uncompiled pass goes forward and back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16", "bf16_residual"]


@dataclass(frozen=True)
class Bytes:
    """A size under each precision."""

    fp32: int = 0
    bf16: int = 0  # CUDA's autocast
    bf16_residual: int = 0

    def __getitem__(self, precision: Precision) -> int:
        size: int = vars(self)[precision]
        return size

    def __add__(self, more: "Bytes") -> "Bytes":
        return Bytes(self.fp32 + more.fp32, self.bf16 + more.bf16, self.bf16_residual + more.bf16_residual)

    def __rmul__(self, count: int) -> "Bytes":
        return Bytes(count * self.fp32, count * self.bf16, count * self.bf16_residual)

    def __or__(self, other: "Bytes") -> "Bytes":
        """The larger."""
        return Bytes(*map(max, vars(self).values(), vars(other).values()))


# One value of each sort.
PRODUCT = Bytes(4, 2, 2)  # in or out of a matrix product, a convolution or attention
STREAM = Bytes(4, 4, 2)  # in or out of a norm
COPY = Bytes(0, 2, 0)  # of a STREAM value, made for a product
FLOAT, MASK, INDEX = Bytes(4, 4, 4), Bytes(1, 1, 1), Bytes(8, 8, 8)
KERNEL = Bytes(0, 2, 2)  # the copy of a weight that a product reads


@dataclass(frozen=True)
class Part:
    """A stretch of the forward pass. The first four sizes are for one image."""

    kept: Bytes  # for the backward pass
    working: Bytes  # the most that it needs beside those, forward or backward
    passing: Bytes  # the most that it holds where nothing is kept, with its input
    given: Bytes | None = None  # its input, if it is a block or a unit: all that stays when it is to be recomputed
    kernels: Bytes = Bytes()  # what is made from its weights and kept
    parameters: int = 0

    def held(self, precision: Precision, checkpointing: bool) -> int:
        """While later parts run."""
        return (self.given if checkpointing and self.given else self.kept)[precision]


def training_bytes(
    parts: Sequence[Part], images: int, precision: Precision, checkpointing: bool, gradient: float
) -> int:
    """The peak of one pass. The backward pass frees each part in turn, and leaves `gradient` bytes a parameter."""
    before = itertools.accumulate(
        (images * part.held(precision, checkpointing) + part.kernels[precision] for part in parts), initial=0
    )
    after = sum(part.parameters for part in parts)
    peak = 0
    for part, earlier in zip(parts, before, strict=False):
        after -= part.parameters
        own = images * (part.kept + part.working)[precision] + part.kernels[precision] + 4 * part.parameters
        peak = max(peak, earlier + own + int(gradient * after))
    return peak


def inference_bytes(parts: Sequence[Part], images: int, precision: Precision, trainable: bool) -> int:
    """Autocast keeps its copies of trainable weights to the end of a pass."""
    copies = sum(part.parameters for part in parts) * KERNEL[precision] * trainable
    return copies + max((images * part.passing[precision] + part.kernels[precision] for part in parts), default=0)
