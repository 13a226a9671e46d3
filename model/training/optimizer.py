"""An optimiser with clipping, weight decay on kernels only and a learning rate for each layer."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.architecture import is_matrix
from vitrail.model.families.backbone import Backbone
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.optimizers.group import ParamGroup
from vitrail.model.training.settings import Optimization
from vitrail.model.training.sharding import is_sharded, local, shard_like, whole, whole_norms


class Optimizer:
    def __init__(self, backbone: Backbone, settings: Optimization, aux_modules: nn.Module | None = None) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in backbone.network.named_parameters() if p.requires_grad}
        depths = backbone.layer_depths() if settings.layer_decay < 1 else dict.fromkeys(self.parameters, 0)
        top = max(depths.values())
        more = (
            {}
            if aux_modules is None
            else {n: p for n, p in aux_modules.named_parameters("objective") if p.requires_grad}
        )
        self.parameters, depths = self.parameters | more, depths | dict.fromkeys(more, top)  # as deep as the head
        if OPTIMIZERS[settings.name].relative and settings.weight_decay:
            _draw_zero_head(backbone, settings.seed)
        self._moments: dict[str, dict[str, Tensor]] = {}
        self._alike: dict[_Alike, list[str]] = {}
        for name, kind in _kinds(backbone, aux_modules or nn.Module(), self.parameters, settings.name).items():
            parameter, scale = self.parameters[name], settings.layer_decay ** (top - depths[name])
            decay = settings.weight_decay if parameter.ndim > 1 and name.endswith("weight") else 0.0
            self._alike.setdefault(_Alike(kind, scale, decay, parameter.dtype, is_sharded(parameter)), []).append(name)
            self._moments[name] = {moment: torch.zeros_like(parameter) for moment in OPTIMIZERS[kind].moments}

    def state(self) -> dict[str, Tensor]:
        """The live moments, as `<parameter>.<moment>`."""
        return {f"{name}.{moment}": held for name, own in self._moments.items() for moment, held in own.items()}

    @torch.no_grad()
    def update(self, step: int) -> Tensor:
        """Clip the gradients, apply them and drop them. Returns their norm before clipping."""
        groups, lr = defaultdict(list), self.settings.learning_rate(step)
        for alike, names in self._alike.items():
            if reached := [name for name in names if self.parameters[name].grad is not None]:
                groups[alike.kind].append(self._group(reached, lr * alike.scale, alike.weight_decay))
        learning = [p for p in self.parameters.values() if p.grad is not None]
        norm = _gradient_norm(learning)
        if self.settings.clip is not None:
            torch._foreach_mul_([local(p.grad) for p in learning], (self.settings.clip / (norm + 1e-6)).clamp(max=1))
        for kind, listed in groups.items():
            import_module(f"{__package__}.optimizers.{kind}").update(listed, self.settings, step)
        for parameter in learning:
            parameter.grad = None
        return norm

    def _group(self, names: list[str], lr: float, weight_decay: float) -> ParamGroup:
        parameters: list[Tensor] = [self.parameters[name] for name in names]
        moments = [[local(self._moments[name][moment]) for name in names] for moment in self._moments[names[0]]]
        weights, gradients = [local(p) for p in parameters], [local(p.grad) for p in parameters]
        return ParamGroup(parameters, weights, gradients, moments, lr, weight_decay)


class _Alike(NamedTuple):
    kind: str
    scale: float  # of the learning rate
    weight_decay: float
    dtype: torch.dtype
    is_sharded: bool


def _gradient_norm(parameters: Sequence[Tensor]) -> Tensor:
    """The same on every worker. Shards exchange one number for it."""
    norms = []
    for sharded in (False, True):
        if some := [p for p in parameters if is_sharded(p) == sharded]:
            own = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([local(p.grad) for p in some])))
            norms.append(whole_norms(own, some[0]))
    return functools.reduce(torch.hypot, norms)


@torch.no_grad()
def _draw_zero_head(backbone: Backbone, seed: int) -> None:
    """Moved by shares of its norm, a head that starts at zero would stay near it for thousands of steps."""
    for kernel in (p for p in backbone.head.parameters() if p.ndim > 1 and p.requires_grad):
        drawn = torch.empty(kernel.shape, device="cpu").normal_(0, 0.02, generator=torch.Generator().manual_seed(seed))
        given = whole(kernel.detach())
        kernel.copy_(shard_like(kernel, torch.where(given.any(), given, drawn.to(given.device))))


def _kinds(
    backbone: Backbone, aux_modules: nn.Module, parameters: dict[str, nn.Parameter], name: str
) -> dict[str, str]:
    """Return the optimiser of each parameter."""
    if not (rest := OPTIMIZERS[name].rest):
        return dict.fromkeys(parameters, name)
    if backbone.block_matrices().isdisjoint(parameters.values()):
        raise UserError(
            f"optimizer.name: {name} is for the matrices in a network's `blocks`, and this stage trains none: the "
            f"backbone is frozen, or has no `blocks`. Use {rest}."
        )
    matrices = block_matrices(backbone, aux_modules)
    return {key: name if parameter in matrices else rest for key, parameter in parameters.items()}


def block_matrices(backbone: Backbone, aux_modules: nn.Module) -> set[Tensor]:
    """Return the matrices in the backbone's blocks, and in any `blocks` of the objective's own."""
    named = aux_modules.named_parameters()
    return backbone.block_matrices() | {p for key, p in named if key.startswith("blocks.") and is_matrix(key, p.shape)}
