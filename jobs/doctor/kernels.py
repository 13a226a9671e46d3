"""The measurements that run with torch on a node: matrix products, a small network, and an all-reduce."""

import copy
import os
import socket
import tempfile
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from vitrail.cluster.interfaces import choose_interface
from vitrail.errors import RunError

if TYPE_CHECKING:
    import torch

_listeners: dict[int, socket.socket] = {}


def held_gpu() -> str:
    """Return the id of the GPU that Ray has given this process."""
    return os.environ["CUDA_VISIBLE_DEVICES"]


def open_gpu(visible: Sequence[str], own: str) -> str:
    """Take a GPU as a worker does, with the node's others visible for NCCL, and return its name."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(visible)
    import torch

    torch.cuda.set_device(visible.index(own))
    return torch.cuda.get_device_name()


def _seconds(work: Callable[[], object], times: int, device: "torch.device") -> float:
    import torch

    torch.get_device_module(device).synchronize()
    started = time.perf_counter()
    for _ in range(times):
        work()
    torch.get_device_module(device).synchronize()
    return (time.perf_counter() - started) / times


def product_rate(kind: str) -> tuple[float, bool]:
    """Return a matrix product's TFLOP/s, and whether its last result equals its first.

    It runs in bf16 on a GPU, or in fp32 on one core.
    """
    import torch

    device = torch.device(kind)
    # A second is long enough for a card to reach its power limit.
    side, dtype, seconds = (8192, torch.bfloat16, 1.0) if kind == "cuda" else (512, torch.float32, 0.1)
    torch.set_num_threads(1)
    left, right = torch.randn(2, side, side, dtype=dtype, device=device)
    first, last = left @ right, torch.empty_like(left)

    def multiply() -> None:
        torch.matmul(left, right, out=last)

    times = max(1, round(seconds / _seconds(multiply, 2, device)))
    return 2 * side**3 / _seconds(multiply, times, device) / 1e12, torch.equal(first, last)


def disagreement(kind: str) -> float:
    """Return the relative error of a block's output or gradients in bf16 on this device, against fp32 on the CPU."""
    import torch
    from torch import nn

    torch.manual_seed(0)
    block = nn.TransformerEncoderLayer(128, 2, 512, 0.0, "gelu", batch_first=True, norm_first=True)
    network, images = nn.Sequential(nn.Conv2d(3, 128, 8, 8), block), torch.randn(4, 3, 64, 64)

    def results(device: str, bf16: bool) -> list[torch.Tensor]:
        placed = copy.deepcopy(network).to(device)
        with torch.autocast(device, torch.bfloat16, enabled=bf16):
            tokens = placed[1](placed[0](images.to(device)).flatten(2).mT).float()
        gradients = torch.autograd.grad(tokens.square().mean(), list(placed.parameters()))
        return [tokens.detach().cpu(), torch.cat([gradient.flatten() for gradient in gradients]).cpu()]

    pairs = zip(results(kind, bf16=True), results("cpu", bf16=False), strict=True)
    return float(torch.stack([(actual - expected).norm() / expected.norm() for actual, expected in pairs]).max())


def meeting_place(address: str | None) -> str | tuple[str, int]:
    """Return where the ranks meet: a port at `address`, or a file if they share a node. Rank 0 calls this first."""
    if address is None:
        return os.path.join(tempfile.gettempdir(), f"vitrail-doctor-{os.urandom(8).hex()}")
    listener = socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    _listeners[listener.getsockname()[1]] = listener
    return address, listener.getsockname()[1]


def all_reduce(
    place: str | tuple[str, int], address: str, rank: int, size: int, kind: str, patience: float
) -> tuple[float, str]:
    """Return the bus bandwidth in GB/s, as nccl-tests counts it, and NCCL's log, which a process writes only once."""
    import torch
    import torch.distributed as dist

    timeout = timedelta(seconds=patience)
    choose_interface(None if isinstance(place, str) else address)
    store: dist.Store
    if isinstance(place, str):
        store = dist.FileStore(place, size)
    else:
        listener = _listeners.pop(place[1]).detach() if rank == 0 else None
        store = dist.TCPStore(*place, size, is_master=rank == 0, timeout=timeout, master_listen_fd=listener)
    backend, count, times = ("nccl", 2**26, 5) if kind == "cuda" else ("gloo", 2**22, 3)
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "nccl.log")
        os.environ.update(NCCL_DEBUG="INFO", NCCL_DEBUG_SUBSYS="INIT", NCCL_DEBUG_FILE=str(log))
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)
        try:
            values = torch.full([count], rank + 1.0, device=kind)
            dist.all_reduce(values)
            if not bool((values == size * (size + 1) // 2).all()):
                raise RunError("the sum came out wrong")
            seconds = _seconds(lambda: dist.all_reduce(values), times, values.device)
        finally:
            dist.destroy_process_group()
        written = log.read_text(errors="replace") if log.exists() else ""
        return 2 * (size - 1) / size * 4 * count / seconds / 1e9, written
