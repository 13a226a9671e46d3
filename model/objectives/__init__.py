"""The table of objectives: what a network is trained to do."""

import dataclasses
from typing import Annotated, Any

from vitrail.job_keys import Before, ByKind, keys, short_for
from vitrail.model.objectives.base import LOCATION, WEIGHTS, Objective
from vitrail.model.objectives.classification.objective import Classification
from vitrail.model.objectives.contrastive.objective import Clip, Siglip
from vitrail.model.objectives.custom.objective import Custom
from vitrail.model.objectives.dino.objective import Dino
from vitrail.model.objectives.distillation.objective import Distillation
from vitrail.model.objectives.mae.objective import Mae
from vitrail.model.objectives.regression.objective import Regression

OBJECTIVES: dict[str, type[Objective]] = {
    "classify": Classification,
    "regress": Regression,
    "mae": Mae,
    "distill": Distillation,
    "dino": Dino,
    "siglip": Siglip,
    "clip": Clip,
    "custom": Custom,
}

ObjectiveSettings = Annotated[Objective, ByKind("name", **OBJECTIVES), Before(Custom.expand), short_for("name")]


def names_weights(key: str) -> bool:
    """Return whether a key below a stage's `objective`, such as `teacher`, says where weights lie."""
    sections: list[Any] = [section for section in OBJECTIVES.values() if dataclasses.is_dataclass(section)]
    marked = {name for section in sections for name, _, marks in keys(section) if WEIGHTS in marks or LOCATION in marks}
    return key in marked or key.startswith("sources.")
