"""An optimiser with clipping, weight decay on kernels only and a learning rate for each layer."""

from importlib import import_module

import torch
from torch import Tensor, nn

from vitrail.cluster.errors import UserError
from vitrail.model.families.architecture import is_matrix
from vitrail.model.families.backbone import Backbone
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.parallel import shard_like, whole
from vitrail.model.training.settings import Optimization


class Optimizer:
    def __init__(self, backbone: Backbone, settings: Optimization, beside: nn.Module | None = None) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in backbone.network.named_parameters() if p.requires_grad}
        depths = backbone.layer_depths() if settings.layer_decay < 1 else dict.fromkeys(self.parameters, 0)
        top = max(depths.values())
        more = {} if beside is None else {n: p for n, p in beside.named_parameters("objective") if p.requires_grad}
        self.parameters, depths = self.parameters | more, depths | dict.fromkeys(more, top)  # as deep as the head
        if OPTIMIZERS[settings.name].relative and settings.weight_decay:
            _draw_zero_head(backbone)
        self._kinds = _kinds(backbone, beside or nn.Module(), self.parameters, settings.name)
        groups: dict[str, dict[tuple[float, float], list[Tensor]]] = {kind: {} for kind in self._kinds.values()}
        for name, parameter in self.parameters.items():
            is_kernel = parameter.ndim > 1 and name.endswith("weight")
            key = (settings.layer_decay ** (top - depths[name]), settings.weight_decay if is_kernel else 0.0)
            groups[self._kinds[name]].setdefault(key, []).append(parameter)

        self._inner: dict[str, torch.optim.Optimizer] = {}
        for kind, alike in groups.items():
            listed = [
                {"params": group, "scale": scale, "weight_decay": decay} for (scale, decay), group in alike.items()
            ]
            self._inner[kind] = import_module(f"{__package__}.optimizers.{kind}").build(listed, settings)
        for name, kind in self._kinds.items():  # torch would wait for a step; a checkpoint must be loaded sooner
            parameter, moments = self.parameters[name], OPTIMIZERS[kind].moments
            self._inner[kind].state[parameter] |= {moment: torch.zeros_like(parameter) for moment in moments}

    def state(self) -> dict[str, Tensor]:
        """The live moments, as `<parameter>.<moment>`."""
        return {
            f"{name}.{moment}": self._inner[kind].state[self.parameters[name]][moment]
            for name, kind in self._kinds.items()
            for moment in OPTIMIZERS[kind].moments
        }

    def resume_after(self, step: int) -> None:
        """Set the count that Adam's bias correction uses."""
        for state in (state for inner in self._inner.values() for state in inner.state.values()):
            if "step" in state:
                state["step"].fill_(step)

    def update(self, step: int) -> Tensor:
        """Clip the gradients, apply them and drop them. Returns their norm before clipping."""
        parameters = list(self.parameters.values())
        norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
        if self.settings.clip is not None:
            nn.utils.clip_grads_with_norm_(parameters, self.settings.clip, norm)
        for inner in self._inner.values():
            for group in inner.param_groups:
                group.update(lr=self.settings.learning_rate(step) * group["scale"], step=step)
            inner.step()
            inner.zero_grad()
        return norm


@torch.no_grad()
def _draw_zero_head(backbone: Backbone) -> None:
    """Moved by shares of its norm, a head that starts at zero would stay near it for thousands of steps."""
    for kernel in (p for p in backbone.head.parameters() if p.ndim > 1 and p.requires_grad):
        drawn = torch.empty(kernel.shape, device="cpu").normal_(0, 0.02, generator=torch.Generator().manual_seed(0))
        given = whole(kernel.detach())
        kernel.copy_(shard_like(kernel, torch.where(given.any(), given, drawn.to(given.device))))


def _kinds(backbone: Backbone, beside: nn.Module, parameters: dict[str, nn.Parameter], name: str) -> dict[str, str]:
    """The optimiser of each parameter."""
    if not (rest := OPTIMIZERS[name].rest):
        return dict.fromkeys(parameters, name)
    matrices = backbone.block_matrices()
    if matrices.isdisjoint(parameters.values()):
        raise UserError(
            f"optimizer.name: {name} is for the matrices in a network's `blocks`, and this stage trains none: the "
            f"backbone is frozen, or has no `blocks`. Use {rest}."
        )
    matrices |= {p for key, p in beside.named_parameters() if key.startswith("blocks.") and is_matrix(key, p.shape)}
    return {key: name if parameter in matrices else rest for key, parameter in parameters.items()}
