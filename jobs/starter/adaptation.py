"""The size and the length of a first job on images that have no labels, which adapts weights by DINO."""

import math
from dataclasses import dataclass

from vitrail.jobs.starter.recipe import LocalMachine, allowed_sizes
from vitrail.model.cost import training_work
from vitrail.model.families.architecture import Architecture
from vitrail.model.objectives.dino.objective import Dino
from vitrail.model.training.setup import Setup
from vitrail.model.weights.card import Card
from vitrail.pipeline.batch import View
from vitrail.pipeline.decoding.crop import Crop, Resolution

_SECONDS = 1800  # it takes longer to learn without labels
_FEWEST_STEPS, _MOST_EPOCHS = 300, 100
_FEW_PROTOTYPES, _MANY_IMAGES = 4096, 100_000


@dataclass(frozen=True)
class Adaptation:
    """The settings that are chosen for such a job, and how long it should take."""

    objective: dict[str, str | int]
    resolution: Resolution
    batch_size: int
    steps: int
    minutes: int  # a rough guess


def adaptation(network: Architecture, samples: int, side: int | None, machine: LocalMachine) -> Adaptation:
    """Return what the machine has time for. `side` is the short side of a typical image, if that is known."""
    batch_size = min(64 * machine.gpus or 16, samples)
    local_crops = Dino.local_crops if machine.gpus else 2
    prototypes = Dino.prototypes if machine.gpus and samples >= _MANY_IMAGES else _FEW_PROTOTYPES
    for sized in allowed_sizes(network, 0, side):  # the largest that there is time for, or else the smallest
        dino = Dino(local_crops=local_crops, prototypes=prototypes).for_network(Card(sized))
        spec = dino.batch_spec(View(sized.size, Crop("inception")))
        step_seconds = batch_size * training_work(Setup(sized, dino, spec)).flops / machine.flops
        if step_seconds * _FEWEST_STEPS <= _SECONDS:
            break
    steps = min(_SECONDS / step_seconds, _MOST_EPOCHS * samples / batch_size)
    steps = max(_FEWEST_STEPS, 100 * round(steps / 100))
    objective: dict[str, str | int] = {"name": "dino", "local_crops": local_crops, "prototypes": prototypes}
    return Adaptation(objective, sized.resolution, batch_size, steps, math.ceil(steps * step_seconds / 60))
