"""The moving average of a module, such as a teacher is of its student."""

from typing import Any

import torch
from torch import Tensor, nn


@torch.no_grad()
def update_average(average: nn.Module, live: nn.Module, momentum: float) -> None:
    """Set `average` to momentum x average + (1 - momentum) x live, running statistics included."""
    torch._foreach_lerp_(_learnt_tensors(average), _learnt_tensors(live), 1 - momentum)


def _learnt_tensors(module: nn.Module) -> list[Tensor]:
    """Under FSDP both modules are split alike, so each worker averages its own part."""
    statistics = (buffer for name, buffer in module.named_buffers() if name.endswith(("running_mean", "running_var")))
    tensors: list[Any] = [*module.parameters(), *statistics]
    return [tensor.to_local() if hasattr(tensor, "to_local") else tensor for tensor in tensors]
