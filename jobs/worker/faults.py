"""Classifies a worker's error for the driver, which retries only `WorkersLost`, `Outage` and `Reconfigure`."""

import re

import ray
import torch.distributed as dist

from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError, WorkersLost, explained
from vitrail.jobs.task import Reconfigure
from vitrail.jobs.worker.fallbacks import is_out_of_gpu_memory, is_out_of_host_memory

# Faults of the card, its links or its driver. An illegal address or a failed assertion is a bug, and would recur.
_HARDWARE = re.compile(
    r"ECC error|NVLink|unspecified launch failure|launch timed out|fallen off the bus|busy or unavailable"
    r"|CUDA error: (unknown error|system not yet initialized)",
    re.IGNORECASE,
)
_NOT_DETERMINISTIC = re.compile(r"(.+?) does not have a deterministic implementation")
_ASIDES = re.compile(r"\[\S+\.cc:\d+\] | This is typically caused by.*")  # gloo's source file, and its general advice
_PEER = re.compile(r"gloo|NCCL|Connection (closed|reset)")


def explain(error: BaseException, rank: int, host: str = "") -> Exception:
    """Return the error to send to the driver: of a kind that says what to do, and with no secret in its message."""
    message = storage.redact(str(error).strip())
    who = f"worker {rank} on {host}" if host else f"worker {rank}"
    from_torch = isinstance(error, RuntimeError)
    if isinstance(error, Reconfigure):
        reason, changes = error.args
        return Reconfigure(storage.redact(reason), changes)
    if is_out_of_gpu_memory(error):  # outside any pass, so a smaller one would not help
        return UserError(f"The GPU of {who} has too little free memory. See with `nvidia-smi` what else is using it.")
    if is_out_of_host_memory(error):
        return UserError(
            f"The host of {who} ran out of memory. Lower resources.buffer_mb or resources.readers, put fewer "
            "workers on a node, or give it more memory."
        )
    if from_torch and (operation := _NOT_DETERMINISTIC.search(message)):
        return UserError(
            f"`deterministic: true` cannot be honoured: torch has no kernel for {operation[1]} that repeats bit for "
            "bit. Leave it out, and runs agree up to rounding."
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
    """Return a message's first and last lines, since CUDA puts the cause first and NCCL last."""
    lines = [line.strip()[:250] for line in _ASIDES.sub("", message).splitlines() if line.strip()]
    if len(lines) > 2:
        lines = [lines[0], lines[-1]]
    return " ... ".join(lines)
