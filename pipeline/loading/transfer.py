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
    """Return `torch.empty`, in huge pages on the CPU: faulting in small ones takes longer than normalising."""
    size = math.prod(shape) * dtype.itemsize
    if device.type != "cpu" or size < _HUGE:
        return torch.empty(shape, dtype=dtype, device=device)
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    return torch.from_numpy(memory[start : start + size]).view(dtype).view(*shape)


def send(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return a copy of `array` on `device`."""
    return send_joined([array], device)


def send_joined(pieces: Sequence[NDArray[Any]], device: torch.device) -> Tensor:
    """Return the arrays end to end on `device`. CUDA takes them from pinned memory, so the host need not wait."""
    shape, dtype = (sum(map(len, pieces)), *pieces[0].shape[1:]), getattr(torch, pieces[0].dtype.name)
    if device.type == "cuda":
        staged = torch.empty(shape, dtype=dtype, pin_memory=True)
    else:
        staged = empty(shape, dtype, torch.device("cpu"))
    np.concatenate(pieces, out=staged.numpy())
    return staged.to(device, non_blocking=True)
