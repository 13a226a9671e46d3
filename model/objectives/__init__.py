"""The table of objectives: what a network is trained to do."""

from typing import Annotated

from vitrail.cluster.fields import ByKind, short_for
from vitrail.model.objectives import classify, distill, mae
from vitrail.model.objectives.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "classify": classify.Supervised,
    "mae": mae.Mae,
    "distill": distill.Distill,
}

ObjectiveSettings = Annotated[Objective, ByKind("name", **OBJECTIVES), short_for("name")]
