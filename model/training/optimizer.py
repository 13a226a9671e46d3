"""An optimiser with clipping, weight decay on kernels only and a learning rate for each layer."""

from importlib import import_module

import torch
from torch import Tensor, nn

from vitrail.model.families.backbone import Backbone
from vitrail.model.training.optimizers import MOMENTS
from vitrail.model.training.settings import Optimization


class Optimizer:
    def __init__(self, backbone: Backbone, settings: Optimization) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in backbone.network.named_parameters() if p.requires_grad}
        depths = backbone.layer_depths() if settings.layer_decay < 1 else dict.fromkeys(self.parameters, 0)
        top = max(depths.values())
        groups: dict[tuple[float, float], list[Tensor]] = {}
        for name, parameter in self.parameters.items():
            is_kernel = parameter.ndim > 1 and name.endswith("weight")
            key = (settings.layer_decay ** (top - depths[name]), settings.weight_decay if is_kernel else 0.0)
            groups.setdefault(key, []).append(parameter)
        listed = [{"params": group, "scale": scale, "weight_decay": decay} for (scale, decay), group in groups.items()]

        self._inner: torch.optim.Optimizer = import_module(f"{__package__}.optimizers.{settings.name}").build(
            listed, settings
        )
        for parameter in self.parameters.values():  # torch would wait for a step; a checkpoint must be loaded sooner
            self._inner.state[parameter] |= {moment: torch.zeros_like(parameter) for moment in MOMENTS[settings.name]}

    def state(self) -> dict[str, Tensor]:
        """The live moments, as `<parameter>.<moment>`."""
        return {
            f"{name}.{moment}": self._inner.state[parameter][moment]
            for name, parameter in self.parameters.items()
            for moment in MOMENTS[self.settings.name]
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
