"""What a metric is given, and what it gives."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Mapping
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
    """What is known of an evaluation before it starts. It is the same on every worker."""

    loss_fn: ClassificationLoss
    classes: int
    multi_label: bool
    images_per_worker: int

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
        """bool [n, classes]."""
        return (self.targets > 0) & (self.weights > 0)[:, None]

    @functools.cached_property
    def labelled(self) -> Tensor:
        """bool [n]."""
        return self.is_label.any(1)

    @functools.cached_property
    def guesses(self) -> Tensor:
        """[n, up to 5]: the best classes first. Of equal logits the lower class wins, which `topk` does not promise."""
        import torch

        left, found = self.logits.clone(), []
        for _ in range(min(5, left.shape[1])):
            found.append(left.argmax(1, keepdim=True))
            left.scatter_(1, found[-1], -math.inf)
        return torch.cat(found, 1)

    @functools.cached_property
    def hits(self) -> Tensor:
        """bool [n, up to 5]: which guesses are among the image's labels."""
        return self.is_label.gather(1, self.guesses)

    def counted(self, problem: Problem) -> Tensor:
        """bool [n]. Where a network can predict no class at all, an image with no label is a negative for each."""
        return self.weights > 0 if problem.thresholded else self.labelled

    def scores(self, problem: Problem) -> Tensor:
        """[n, classes], in the order of the probabilities, but without the ties that rounding gives those near 1."""
        return self.logits.log_softmax(1) if problem.loss_fn.loss == "softmax" else self.logits


@dataclass(frozen=True)
class Score:
    value: float
    by_class: Mapping[str, NDArray[Any]] = field(default_factory=dict)  # columns [classes]; NaN where undefined


class Accumulator:
    """A metric's state on one worker. It stays on the device until the end, so that no batch waits for it."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem

    def update(self, outputs: Outputs) -> None:
        raise NotImplementedError

    def result(self, world: Distributed, again: Iterable[Outputs]) -> Score:
        """Merge all workers' states. Every worker calls this, and either all or none of them read `again`."""
        raise NotImplementedError


class Summed(Accumulator):
    """A metric that is a function of sums over the images."""

    _sums: Tensor | None = None

    def terms(self, outputs: Outputs) -> list[Tensor]:
        """A batch's sums, all of one shape."""
        raise NotImplementedError

    def score(self, sums: NDArray[np.float64]) -> Score:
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
    title: str
    start: Callable[[Problem], Accumulator]
    sign: int = 1  # -1 if lower is better
    is_share: bool = True  # so it is shown in percent
    applies: Callable[[Problem], bool] = lambda _: True


class GrowingTensor:
    """A tensor that grows. A list of small ones would lie between the batches' freed logits, and pin that memory."""

    def __init__(self) -> None:
        self.count = 0
        self._room: Tensor | None = None

    def append(self, rows: Tensor) -> None:
        end = self.count + len(rows)
        if self._room is None or end > len(self._room):
            larger = rows.new_empty((2 * end, *rows.shape[1:]))
            if self._room is not None:
                larger[: self.count] = self._room[: self.count]
            self._room = larger
        self._room[self.count : end] = rows
        self.count = end

    def take(self) -> Tensor:
        """All the rows. The next that are appended overwrite them."""
        assert self._room is not None
        rows, self.count = self._room[: self.count], 0
        return rows


def total(world: Distributed, tensor: Tensor) -> NDArray[np.float64]:
    """A tensor, summed over the workers."""
    parts = tensor.double().flatten().cpu().split(_MOST_REDUCED)
    return np.concatenate([np.array(world.all_reduce(part.tolist())) for part in parts]).reshape(tensor.shape)


def ratio(above: NDArray[Any], below: NDArray[Any]) -> NDArray[np.float64]:
    """NaN where `below` is 0."""
    return np.asarray(np.divide(above, below, out=np.full(len(below), math.nan), where=below > 0))
