"""Batch normalisation by the statistics of the global batch, however unevenly workers share it, on any device."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from vitrail.model.families.backbone import BATCH_NORMS
from vitrail.model.training.peers import SumOverWorkers


class GlobalBatch(TorchFunctionMode):
    """Makes batch normalisation layers use the statistics of all workers' images.

    It takes over `F.batch_norm` inside each layer, since libraries' subclasses do more in `forward` than call it.
    """

    padding = False  # this worker has no images, and its one row of zeros must not count

    def cover(self, network: nn.Module) -> None:
        """Apply this to every batch normalisation layer of a network, apart from `SyncBatchNorm`."""
        for module in network.modules():
            if isinstance(module, BATCH_NORMS) and not isinstance(module, nn.SyncBatchNorm):
                vars(module)["forward"] = torch.compiler.disable(partial(self._within, module.forward))

    def _within(self, forward: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        with self:
            return forward(x)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is F.batch_norm and kwargs["training"]:  # it hands on all but its first three by name
            return self._normalise(*args, *(kwargs[key] for key in ("weight", "bias", "momentum", "eps")))
        return function(*args, **kwargs or {})

    def _normalise(
        self,
        x: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
    ) -> Tensor:
        """Return `x`, [n, channels, ...], normalised by the global batch, and update the running statistics."""
        variance, mean = torch.var_mean(x.float(), (0, *range(2, x.ndim)), correction=0)
        variance, mean = variance.double(), mean.double()
        local_count = 0 if self.padding else x.numel() // x.shape[1]  # values in each channel
        local_sums = local_count * torch.stack([torch.ones_like(mean), mean, variance + mean**2])
        count, total, squares = SumOverWorkers.apply(local_sums)
        mean = total / count
        variance = squares / count - mean**2
        if running_mean is not None and running_var is not None:
            with torch.no_grad():
                running_mean.lerp_(mean.to(running_mean.dtype), momentum)
                running_var.lerp_((variance * count / (count - 1)).to(running_var.dtype), momentum)
        shape = (-1, *[1] * (x.ndim - 2))
        scale = (variance + eps).rsqrt().float() * (1 if weight is None else weight)
        y: Tensor = (x - mean.float().view(shape)) * scale.view(shape)
        return (y if bias is None else y + bias.view(shape)).to(x.dtype)
