"""Buffers on a device, and copies to it that the host does not wait for."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_HUGE = 2**22  # bytes from which NumPy asks Linux for huge pages
_ALIGNMENT = 64  # torch's own; a matrix product may round differently at another


def empty(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """`torch.empty`, but in huge pages on the CPU: faulting in small ones takes longer than normalising a batch."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(*shape)


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """A copy of `array` on `device`. On CUDA it goes through pinned memory, since a pageable copy synchronises."""
    dtype = getattr(torch, array.dtype.name)
    if device.type == "cuda":
        staged = torch.empty(array.shape, dtype=dtype, pin_memory=True)
    else:
        staged = empty(array.shape, dtype, torch.device("cpu"))
    np.copyto(staged.numpy(), array)
    return staged.to(device, non_blocking=True)
