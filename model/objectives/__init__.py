"""The table of objectives: what a network is trained to do."""

from typing import Annotated

from vitrail.cluster.fields import ByKind, short_for
from vitrail.model.objectives import classify
from vitrail.model.objectives.objective import Objective

OBJECTIVES: dict[str, type[Objective]] = {
    "classify": classify.Supervised,
}

ObjectiveSettings = Annotated[Objective, ByKind("name", **OBJECTIVES), short_for("name")]
