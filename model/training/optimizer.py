"""AdamW and SGD, with weight decay on kernels only and a learning rate for each layer."""

from typing import Any

import torch
from torch import Tensor, nn

from vitrail.model.families.networks import layer_depths
from vitrail.model.training.parallel import is_sharded
from vitrail.model.training.settings import Optimization

_MOMENTS = {"adamw": ("exp_avg", "exp_avg_sq"), "sgd": ("momentum_buffer",)}


class Optimizer:
    def __init__(self, network: nn.Module, settings: Optimization) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in network.named_parameters() if p.requires_grad}
        depths = layer_depths(network) if settings.layer_decay < 1 else dict.fromkeys(self.parameters, 0)
        top = max(depths.values())
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            is_kernel = parameter.ndim > 1 and name.endswith("weight")
            key = (settings.layer_decay ** (top - depths[name]), settings.weight_decay if is_kernel else 0.0)
            groups.setdefault(key, []).append(parameter)
        listed = [{"params": group, "scale": scale, "weight_decay": decay} for (scale, decay), group in groups.items()]

        first = next(iter(self.parameters.values()))
        fused = not first.is_meta and not (settings.name == "sgd" and is_sharded(first))  # SGD has no sharded kernel
        kernels: dict[str, Any] = {"fused": True} if fused else {"foreach": True}
        self._inner: torch.optim.Optimizer
        if settings.name == "adamw":
            self._inner = torch.optim.AdamW(listed, betas=settings.betas, **kernels)
        else:
            self._inner = torch.optim.SGD(listed, momentum=settings.momentum, **kernels)
        # torch makes these at the first step. Made now, they are there for a checkpoint to be loaded into.
        for parameter in self.parameters.values():
            state = self._inner.state[parameter]
            state.update({moment: torch.zeros_like(parameter) for moment in _MOMENTS[settings.name]})
            if settings.name == "adamw":
                state["step"] = torch.zeros((), device=parameter.device if fused else "cpu")

    def state(self) -> dict[str, Tensor]:
        """The live moments, as `<parameter>.<moment>`."""
        return {
            f"{name}.{moment}": self._inner.state[parameter][moment]
            for name, parameter in self.parameters.items()
            for moment in _MOMENTS[self.settings.name]
        }

    def resume_after(self, step: int) -> None:
        """Set the count that Adam's bias correction uses."""
        for state in self._inner.state.values():
            if "step" in state:
                state["step"].fill_(step)

    def update(self, step: int) -> Tensor:
        """Clip the gradients, apply them and drop them. Returns their norm before clipping."""
        parameters = list(self.parameters.values())
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if self.settings.clip is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.settings.clip, norm)
        for group in self._inner.param_groups:
            group["lr"] = self.settings.learning_rate(step) * group["scale"]
        self._inner.step()
        self._inner.zero_grad()
        return norm
