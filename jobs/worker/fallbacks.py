"""Turns failures that other `auto` settings would avoid into a request to go on with those settings.

A worker that runs out of memory may be in the middle of a collective, with the others waiting in it. So it does not try
again by itself. It raises `Reconfigure`, and the driver starts new workers from the last checkpoint, all with one size.
"""

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from vitrail.errors import UserError, counted
from vitrail.jobs.task import Reconfigure, Task
from vitrail.jobs.worker import memory
from vitrail.model.training.distributed import Distributed

# NCCL, cuBLAS and cuDNN allocate outside torch, and each has its own words for it.
_NO_GPU_MEMORY = re.compile(r"out of memory|(CUBLAS|CUDNN)_STATUS_ALLOC_FAILED|Failed to CUDA (c|m)alloc", re.I)
_NO_HOST_MEMORY = re.compile(r"can't allocate memory|not enough memory|std::bad_alloc")


def is_out_of_gpu_memory(error: BaseException) -> bool:
    """Return whether torch, or a library under it, found too little memory on a GPU."""
    if isinstance(error, torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_GPU_MEMORY.search(str(error)))


def is_out_of_host_memory(error: BaseException) -> bool:
    """Return whether Python, NumPy or torch was refused memory by the system."""
    if isinstance(error, MemoryError):
        return True
    return isinstance(error, RuntimeError) and bool(_NO_HOST_MEMORY.search(str(error)))


@dataclass(frozen=True)
class Fallbacks:
    """Context managers for the phases of a task, whose `auto` settings `fit_to_devices` has settled."""

    task: Task
    world: Distributed
    capacity: int  # the bytes that the smallest device has for tensors

    @contextmanager
    def placing(self) -> Iterator[None]:
        """Explain a lack of memory while the network and its optimiser are built, where no micro-batch size helps."""
        try:
            yield
        except Exception as error:
            if self._is_out_of_memory(error):
                raise self._no_size_fits("before its first image") from None
            raise

    @contextmanager
    def running(self, *, training: bool) -> Iterator[None]:
        """Turn a lack of memory or a compiler's failure into `Reconfigure`, or into an error with a remedy.

        `training` is false around scoring, which has a micro-batch size of its own.
        """
        try:
            yield
        except Exception as error:
            if self._is_out_of_memory(error):
                raise self._after_running_out(training) from None
            if _is_from_compiler(error):
                raise self._after_compiler_failed(error) from None
            raise

    def _is_out_of_memory(self, error: Exception) -> bool:
        return is_out_of_gpu_memory(error) or (self.world.device.type == "cpu" and is_out_of_host_memory(error))

    def _after_running_out(self, training: bool) -> Exception:
        task, workers = self.task, self.world.size
        if training:
            size, _ = memory.training_pass(task, workers)
        else:
            size = memory.scoring_pass(task, workers)
        when = f"in {'training' if training else 'scoring'}, with {counted(size, 'image')} in a pass"
        if training and task.training and task.training.needs_whole_batch:
            return self._no_size_fits(f"{when}, which batch normalisation from new weights does not let it split")
        if size == 1:
            return self._no_size_fits(when)
        if task.execution.micro_batch_size:
            return UserError(
                f"Worker {self.world.rank} ran out of memory {when}. Leave out micro_batch_size "
                f"(now {task.execution.micro_batch_size}), and a size that fits is found. The result is the same."
            )
        half = math.ceil(size / 2)
        reason = f"worker {self.world.rank} ran out of memory {when}. Going on with a micro_batch_size of {half}."
        return Reconfigure(reason, {"training_limit" if training else "scoring_limit": half})

    def _no_size_fits(self, when: str) -> UserError:
        world, on_gpu = self.world, self.world.device.type == "cuda"
        remedy = memory.what_would_fit(self.task, world.size, world.node_size, self.capacity, on_gpu)
        return UserError(f"Worker {world.rank} ran out of memory {when}, so no micro_batch_size can help. {remedy}")

    def _after_compiler_failed(self, error: Exception) -> Exception:
        cause = " ".join(str(error).strip().partition("\n\n")[0].split())[:300]  # its advice on debugging follows a gap
        if self.task.execution.compile is None and self.world.device.type == "cuda":
            reason = f"torch.compile failed ({cause}). Going on without it, which is slower."
            return Reconfigure(reason, {"compile": False})
        return UserError(f"torch.compile failed: {cause}. Set `compile: false`, to run without it.")


def _is_from_compiler(error: Exception) -> bool:
    from torch._dynamo.exc import TorchDynamoException  # slow to import, and needed only after a failure

    return isinstance(error, TorchDynamoException)
