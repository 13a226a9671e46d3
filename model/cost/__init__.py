"""What a network or a step costs, in arithmetic and in memory. All of it is counted by a trial pass.

The pass runs on meta tensors, which have shapes and no values, so it takes about a second at any size. It needs torch,
which is imported only when a cost is first asked for.
"""

from typing import TYPE_CHECKING

from vitrail.model.cost.footprint import Cost, Work
from vitrail.model.families import sizes
from vitrail.model.families.architecture import Architecture
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.training.setup import Setup
from vitrail.model.weights.card import Card
from vitrail.model.weights.text import new_text_tower
from vitrail.pipeline.batch import one_view
from vitrail.pipeline.decoding.crop import Crop

if TYPE_CHECKING:
    from vitrail.model.cost.counting import Counter

_MOST_REMEMBERED = 16
_counters: dict[str, "Counter"] = {}


def training_work(setup: Setup) -> Work:
    """Return what a training step costs for each image."""
    return _counter(setup).work


def published_flops(setup: Setup) -> int:
    """Return a training step's FLOPs for each image as papers count them: with the work that we find no need to do."""
    return _counter(setup).published_flops


def coupled_loss_bytes(setup: Setup, images: int, batch_size: int) -> int:
    """Return the memory that a loss over the global batch takes on a worker that has so many of its images."""
    return _counter(setup).loss_bytes(images, batch_size) if setup.objective.coupled else 0


def inference_cost(a: Architecture) -> Cost:
    """Return what a network costs for each image that it scores."""
    return _counter(Setup(a, Classification(), one_view(a.resolution, Crop("squash")))).inference


def text_parameters(card: Card) -> int:
    """Return the number of parameters of a card's text side, which is 0 if it has none."""
    if not card.text:
        return 0
    import torch

    image_width = sizes(card.architecture).features
    with torch.device("meta"):
        return sum(parameter.numel() for parameter in new_text_tower(card.text, image_width).parameters())


def _counter(setup: Setup) -> "Counter":
    from vitrail.model.cost.counting import Counter

    key = setup.cache_key()
    if key not in _counters:
        if len(_counters) >= _MOST_REMEMBERED:
            _counters.clear()
        _counters[key] = Counter(setup)
    return _counters[key]
