"""A network laid out on the workers: activation checkpointing, per-block compilation, then DDP or FSDP."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.norms import use_bf16_residual
from vitrail.model.objectives.model import Model
from vitrail.model.training.building import Trainable, build_backbone
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.replay import recording_stream
from vitrail.model.training.settings import Execution
from vitrail.model.training.sharding import average_gradients, is_sharded, shard, shard_like, whole
from vitrail.model.training.statistics import GlobalBatch

T = TypeVar("T")


@dataclass
class Replica:
    """This worker's copy or shard of a model, with the methods that run its passes under DDP or FSDP."""

    model: Model
    module: nn.Module  # the model, or DDP around it
    execution: Execution
    world: Distributed
    statistics: GlobalBatch
    unsharded: Sequence[Tensor] = ()  # the parameters that FSDP leaves whole, and whose gradients it does not average
    has_unused_parameters: bool = False  # whether some may get no gradient in a pass
    more_to_come: bool = False  # passes, in this step

    @property
    def backbone(self) -> Backbone:
        return self.model.backbone

    @property
    def network(self) -> nn.Module:
        """The module whose names the backbone's tensors are stored under."""
        return self.backbone.network

    def forward(self, compute: Callable[[], T]) -> T:
        """Return `compute()` as one training pass. It may call any part of the model, and returns tensors."""
        if not self.module.training or not self.model.training:
            self.module.train()
        module = self.module if torch.is_grad_enabled() else self.model
        result: T = module(compute)
        return result

    def backward(self, loss: Tensor) -> None:
        """Run the backward pass. After a step's last one, every gradient is the workers' average."""
        # A block that is computed again would count its batch's statistics twice, so they are put back.
        statistics = self.backbone.statistics().values() if self.execution.activation_checkpointing else ()
        saved = [buffer.clone() for buffer in statistics]
        loss.backward()
        for buffer, before in zip(statistics, saved, strict=True):
            buffer.copy_(before)
        if not self.more_to_come:
            average_gradients(self.unsharded, self.world.size)

    def autocast(self) -> torch.autocast | nullcontext[None]:
        """Return the context in which networks run at the stage's precision."""
        device = self.world.device.type
        return torch.autocast(device, torch.bfloat16) if self.execution.uses_bf16(device == "cuda") else nullcontext()

    @contextmanager
    def accumulating(self, more_to_come: bool, padding: bool = False) -> Iterator[None]:
        """Put off averaging gradients between replicas until a step's last pass.

        `more_to_come` says that another pass follows this one, and `padding` that this one has no real image.
        """
        module = self.module
        self.more_to_come = more_to_come
        self.statistics.padding = padding
        if hasattr(module, "set_requires_all_reduce"):
            # Shards are still reduced at each pass: holding that back would keep whole gradients on every worker.
            # HSDP would never finish the reduction of a parameter that the last pass does not use.
            waits = more_to_come and self.execution.parallel == "hsdp" and not self.has_unused_parameters
            module.set_requires_all_reduce(not waits)  # type: ignore[operator]
        with module.no_sync() if more_to_come and isinstance(module, DistributedDataParallel) else nullcontext():
            yield

    def whole_tensors(self, state: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """Return `state`, or else the network's, on rank 0's CPU. Every worker must call this; the others get {}."""
        tensors = {}
        for name, tensor in (state or self.network.state_dict()).items():
            gathered = whole(tensor)
            if self.world.is_main:
                tensors[name] = gathered.to("cpu", copy=True)
        return tensors


def parallelize(model: Model, execution: Execution, world: Distributed, has_unused_parameters: bool = False) -> Replica:
    """Lay a model out on the workers. Its backbones' tensors are left for `fill`, and the others keep their values."""
    on_gpu, statistics = world.device.type == "cuda", GlobalBatch()
    if world.size > 1:
        statistics.cover(model.aux_modules)
        if not model.backbone.keeps_statistics:
            statistics.cover(model.backbone)
    if execution.bf16_residual and execution.uses_bf16(on_gpu):
        use_bf16_residual(model)
    compiles = on_gpu if execution.compile is None else execution.compile
    if compiles:
        _reset_compiler()
    units = units_of(model)
    for unit, owner in units.items():
        if execution.activation_checkpointing and not (owner and owner.is_frozen):
            unit.forward = _recomputed(unit.forward, owner)
        if compiles:
            unit.compile(dynamic=False)  # units of one shape share their compiled code, so depth costs no time
    if execution.parallel != "ddp":
        shard(model, list(units), execution, world)
    for backbone in model.backbones():
        if next(backbone.parameters()).is_meta:
            backbone.to_empty(device=world.device)
    model.to(world.device).train()
    replica = Replica(model, model, execution, world, statistics, has_unused_parameters=has_unused_parameters)
    if world.size > 1 and any(parameter.requires_grad for parameter in model.parameters()):
        if execution.parallel == "ddp":
            replica.module = _replicated(model, execution, world, has_unused_parameters)
        else:
            replica.unsharded = [parameter for parameter in model.parameters() if not is_sharded(parameter)]
    return replica


def fill(backbone: Backbone, tensors: Iterable[tuple[str, Tensor]]) -> None:
    """Give a backbone its tensors. They arrive one at a time, so that a sharded one of ours is never whole."""
    state = backbone.network.state_dict()
    for name, tensor in tensors:
        state[name].copy_(shard_like(state[name], tensor))


def load_replica(
    architecture: Architecture,
    tensors: Iterable[tuple[str, Tensor]],
    execution: Execution,
    world: Distributed,
    trainable: Trainable = "all",
    is_trained: bool = False,
    text_tower: nn.Module | None = None,
) -> Replica:
    """Return a network with no objective, laid out on the workers and filled with its tensors."""
    replica = parallelize(Model(build_backbone(architecture, trainable, is_trained), text_tower), execution, world)
    fill(replica.backbone, tensors)
    return replica


def units_of(model: Model) -> dict[nn.Module, Backbone | None]:
    """Return what is compiled, sharded and recomputed as one, each with the backbone that it is a part of."""
    units: dict[nn.Module, Backbone | None] = {unit: owner for owner in model.backbones() for unit in owner.units()}
    return units | dict.fromkeys(getattr(model.aux_modules, "blocks", ()))


def _recomputed(forward: Callable[..., Any], owner: Backbone | None) -> Callable[..., Any]:
    """Return `forward` under activation checkpointing."""

    def recomputed(*inputs: Any, **named: Any) -> Any:  # the compiler traces a closure, but not a `partial`
        restore_noise = owner.remember_noise() if owner and not torch.compiler.is_compiling() else None
        if restore_noise is None:
            return checkpoint(forward, *inputs, use_reentrant=False, **named)

        def with_its_noise(*inputs: Any, **named: Any) -> Any:  # the backbone may have run on other views since
            restore_noise()
            return forward(*inputs, **named)

        return checkpoint(with_its_noise, *inputs, use_reentrant=False, **named)

    return recomputed


def _reset_compiler() -> None:
    """Forget the last stage's code, which would count against this one's limit."""
    import torch._dynamo

    torch.compiler.reset()
    # A ResNet has eight shapes of block, each compiled for training and for evaluation, at more than one batch size.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    torch._dynamo.config.optimize_ddp = False  # it cuts a graph at each bucket; these end at each block as it is


def _replicated(model: Model, execution: Execution, world: Distributed, has_unused: bool) -> DistributedDataParallel:
    """Return the model wrapped in DDP."""
    with recording_stream(world.device) if execution.replays(world.device.type == "cuda") else nullcontext():
        # DDP regroups its buckets after its first step, and with them the order of each sum among three or more
        # workers. So the step after a resume rounds differently. While it looks for unused parameters it does not.
        fixed_buckets = execution.deterministic and world.size > 2
        module = DistributedDataParallel(
            model, gradient_as_bucket_view=True, init_sync=False, find_unused_parameters=fixed_buckets or has_unused
        )
    module.broadcast_buffers = False  # running statistics are the global batch's, so every worker has the same
    module._set_ddp_runtime_logging_sample_rate(2**31 - 1)  # it waits for the device to time one step in a hundred
    return module
