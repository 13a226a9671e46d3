"""The values that a training stage takes where its job gives none. They follow the weights and the data only."""

import math
from collections.abc import Sequence
from typing import Literal

from vitrail.pipeline.dataset import Dataset

# What a stage trains: a new network, weights that it goes on pretraining, weights that it fine-tunes, adapters
# on weights, or a head alone.
Mode = Literal["new", "continue", "finetune", "lora", "head"]

RESOLUTION = 224  # of a new network; weights keep their own
TRAINED_CROP_AREA = (0.6, 1.0)  # the hard crops that a new network needs only slow a short run from weights

_SMALLEST_BATCH = 32
_STEPS_PER_EPOCH = 250  # a batch grows only while an epoch keeps this many steps
_LARGE_NETWORK = 15_000_000  # parameters
_LEARNING_RATES: dict[str, dict[Mode, float]] = {
    "adamw": {"new": 1e-3, "continue": 1e-4, "finetune": 4e-4, "lora": 1e-3, "head": 1e-3},
    "muon": {
        "new": 1e-3,
        "continue": 1e-4,
        "finetune": 4e-4,
        "lora": 1e-3,
        "head": 1e-3,
    },  # its steps are scaled to AdamW's
    "lamb": {"new": 3e-3, "continue": 1e-3, "finetune": 4e-3, "lora": 3e-2, "head": 3e-2},
    "sgd": {"new": 0.1, "continue": 3e-3, "finetune": 0.01, "lora": 0.03, "head": 0.01},
}


def batch_size(samples: int, largest: int) -> int:
    """Return the batch size for a training set: a power of two up to `largest`, or the whole of a tiny set."""
    size = _SMALLEST_BATCH
    while size < largest and 2 * size * _STEPS_PER_EPOCH <= samples:
        size *= 2
    return min(size, max(2, samples))


def learning_rate(optimizer: str, mode: Mode, parameters: int, weight_decay: float) -> float:
    """Return the peak learning rate. Large trained networks take a quarter of it, except under SGD."""
    if optimizer == "lamb" and not weight_decay:  # the trust ratio goes with weight decay, so this is plain Adam
        optimizer = "adamw"
    rate = _LEARNING_RATES.get(optimizer, _LEARNING_RATES["adamw"])[mode]
    if mode in ("continue", "finetune") and optimizer != "sgd" and parameters >= _LARGE_NETWORK:
        return rate / 4
    return rate


def weight_decay(optimizer: str, mode: Mode) -> float:
    """Return the weight decay. SGD adds its own to the gradient, so it needs far less than the others."""
    if mode in ("new", "continue"):
        return 1e-4 if optimizer == "sgd" else 0.1
    return 0.05 if optimizer in ("adamw", "muon") else 0.0


def layer_decay(optimizer: str, mode: Mode) -> float:
    """Return the ratio of each block's learning rate to the next one's."""
    return 0.85 if mode == "finetune" and optimizer != "sgd" else 1.0


def sigmoid_bias(classes: int, datasets: Sequence[Dataset]) -> float:
    """Return the bias at which a new sigmoid head gives each class about the share of images that it has."""
    if not any(dataset.multi_label for dataset in datasets):
        return round(-math.log(classes), 1)
    labels = sum(int(sum(dataset.index.class_counts)) for dataset in datasets)
    images = sum(dataset.index.samples for dataset in datasets)
    share = min(max(labels, 1) / images / classes, 0.99)
    return round(math.log(share / (1 - share)), 1)
