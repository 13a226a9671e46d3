"""A network laid out on the workers: activation checkpointing, per-block compilation, then DDP or FSDP."""

from collections.abc import Callable, Collection, Iterable, Iterator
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
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.settings import Execution, shard_count
from vitrail.model.training.statistics import GlobalBatch

T = TypeVar("T")


class Root(nn.Module):
    """All that a worker trains. DDP and FSDP act on its forward pass, which is whatever it is handed."""

    def __init__(self, backbone: Backbone, beside: nn.Module) -> None:
        super().__init__()
        self.backbone, self.beside = backbone, beside

    def forward(self, compute: Callable[..., T], *inputs: Any) -> T:
        return compute(*inputs)


@dataclass(frozen=True)
class Replica:
    """This worker's part of a network, and of an objective's own modules beside it."""

    root: Root
    module: nn.Module  # the root, or DDP around it
    execution: Execution
    world: Distributed
    batch: GlobalBatch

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

    def autocast(self) -> torch.autocast | nullcontext[None]:
        device = self.world.device.type
        return torch.autocast(device, torch.bfloat16) if self.execution.uses_bf16(device == "cuda") else nullcontext()

    @contextmanager
    def accumulating(self, more_to_come: bool, padding: bool = False) -> Iterator[None]:
        """Put off averaging gradients between replicas until a step's last pass. `padding`: it has no real image."""
        module, self.batch.padding = self.module, padding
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
        for module in root.children():
            vars(module)["bf16_residual"] = True
    blocks = [*backbone.blocks, *getattr(beside, "blocks", ())]
    compiles = world.device.type == "cuda" if execution.compile is None else execution.compile
    if compiles:
        _reset_compiler()
    for block in blocks:
        if execution.activation_checkpointing:
            block.forward = _recomputed(block.forward)
        if compiles:
            block.compile()  # blocks of one shape share their compiled code, so depth costs no time
    if execution.parallel != "ddp":
        _shard(root, blocks, execution.parallel, world)
    if next(backbone.parameters()).is_meta:
        backbone.to_empty(device=world.device)
    root.to(world.device)
    state = backbone.network.state_dict()
    for name, tensor in tensors:
        state[name].copy_(shard_like(state[name], tensor))
    module: nn.Module = root.train()
    if execution.parallel == "ddp" and world.size > 1 and trainable != "none":
        module = DistributedDataParallel(root, gradient_as_bucket_view=True, init_sync=False)
    return Replica(root, module, execution, world, batch)


def _recomputed(forward: Callable[..., Any]) -> Callable[..., Any]:
    def recomputed(*inputs: Any, **named: Any) -> Any:  # the compiler traces a closure, but not a `partial`
        return checkpoint(forward, *inputs, use_reentrant=False, **named)

    return recomputed


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module is slow to import


def whole(tensor: Any) -> Tensor:
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def shard_like(target: Any, tensor: Tensor) -> Tensor:
    """A tensor that every worker has whole, split as `target` is. Each cuts its own shard, and nothing is sent."""
    if not is_sharded(target):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(target.dtype), target.device_mesh, target.placements, src_data_rank=None)


def _reset_compiler() -> None:
    """Forget the last stage's shapes, or the compiler would take this one's to vary and make slower, general code."""
    import torch._dynamo

    torch.compiler.reset()
    # A ResNet has eight shapes of block, each compiled for training and for evaluation, at more than one batch size.
    torch._dynamo.config.recompile_limit = max(torch._dynamo.config.recompile_limit, 64)


def _shard(network: nn.Module, blocks: list[nn.Module], parallel: str, world: Distributed) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    if parallel == "hsdp":
        shards = shard_count(parallel, world.size, world.node_size)
        mesh = init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("replica", "shard"))
    else:
        mesh = init_device_mesh(world.device.type, (world.size,))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    # Left whole after an evaluation, the root's parameters would be missing from checkpoints and averages.
    fully_shard(network, mesh=mesh, reshard_after_forward=True)
