"""An optimiser with clipping, weight decay on kernels only and a learning rate for each layer."""

import functools
from collections import defaultdict
from collections.abc import Callable, Sequence
from importlib import import_module
from typing import NamedTuple

import torch
from torch import Tensor, nn

from vitrail.errors import UserError
from vitrail.model.families.architecture import is_matrix
from vitrail.model.families.backbone import Backbone
from vitrail.model.objectives.base import ParameterRate
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.optimizers.group import ParamGroup
from vitrail.model.training.settings import Optimization
from vitrail.model.training.sharding import is_sharded, local, shard_like, whole, whole_norms


class Optimizer:
    """Updates a backbone's trainable parameters and the objective's own, and holds their moments."""

    def __init__(
        self,
        backbone: Backbone,
        settings: Optimization,
        aux_modules: nn.Module | None = None,
        rate_of: Callable[[str], ParameterRate] = lambda _: ParameterRate(),
    ) -> None:
        self.settings = settings
        self.parameters = {name: p for name, p in backbone.network.named_parameters() if p.requires_grad}
        depths = backbone.layer_depths() if settings.layer_decay < 1 else dict.fromkeys(self.parameters, 0)
        top = max(depths.values(), default=0)
        if aux_modules is not None:
            for name, parameter in aux_modules.named_parameters("objective"):
                if parameter.requires_grad:
                    self.parameters[name] = parameter
                    depths[name] = top  # as deep as the head
        has_decay = bool(settings.weight_decay or settings.end_weight_decay)
        if OPTIMIZERS[settings.name].relative and has_decay:
            _draw_zero_head(backbone, settings.seed)
        self._moments: dict[str, dict[str, Tensor]] = {}
        self._names_by_group: dict[_GroupKey, list[str]] = {}
        kinds = _kinds(backbone, aux_modules or nn.Module(), self.parameters, settings.name)
        for name, kind in kinds.items():
            parameter, rate = self.parameters[name], rate_of(name)
            scale = rate.scale * settings.layer_decay ** (top - depths[name])
            decays = parameter.ndim > 1 and name.endswith("weight") and has_decay
            key = _GroupKey(kind, scale, rate.held_steps, decays, parameter.dtype, is_sharded(parameter))
            self._names_by_group.setdefault(key, []).append(name)
            self._moments[name] = {moment: torch.zeros_like(parameter) for moment in OPTIMIZERS[kind].moments}

    def state(self) -> dict[str, Tensor]:
        """Return the live moments, named `<parameter>.<moment>`."""
        return {
            f"{name}.{moment}": tensor for name, moments in self._moments.items() for moment, tensor in moments.items()
        }

    @torch.no_grad()
    def update(self, step: int) -> Tensor:
        """Clip the gradients, apply them and drop them. Return their global norm before clipping."""
        groups, weight_decay = defaultdict(list), self.settings.weight_decay_at(step)
        for key, names in self._names_by_group.items():
            if names_with_grad := [name for name in names if self.parameters[name].grad is not None]:
                lr = self.settings.held_learning_rate(step, key.held_steps) * key.scale
                groups[key.kind].append(self._group(names_with_grad, lr, weight_decay if key.decays else 0.0))
        with_grad = [p for p in self.parameters.values() if p.grad is not None]
        norm = _gradient_norm(with_grad)
        if self.settings.clip is not None:
            clip_scale = (self.settings.clip / (norm + 1e-6)).clamp(max=1)
            torch._foreach_mul_([local(p.grad) for p in with_grad], clip_scale)
        for kind, kind_groups in groups.items():
            import_module(f"{__package__}.optimizers.{kind}").update(kind_groups, self.settings, step)
        for parameter in with_grad:
            parameter.grad = None
        return norm

    def _group(self, names: list[str], lr: float, weight_decay: float) -> ParamGroup:
        parameters: list[Tensor] = [self.parameters[name] for name in names]
        moments = [[local(self._moments[name][moment]) for name in names] for moment in self._moments[names[0]]]
        weights, gradients = [local(p) for p in parameters], [local(p.grad) for p in parameters]
        return ParamGroup(parameters, weights, gradients, moments, lr, weight_decay)


class _GroupKey(NamedTuple):
    """Parameters that agree in all of these are updated by one call of each `foreach` kernel."""

    kind: str
    scale: float  # of the learning rate
    held_steps: int
    decays: bool
    dtype: torch.dtype
    is_sharded: bool


def _gradient_norm(parameters: Sequence[Tensor]) -> Tensor:
    """Return the norm of all gradients, which is the same on every worker. Shards exchange one number for it."""
    norms = []
    for sharded in (False, True):
        if group := [p for p in parameters if is_sharded(p) == sharded]:
            local_norm = torch.linalg.vector_norm(torch.stack(torch._foreach_norm([local(p.grad) for p in group])))
            norms.append(whole_norms(local_norm, group[0]))
    return functools.reduce(torch.hypot, norms)


@torch.no_grad()
def _draw_zero_head(backbone: Backbone, seed: int) -> None:
    """Give random values to a head's kernel that is all zero.

    An optimiser that moves a kernel by a share of its norm would leave it near zero for thousands of steps.
    """
    for kernel in (p for p in backbone.head.parameters() if p.ndim > 1 and p.requires_grad):
        drawn = torch.empty(kernel.shape, device="cpu").normal_(0, 0.02, generator=torch.Generator().manual_seed(seed))
        current = whole(kernel.detach())
        kernel.copy_(shard_like(kernel, torch.where(current.any(), current, drawn.to(current.device))))


def _kinds(
    backbone: Backbone, aux_modules: nn.Module, parameters: dict[str, nn.Parameter], name: str
) -> dict[str, str]:
    """Return the optimiser of each parameter."""
    rest = OPTIMIZERS[name].rest
    if not rest:
        return dict.fromkeys(parameters, name)
    matrices = block_matrices(backbone, aux_modules)
    if matrices.isdisjoint(parameters.values()):
        raise UserError(
            f"optimizer.name: {name} is for the matrices in a network's `blocks`, and this stage trains none: the "
            f"backbone is frozen, or has no `blocks`. Use {rest}."
        )
    return {key: name if parameter in matrices else rest for key, parameter in parameters.items()}


def block_matrices(backbone: Backbone, aux_modules: nn.Module) -> set[Tensor]:
    """Return the matrices in the backbone's blocks, and in any `blocks` of the objective's own."""
    named = (pair for block in getattr(aux_modules, "blocks", ()) for pair in block.named_parameters())
    return backbone.block_matrices() | {parameter for key, parameter in named if is_matrix(key, parameter.shape)}
