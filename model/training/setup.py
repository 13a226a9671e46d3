"""The description of a stage's networks and step, in plain values that need no torch."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.external import source_digests
from vitrail.model.objectives.base import Objective
from vitrail.model.objectives.classification.loss import ClassificationLoss
from vitrail.model.training.tuning import Tuning
from vitrail.pipeline.batch import BatchSpec


@dataclass(frozen=True, eq=False)
class Setup:
    """The network, objective, views and loss of a stage: enough to build its networks and run a step on them."""

    architecture: Architecture
    objective: Objective
    spec: BatchSpec
    loss_fn: ClassificationLoss = field(default_factory=ClassificationLoss)
    sources: Mapping[str, Architecture] = field(default_factory=dict)  # the frozen networks, by name
    tuning: Tuning = Tuning()

    @property
    def label_classes(self) -> int:
        """The width of the batch's targets: 0 where labels are not needed."""
        return self.architecture.classes if self.objective.needs_labels else 0

    def cache_key(self) -> str:
        """Return a text that two setups share only if a step does the same work in both."""
        networks = [self.architecture, *self.sources.values()]
        factories = [network.factory for network in networks]
        factories += [self.objective.settings().get("factory"), self.loss_fn.own]
        views = {name: view.shape for name, view in self.spec.views.items()}
        parts = [[network.to_dict() for network in networks], self.objective.identity(), views, self.loss_fn.name]
        return json.dumps([*parts, self.tuning, [source_digests(factory) for factory in factories]], default=repr)
