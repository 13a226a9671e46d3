"""FSDP: which parameters are split, among which workers, and how the gradients of the others are averaged."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vitrail.model.training.distributed import TIMEOUT, Distributed
from vitrail.model.training.settings import Execution, shard_count

# A mesh makes process groups, each with buffers on the GPU, and nothing destroys them. So every stage uses the same.
_meshes: WeakKeyDictionary[Distributed, dict[str, Any]] = WeakKeyDictionary()


def shard(root: nn.Module, units: Sequence[nn.Module], execution: Execution, world: Distributed) -> None:
    """Apply FSDP to each unit and then to the root, in place. Parameters too small to split stay whole."""
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    mesh = _mesh(execution.parallel, world)
    in_bf16 = execution.bf16_gather and execution.uses_bf16(world.device.type == "cuda")
    # FSDP pads the first axis to the number of shards: `positions`, [1, T, D], would be sent once for each worker.
    # Vectors are a norm's scales and the like, which autocast leaves in fp32, and so does a bf16 gather.
    shortest = max(1, mesh.shape[-1] // 2) + 1
    kept_whole = {p for p in root.parameters() if p.ndim < (2 if in_bf16 else 1) or len(p) < shortest}
    gather_dtype, reduce_dtype = (torch.bfloat16, torch.float32) if in_bf16 else (None, None)
    policy = MixedPrecisionPolicy(gather_dtype, reduce_dtype, cast_forward_inputs=False)
    for unit in units:
        fully_shard(unit, mesh=mesh, mp_policy=policy, ignored_params=kept_whole)
    # Left gathered after an evaluation, the root's parameters would be missing from checkpoints and averages.
    fully_shard(root, mesh=mesh, mp_policy=policy, ignored_params=kept_whole, reshard_after_forward=True)


def _mesh(parallel: str, world: Distributed) -> Any:
    """Return the device mesh for `fsdp` or `hsdp`, which is made once for each group of workers."""
    from torch.distributed.device_mesh import init_device_mesh

    meshes = _meshes.setdefault(world, {})
    shards = shard_count(parallel, world.size, world.node_size)
    if parallel not in meshes:
        sizes = {"replica": world.size // shards, "shard": shards} if parallel == "hsdp" else {"shard": shards}
        meshes[parallel] = init_device_mesh(world.device.type, tuple(sizes.values()), mesh_dim_names=tuple(sizes))
        for group in meshes[parallel].get_all_groups():
            group.set_timeout(TIMEOUT)
    return meshes[parallel]


def average_gradients(parameters: Sequence[Tensor], workers: int) -> None:
    """Average the gradients of unsharded parameters over the workers, in one all-reduce."""
    gradients = [p.grad for p in parameters if p.grad is not None]
    if not gradients:
        return
    flat = torch._utils._flatten_dense_tensors(gradients)
    dist.all_reduce(flat)
    flat.div_(workers)
    torch._foreach_copy_(gradients, torch._utils._unflatten_dense_tensors(flat, gradients))


def is_sharded(tensor: Tensor) -> bool:
    """Return whether FSDP has split this tensor among workers."""
    return hasattr(tensor, "full_tensor")  # a DTensor, whose module is slow to import


def local(tensor: Any) -> Tensor:
    """Return this worker's part of a tensor. The host starts an operation on it far sooner than on a DTensor."""
    part: Tensor = getattr(tensor, "_local_tensor", tensor)
    return part


def whole(tensor: Any) -> Tensor:
    """Return the full tensor. If it is sharded, this gathers it, and every worker must call this."""
    gathered: Tensor = tensor.full_tensor() if is_sharded(tensor) else tensor
    return gathered


def shard_like(target: Any, tensor: Tensor) -> Tensor:
    """Return a tensor that every worker has whole, split as `target` is. Each cuts its own shard; nothing is sent."""
    if not is_sharded(target):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(target.dtype), target.device_mesh, target.placements, src_data_rank=None)


def whole_norms(norms: Tensor, like: Any) -> Tensor:
    """Return the norms of whole tensors, from the `norms` of this worker's parts. All are split as `like` is."""
    if not is_sharded(like):
        return norms
    squares = norms.square()
    dist.all_reduce(squares, group=like.device_mesh.get_group("shard"))
    return squares.sqrt_()
