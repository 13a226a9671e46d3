"""The memory that a network takes on a GPU, segment by segment, as its uncompiled pass goes forward and back."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

Precision = Literal["fp32", "bf16", "bf16_residual"]
PRECISIONS: tuple[Precision, ...] = ("fp32", "bf16", "bf16_residual")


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
FLOAT, MASK = Bytes(4, 4, 4), Bytes(1, 1, 1)
KERNEL = Bytes(0, 2, 2)  # the copy of a weight that a product reads


@dataclass(frozen=True)
class Segment:
    """A stretch of the forward pass. The first four sizes are for one image."""

    kept: Bytes  # for the backward pass
    working: Bytes  # the most that it needs beside those, forward or backward
    passing: Bytes  # the most that it holds where nothing is kept, with its input
    inputs: Bytes | None = None  # if it is a block or a unit: all that stays when it is to be recomputed
    kernels: Bytes = Bytes()  # what is made from its weights and kept
    parameters: int = 0

    def held(self, precision: Precision, checkpointing: bool) -> int:
        """Return what it holds while later segments run."""
        return (self.inputs if checkpointing and self.inputs else self.kept)[precision]


@dataclass(frozen=True)
class Cost:
    """What some networks hold, and what their forward pass costs for one image."""

    parameters: int = 0
    macs: int = 0  # multiply-adds
    segments: tuple[Segment, ...] = ()  # their memory, in the order of the forward pass
    block_matrices: int = 0  # the parameters that are in the blocks' matrices

    @property
    def blocks(self) -> int:
        """The calls of blocks, and of a stem's units."""
        return sum(segment.inputs is not None for segment in self.segments)

    def kept_bytes(self, precision: Precision, checkpointing: bool = False) -> int:
        """Return what is held for the backward pass, at the end of the forward one."""
        return sum(segment.held(precision, checkpointing) for segment in self.segments)


@dataclass(frozen=True)
class Work:
    """What a training step costs for one image."""

    trained: Cost  # the backbone, and the objective's own modules
    frozen: Cost = Cost()  # what only runs forward, such as a teacher
    # Where only a part of the backbone learns: its other parameters, and the backward pass's multiply-adds.
    fixed_parameters: int = 0
    backward_macs: int | None = None

    @property
    def flops(self) -> int:
        """Two for each multiply-add. The backward pass has twice the forward one's, if everything learns."""
        backward_macs = 2 * self.trained.macs if self.backward_macs is None else self.backward_macs
        return 2 * (self.trained.macs + backward_macs + self.frozen.macs)


def training_bytes(
    segments: Sequence[Segment], images: int, precision: Precision, checkpointing: bool, gradient: float
) -> int:
    """Return the peak of one pass. Going back it frees each segment, and leaves `gradient` bytes a parameter."""
    before = itertools.accumulate(
        (images * segment.held(precision, checkpointing) + segment.kernels[precision] for segment in segments),
        initial=0,
    )
    after = sum(segment.parameters for segment in segments)
    peak = 0
    for segment, earlier in zip(segments, before, strict=False):
        after -= segment.parameters
        own = images * (segment.kept + segment.working)[precision] + segment.kernels[precision] + 4 * segment.parameters
        peak = max(peak, earlier + own + int(gradient * after))
    return peak


def inference_bytes(segments: Sequence[Segment], images: int, precision: Precision, trainable: bool) -> int:
    """Return the peak of a pass without gradients. Autocast keeps its copies of trainable weights to its end."""
    copies = sum(segment.parameters for segment in segments) * KERNEL[precision] if trainable else 0
    return copies + max(
        (images * segment.passing[precision] + segment.kernels[precision] for segment in segments), default=0
    )
