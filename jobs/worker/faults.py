"""What the driver should make of a worker's error. Only `WorkersLost` and `Outage` are worth a restart."""

import re

import ray
import torch
import torch.distributed as dist

from vitrail.cluster import storage
from vitrail.cluster.errors import Outage, RunError, UserError, WorkersLost, explained
from vitrail.jobs.task import Task

# NCCL, cuBLAS and cuDNN allocate outside torch, and each has its own words for it.
_NO_MEMORY = re.compile(r"out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED|Failed to CUDA (c|m)alloc", re.IGNORECASE)
# Faults of the card, its links or its driver. An illegal address or a failed assertion is a bug, and would recur.
_HARDWARE = re.compile(
    r"ECC error|NVLink|unspecified launch failure|launch timed out|fallen off the bus|busy or unavailable"
    r"|CUDA error: (unknown error|system not yet initialized)",
    re.IGNORECASE,
)
_ASIDES = re.compile(r"\[\S+\.cc:\d+\] | This is typically caused by.*")  # gloo's source file, and its general advice
_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)")


def explain(error: BaseException, rank: int, task: Task | None, host: str = "") -> Exception:
    message, who = storage.redact(str(error).strip()), f"worker {rank}{f' on {host}' * bool(host)}"
    from_torch = isinstance(error, RuntimeError)
    if isinstance(error, torch.OutOfMemoryError) or (from_torch and _NO_MEMORY.search(message)):
        size = task and task.execution.micro_batch_size
        return UserError(
            f"Worker {rank} ran out of GPU memory. Lower micro_batch_size ({f'now {size}' if size else 'not set'}), "
            "which does not change the result. If even 1 is too many, set `activation_checkpointing: true` or "
            "`parallel: fsdp`. `vitrail plan` estimates the memory."
        )
    if isinstance(error, Outage):
        return Outage(message)
    if from_torch and _HARDWARE.search(message):
        return WorkersLost(f"the GPU of {who} failed ({_brief(message)})")
    from_ray = isinstance(error, ray.exceptions.RayError) and not isinstance(error, ray.exceptions.RayTaskError)
    if from_ray or (from_torch and _PEER.search(message)) or isinstance(error, dist.DistError):
        return WorkersLost(f"{who} lost touch with the others ({_brief(message)})")
    failure = explained(error)
    where = "" if isinstance(error, UserError | RunError) else f"Worker {rank} failed: "
    return type(failure)(storage.redact(f"{where}{failure}"))


def _brief(message: str) -> str:
    """CUDA puts the cause first, and NCCL last."""
    lines = [line.strip()[:250] for line in _ASIDES.sub("", message).splitlines() if line.strip()]
    return " ... ".join(lines[:1] + lines[1:][-1:])
