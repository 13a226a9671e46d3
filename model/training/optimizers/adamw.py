"""Adam with decoupled weight decay."""

from typing import Any

import torch

from vitrail.model.training.settings import Optimization


def build(groups: list[dict[str, Any]], settings: Optimization) -> torch.optim.Optimizer:
    fused = not groups[0]["params"][0].is_meta
    optimizer = torch.optim.AdamW(groups, betas=settings.betas, fused=fused, foreach=not fused)
    for parameter in (parameter for group in groups for parameter in group["params"]):
        optimizer.state[parameter]["step"] = torch.zeros((), device=parameter.device if fused else "cpu")
    return optimizer
