"""Gradient descent with momentum."""

from typing import Any

import torch

from vitrail.model.training.parallel import is_sharded
from vitrail.model.training.settings import Optimization


def build(groups: list[dict[str, Any]], settings: Optimization) -> torch.optim.Optimizer:
    first = groups[0]["params"][0]
    fused = not first.is_meta and not is_sharded(first)  # there is no fused kernel for shards
    return torch.optim.SGD(groups, momentum=settings.resolved_momentum, fused=fused, foreach=not fused)
