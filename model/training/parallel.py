"""A network laid out on the workers: activation checkpointing, per-block compilation, then DDP or FSDP."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

from vitrail.model.families.architecture import Architecture
from vitrail.model.families.backbone import Backbone
from vitrail.model.families.networks import build
from vitrail.model.training.distributed import Distributed
from vitrail.model.training.settings import Execution, shard_count


@dataclass(frozen=True)
class Replica:
    """This worker's part of a network. `module` is what training calls."""

    backbone: Backbone
    module: nn.Module
    execution: Execution
    world: Distributed

    @property
    def network(self) -> nn.Module:
        return self.backbone.network

    def autocast(self) -> torch.autocast | nullcontext[None]:
        device = self.world.device.type
        return torch.autocast(device, torch.bfloat16) if self.execution.uses_bf16(device == "cuda") else nullcontext()

    @contextmanager
    def accumulating(self, more_to_come: bool) -> Iterator[None]:
        """Put off averaging gradients between replicas until a step's last pass."""
        if hasattr(self.module, "set_requires_all_reduce"):
            # Shards are still reduced at each pass: holding that back would keep whole gradients on every worker.
            self.module.set_requires_all_reduce(not more_to_come or self.execution.parallel == "fsdp")  # type: ignore[operator]
        module = self.module
        with module.no_sync() if more_to_come and isinstance(module, DistributedDataParallel) else nullcontext():
            yield

    def whole_tensors(self) -> dict[str, Tensor]:
        """On rank 0, the network's state on the CPU; elsewhere, nothing. Every worker must call this."""
        gathered = ((name, whole(tensor)) for name, tensor in self.network.state_dict().items())
        return {name: tensor.to("cpu", copy=True) for name, tensor in gathered if self.world.is_main}


def place(
    architecture: Architecture,
    tensors: Iterable[tuple[str, Tensor]],
    execution: Execution,
    world: Distributed,
    trainable: str = "all",
) -> Replica:
    """Build a network from its tensors, which arrive one at a time, so that a sharded one is never whole.

    `trainable` is `all`, `head` or `none`.
    """
    network = build(architecture)
    if trainable != "all":
        network.requires_grad_(False).head.requires_grad_(trainable == "head")
        network.keeps_statistics = True
    blocks = list(network.blocks)
    compiles = world.device.type == "cuda" if execution.compile is None else execution.compile
    if compiles:
        _reset_compiler()
    for block in blocks:
        if execution.activation_checkpointing:
            block.forward = partial(checkpoint, block.forward, use_reentrant=False)
        if compiles:
            block.compile()  # blocks of one shape share their compiled code, so depth costs no time
    if execution.parallel != "ddp":
        _shard(network, blocks, execution.parallel, world)
    if next(network.parameters()).is_meta:
        network.to_empty(device=world.device)
    else:
        network.to(world.device)
    state = network.network.state_dict()
    for name, tensor in tensors:
        state[name].copy_(shard_like(state[name], tensor))
    module: nn.Module = network.train()
    if execution.parallel == "ddp" and world.size > 1 and trainable != "none":
        module = DistributedDataParallel(network, gradient_as_bucket_view=True, init_sync=False)
    return Replica(network, module, execution, world)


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
    from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

    if parallel == "hsdp":
        shards = shard_count(parallel, world.size, world.node_size)
        mesh = init_device_mesh(world.device.type, (world.size // shards, shards), mesh_dim_names=("replica", "shard"))
    else:
        mesh = init_device_mesh(world.device.type, (world.size,))
    for block in blocks:
        fully_shard(block, mesh=mesh)
    # Left whole after an evaluation, the root's parameters would be missing from checkpoints and averages.
    fully_shard(network, mesh=mesh, reshard_after_forward=True)
    register_fsdp_forward_method(network, "outputs")
