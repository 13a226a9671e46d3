"""The interface of a metric: its inputs, its state on a worker, and its result."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from vitrail.model.objectives.classification.loss import ClassificationLoss

if TYPE_CHECKING:
    from torch import Tensor

    from vitrail.model.training.distributed import Distributed

_MOST_REDUCED = 2**20  # values in one message


@dataclass(frozen=True)
class Problem:
    """The facts of an evaluation that are known before it starts. They are the same on every worker."""

    loss_fn: ClassificationLoss
    classes: int
    multi_label: bool
    images_per_worker: int
    thresholds: tuple[float, ...] = ()  # of each class's probability, in place of a half

    @property
    def thresholded(self) -> bool:
        """Whether the network predicts every class whose probability is above a half, and not just its best guess."""
        return self.multi_label and self.loss_fn.loss != "softmax"


@dataclass(frozen=True)
class Outputs:
    """One worker's part of a batch, on its device."""

    logits: Tensor  # float32 [n, classes]
    targets: Tensor  # [n, classes], multi-hot
    weights: Tensor  # [n]: 0 for padding and for an image that did not decode
    most_labels: int = 1  # on one image

    @functools.cached_property
    def is_label(self) -> Tensor:
        """Which classes each image has, bool [n, classes]. Padding and undecodable images have none."""
        return (self.targets > 0) & (self.weights > 0)[:, None]

    @functools.cached_property
    def labelled(self) -> Tensor:
        """Which images have any label, bool [n]."""
        return self.is_label.any(1)

    @functools.cached_property
    def guesses(self) -> Tensor:
        """The best classes, [n, up to 5], in order. Of equal logits the lower class wins, unlike with `topk`."""
        import torch

        remaining, best = self.logits.clone(), []
        for _ in range(min(5, remaining.shape[1])):
            best.append(remaining.argmax(1, keepdim=True))
            remaining.scatter_(1, best[-1], -math.inf)
        return torch.cat(best, 1)

    @functools.cached_property
    def hits(self) -> Tensor:
        """Which guesses are among the image's labels, bool [n, up to 5]."""
        return self.is_label.gather(1, self.guesses)

    def counted(self, problem: Problem) -> Tensor:
        """Return which images count in the metrics by class, bool [n].

        Where a network can predict no class at all, an image with no label counts, as a negative for each.
        """
        return self.weights > 0 if problem.thresholded else self.labelled

    def scores(self, problem: Problem) -> Tensor:
        """Return scores [n, classes] that rank as the probabilities do, without the ties of rounding near 1."""
        return self.logits.log_softmax(1) if problem.loss_fn.loss == "softmax" else self.logits


@dataclass(frozen=True)
class Score:
    """A metric's result: one number, and any columns for the table of classes."""

    value: float
    by_class: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # columns [classes]; NaN where undefined
    # For each bin of confidence that has images: their number, their mean confidence and their accuracy.
    reliability: Sequence[Sequence[float]] = ()


class Accumulator:
    """A metric's state on one worker. It stays on the device until the end, so that no batch waits for it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def update(self, outputs: Outputs) -> None:
        """Add one batch to this worker's state."""
        raise NotImplementedError

    def result(self, world: Distributed, again: Iterable[Outputs]) -> Score:
        """Merge all workers' states. Every worker calls this, and either all or none of them read `again`."""
        raise NotImplementedError


class Summed(Accumulator):
    """A metric that is a function of sums over the images."""

    _sums: Tensor | None = None

    def terms(self, outputs: Outputs) -> list[Tensor]:
        """Return a batch's sums, which must all have one shape."""
        raise NotImplementedError

    def score(self, sums: NDArray[np.float64]) -> Score:
        """Return the result from `terms`, stacked and summed over all batches and workers."""
        raise NotImplementedError

    def update(self, outputs: Outputs) -> None:
        import torch

        terms = torch.stack([term.double() for term in self.terms(outputs)])
        self._sums = terms if self._sums is None else self._sums + terms

    def result(self, world: Distributed, again: Iterable[Outputs]) -> Score:
        assert self._sums is not None
        return self.score(total(world, self._sums))


@dataclass(frozen=True)
class Metric:
    """A row of `METRICS`: how a metric is shown, when it applies, and how its accumulator is made."""

    title: str
    start: Callable[[Problem], Accumulator]
    sign: int = 1  # -1 if lower is better
    is_share: bool = True  # so it is shown in percent
    applies: Callable[[Problem], bool] = lambda _: True


class GrowingTensor:
    """A tensor that grows. A list of small ones would lie between the batches' freed logits, and pin that memory."""

    def __init__(self) -> None:
        self.count = 0
        self._buffer: Tensor | None = None

    def append(self, rows: Tensor) -> None:
        """Add rows at the end. The buffer doubles when it is full."""
        end = self.count + len(rows)
        if self._buffer is None or end > len(self._buffer):
            larger = rows.new_empty((2 * end, *rows.shape[1:]))
            if self._buffer is not None:
                larger[: self.count] = self._buffer[: self.count]
            self._buffer = larger
        self._buffer[self.count : end] = rows
        self.count = end

    def take(self) -> Tensor:
        """Return all the rows and start again. The rows that are appended next overwrite them."""
        assert self._buffer is not None
        rows, self.count = self._buffer[: self.count], 0
        return rows


def total(world: Distributed, tensor: Tensor) -> NDArray[np.float64]:
    """Return a tensor summed over the workers, in float64. Every worker must call this."""
    parts = tensor.double().flatten().cpu().split(_MOST_REDUCED)
    return np.concatenate([np.array(world.all_reduce(part.tolist())) for part in parts]).reshape(tensor.shape)


def ratio(above: NDArray[Any], below: NDArray[Any]) -> NDArray[np.float64]:
    """Return `above / below` for two vectors, with NaN where `below` is 0."""
    return np.asarray(np.divide(above, below, out=np.full(len(below), math.nan), where=below > 0))
