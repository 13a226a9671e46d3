"""A network laid out on the workers: activation checkpointing, per-block compilation, then DDP or FSDP."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.networks import build
from vitrail.model.families.norms import use_bf16_residual
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.replay import recording_stream
from vitrail.model.training.settings import Execution
from vitrail.model.training.sharding import average_gradients, is_sharded, shard, shard_like, whole
from vitrail.model.training.statistics import GlobalBatch

T = TypeVar("T")


class Root(nn.Module):
    """All that a worker trains. DDP and FSDP act on its forward pass, which is whatever it is handed."""

    def __init__(self, backbone: Backbone, beside: nn.Module) -> None:
        super().__init__()
        self.backbone, self.beside = backbone, beside

    def forward(self, compute: Callable[..., T], *inputs: Any) -> T:
        return compute(*inputs)


@dataclass
class Replica:
    """This worker's part of a network, and of an objective's own modules beside it."""

    root: Root
    module: nn.Module  # the root, or DDP around it
    execution: Execution
    world: Distributed
    batch: GlobalBatch
    unsharded: Sequence[Tensor] = ()  # the parameters that FSDP leaves whole, and whose gradients it does not average
    more_to_come: bool = False  # passes, in this step

    @property
    def backbone(self) -> Backbone:
        return self.root.backbone

    @property
    def network(self) -> nn.Module:
        return self.backbone.network

    def forward(self, compute: Callable[..., T], *inputs: Any) -> T:
        """`compute(*inputs)` as one training pass. It may call anything of the backbone and of the module beside it.

        It returns tensors, and every parameter that is trained takes part in them.
        """
        if not self.module.training or not self.root.training:
            self.module.train()
        with self.autocast():
            result: T = self.module(compute, *inputs)
        return result

    def backward(self, loss: Tensor) -> None:
        """A block that is computed again would count its batch's statistics twice, so they are put back."""
        counted = self.backbone.statistics().values() if self.execution.activation_checkpointing else ()
        before = [each.clone() for each in counted]
        loss.backward()
        for each, kept in zip(counted, before, strict=True):
            each.copy_(kept)
        if not self.more_to_come:
            average_gradients(self.unsharded, self.world.size)

    def autocast(self) -> torch.autocast | nullcontext[None]:
        device = self.world.device.type
        return torch.autocast(device, torch.bfloat16) if self.execution.uses_bf16(device == "cuda") else nullcontext()

    @contextmanager
    def accumulating(self, more_to_come: bool, padding: bool = False) -> Iterator[None]:
        """Put off averaging gradients between replicas until a step's last pass. `padding`: it has no real image."""
        module, self.more_to_come, self.batch.padding = self.module, more_to_come, padding
        if hasattr(module, "set_requires_all_reduce"):
            # Shards are still reduced at each pass: holding that back would keep whole gradients on every worker.
            module.set_requires_all_reduce(not more_to_come or self.execution.parallel == "fsdp")  # type: ignore[operator]
        with module.no_sync() if more_to_come and isinstance(module, DistributedDataParallel) else nullcontext():
            yield

    def whole_tensors(self, state: dict[str, Tensor] | None = None) -> dict[str, Tensor]:
        """On rank 0, `state` or else the network's, on the CPU; elsewhere, nothing. Every worker must call this."""
        gathered = ((name, whole(tensor)) for name, tensor in (state or self.network.state_dict()).items())
        return {name: tensor.to("cpu", copy=True) for name, tensor in gathered if self.world.is_main}


def place(
    architecture: Architecture,
    tensors: Iterable[tuple[str, Tensor]],
    execution: Execution,
    world: Distributed,
    trainable: str = "all",
    is_trained: bool = False,
    beside: nn.Module | None = None,
    frozen: Collection[str] = (),
) -> Replica:
    """Build a network from its tensors, which arrive one at a time, so that a sharded one of ours is never whole.

    `trainable` is `all`, `head` or `none`. Tensors that are trained already keep their batch statistics. `beside` is
    trained too: it comes on the CPU with the same values on every worker, and may have `blocks`. The parameters that
    `frozen` names are not trained.
    """
    backbone, batch = build(architecture), GlobalBatch()
    backbone.prepare()
    backbone.keeps_statistics |= is_trained or trainable != "all"
    if trainable != "all":
        backbone.requires_grad_(False).head.requires_grad_(trainable == "head")
    for name, parameter in backbone.network.named_parameters():
        parameter.requires_grad &= name not in frozen
    if world.size > 1 and not backbone.keeps_statistics:
        batch.cover(backbone)
    root = Root(backbone, nn.Module() if beside is None else beside)
    if execution.bf16_residual and execution.uses_bf16(world.device.type == "cuda"):
        use_bf16_residual(root)
    units = [*backbone.units(), *getattr(beside, "blocks", ())]
    compiles = world.device.type == "cuda" if execution.compile is None else execution.compile
    if compiles:
        _reset_compiler()
    for unit in units:
        if execution.activation_checkpointing:
            unit.forward = _recomputed(unit.forward)
        if compiles:
            unit.compile(dynamic=False)  # units of one shape share their compiled code, so depth costs no time
    if execution.parallel != "ddp":
        shard(root, units, execution, world)
    if next(backbone.parameters()).is_meta:
        backbone.to_empty(device=world.device)
    root.to(world.device)
    state = backbone.network.state_dict()
    for name, tensor in tensors:
        state[name].copy_(shard_like(state[name], tensor))
    root.train()
    if world.size == 1 or trainable == "none":
        return Replica(root, root, execution, world, batch)
    if execution.parallel == "ddp":
        return Replica(root, _replicated(root, execution, world), execution, world, batch)
    return Replica(root, root, execution, world, batch, [p for p in root.parameters() if not is_sharded(p)])


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def recomputed(*inputs: Any, **named: Any) -> Any:  # the compiler traces a closure, but not a `partial`
        return checkpoint(forward, *inputs, use_reentrant=False, **named)

    return recomputed


def _reset_compiler() -> None:
    """Forget the last stage's code, which would count against this one's limit."""
    import torch._dynamo

    torch.compiler.reset()
    # A ResNet has eight shapes of block, each compiled for training and for evaluation, at more than one batch size.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)
    torch._dynamo.config.optimize_ddp = False  # it cuts a graph at each bucket; these end at each block as it is


def _replicated(root: Root, execution: Execution, world: Distributed) -> DistributedDataParallel:
    with recording_stream(world.device) if execution.replays(world.device.type == "cuda") else nullcontext():
        # DDP regroups its buckets after its first step, and with them the order of each sum among three or more
        # workers. So the step after a resume rounds differently. While it looks for unused parameters it does not.
        fixed_buckets = execution.deterministic and world.size > 2
        module = DistributedDataParallel(
            root, gradient_as_bucket_view=True, init_sync=False, find_unused_parameters=fixed_buckets
        )
    module.broadcast_buffers = False  # running statistics are the global batch's, so every worker has the same
    module._set_ddp_runtime_logging_sample_rate(2**31 - 1)  # it waits for the device to time one step in a hundred
    return module
