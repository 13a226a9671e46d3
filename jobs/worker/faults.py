"""What the driver should make of a worker's error. Only `WorkersLost` is worth a restart."""

import re

import ray
import torch
import torch.distributed as dist

from vitrail.cluster import storage
from vitrail.cluster.errors import RunError, UserError, WorkersLost, explained
from vitrail.jobs.task import Task


def explain(error: BaseException, rank: int, task: Task | None) -> Exception:
    if isinstance(error, torch.OutOfMemoryError):
        size = task and task.execution.micro_batch_size
        return UserError(
            f"Worker {rank} ran out of GPU memory. Lower micro_batch_size ({f'now {size}' if size else 'not set'}), "
            "which does not change the result. If even 1 is too many, set `activation_checkpointing: true` or "
            "`parallel: fsdp`. `vitrail plan` estimates the memory."
        )
    message = storage.redact(str(error).strip())
    from_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
    from_peer = isinstance(error, RuntimeError) and re.search(r"gloo|NCCL|ECC error|Connection (closed|reset)", message)
    if from_ray or from_peer or isinstance(error, dist.DistError):
        return WorkersLost(f"worker {rank} lost touch with the others ({message.splitlines()[0][:200]})")
    failure = explained(error)
    where = "" if isinstance(error, UserError | RunError) else f"Worker {rank} failed: "
    return type(failure)(storage.redact(f"{where}{failure}"))
