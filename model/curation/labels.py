"""How likely each label is to be right, by a linear classifier that has not seen it.

The classifier is linear discriminant analysis, which needs only sums over the images. So it learns from all of them
in one pass, and the sums are exact on any workers. The images are dealt into folds, and each fold is judged by the
others, as confident learning requires.
"""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

FOLDS = 5

_SHRINKAGE = 0.1  # of the mean variance, added to each; more is added where images are few
_TEMPERATURES = torch.logspace(-1, 2, 31, dtype=torch.float64)
_NOISE_RATES = torch.tensor(
    [0.001, 0.003, 0.01, 0.02, 0.03, *(step / 40 for step in range(2, 21))], dtype=torch.float64
)


@dataclass(frozen=True)
class Sums:
    """Sums over the quantised embeddings of each fold, in float64, which holds them exactly."""

    counts: Tensor  # [folds, classes]
    by_class: Tensor  # [folds, classes, width]
    products: Tensor  # [folds, width, width]

    @classmethod
    def zeros(cls, classes: int, width: int) -> Self:
        """Return the sums of no images."""
        shapes = (classes,), (classes, width), (width, width)
        return cls(*(torch.zeros(FOLDS, *shape, dtype=torch.float64) for shape in shapes))

    def add(self, embeddings: Tensor, labels: Tensor, folds: Tensor) -> None:
        """Add images: embeddings [n, width], labels [n] and folds [n]."""
        for fold in range(FOLDS):
            vectors, classes = embeddings[folds == fold].double(), labels[folds == fold]
            self.counts[fold] += classes.bincount(minlength=self.counts.shape[1])
            self.by_class[fold].index_add_(0, classes, vectors)
            self.products[fold] += vectors.T @ vectors


class OutOfFold:
    """A classifier for each fold, which is fitted to the other folds."""

    def __init__(self, sums: Sums) -> None:
        self._layers = []
        for fold in range(FOLDS):
            counts, by_class, products = (each.sum(0) - each[fold] for each in vars(sums).values())
            images, width = counts.sum().clamp(min=1), len(products)
            means = by_class / counts.clamp(min=1)[:, None]
            covariance = (products - by_class.T @ means) / images
            ridge = covariance.trace().clamp(min=width) / width * (_SHRINKAGE + width / images)
            weights = torch.linalg.solve(covariance + ridge * torch.eye(width), means.T)
            self._layers.append((weights, (counts / images).log() - 0.5 * (means.T * weights).sum(0)))

    def logits(self, embeddings: Tensor, folds: Tensor) -> Tensor:
        """Return float64 [n, classes]. A class that the other folds lack has -inf."""
        logits = torch.empty(len(embeddings), len(self._layers[0][1]), dtype=torch.float64)
        for fold, (weights, biases) in enumerate(self._layers):
            logits[folds == fold] = embeddings[folds == fold].double() @ weights + biases
        return logits


@dataclass(frozen=True)
class Noise:
    """A model of the labels: each is the true class, or at `rate` any other class. The logits give the true class."""

    temperature: float
    rate: float

    @classmethod
    def fit(cls, logits: Tensor, labels: Tensor) -> Self:
        """Return the temperature and the rate under which these labels are most likely."""
        is_known = logits.gather(1, labels[:, None])[:, 0].isfinite()
        logits, labels = logits[is_known], labels[is_known]
        likelihoods = []
        for temperature in _TEMPERATURES:
            chance = (logits / temperature).softmax(1).gather(1, labels[:, None])
            right, wrong = _both_cases(chance, _NOISE_RATES, logits.shape[1])
            likelihoods.append((right + wrong).log().sum(0))
        row, column = divmod(int(torch.stack(likelihoods).argmax()), len(_NOISE_RATES))
        return cls(float(_TEMPERATURES[row]), float(_NOISE_RATES[column]))

    def judge(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Return [n]: the probability that each label is right, or NaN where its class has no other image to go by."""
        chance = (logits / self.temperature).softmax(1).gather(1, labels[:, None])[:, 0]
        right, wrong = _both_cases(chance, self.rate, logits.shape[1])
        return (right / (right + wrong)).where(logits.gather(1, labels[:, None])[:, 0].isfinite(), torch.nan)


def _both_cases(chance: Tensor, rate: Tensor | float, classes: int) -> tuple[Tensor, Tensor]:
    """Return the probabilities of seeing a label because it is the true class, and because it is a mistake."""
    return chance * (1 - rate), (1 - chance) * rate / max(1, classes - 1)
