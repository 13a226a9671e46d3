"""CUDA code on a machine with no GPU: tensors that have a device, a dtype and a shape, but no values.

    def peak(architecture):  # at the top of a module, so that it can be sent to the other process
        with fake_cuda.world() as world:
            replica = load_replica(architecture, [], Execution(compile=False), world)
            ...

    def test_it(on_fake_cuda):
        assert on_fake_cuda(peak, describe("ViT-B/16")) < 10**10

Autocast, the backward pass and fused optimisers take CUDA's branches, and reading a value back raises. Kernels,
streams, pinned memory and NCCL do not run.
"""

import contextlib
import ctypes
import multiprocessing
import os
import subprocess
import tempfile
import traceback
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import torch
import torch.distributed as dist
import torch.utils._triton
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.distributed import device_mesh
from torch.nn.parallel import DistributedDataParallel
from torch.testing._internal.distributed.fake_pg import FakeStore

from vitrail.model.training import building
from vitrail.model.training.distributed import Distributed
from vitrail.pipeline.loading import transfer


@contextlib.contextmanager
def process():
    """Yields `call(function, *arguments, **named)`. All calls run in one other process, where `world` works."""
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        library, source = f"{folder}/libcuda.so.1", Path(__file__).with_suffix(".c")
        subprocess.run(["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", library, source], check=True)
        pool = stack.enter_context(ProcessPoolExecutor(1, multiprocessing.get_context("spawn")))
        before = dict(os.environ)
        os.environ.update(LD_PRELOAD=library, CUDA_VISIBLE_DEVICES="")
        try:
            started = pool.submit(_pretend, library)
        finally:
            os.environ.clear()
            os.environ.update(before)
        started.result()
        yield lambda function, *arguments, **named: pool.submit(_call, function, arguments, named).result()


@contextlib.contextmanager
def world(size=1, node_size=8, device="cuda:0"):
    """Worker 0 of `size`. The others are fake, and on CUDA so is every tensor that is made in this block."""
    joined = Distributed.join(FakeStore(), 0, size, torch.device(device), min(size, node_size))
    try:
        with contextlib.nullcontext() if device == "cpu" else FakeTensorMode(allow_non_fake_inputs=True):
            yield joined
    finally:
        dist.destroy_process_group()


def _call(function, arguments, named):
    try:
        return function(*arguments, **named)
    except Exception:  # many of torch's cannot be pickled
        raise RuntimeError(traceback.format_exc()) from None


def _pretend(library):
    del os.environ["LD_PRELOAD"]
    torch.set_num_threads(1)
    torch._C._ensureCUDADeviceGuardSet()
    ctypes.c_int.in_dll(ctypes.CDLL(library), "count").value = 8  # as many as that guard has
    torch.autograd.set_multithreading_enabled(False)
    torch.backends.cudnn.enabled = False
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.is_initialized = lambda: True
    torch.cuda.get_device_capability = lambda *_: (9, 0)
    torch.cuda.default_generators = (torch.Generator(),)
    torch.cuda.set_rng_state = lambda *_: None
    torch.library.impl("aten::_fused_sgd_", "Meta", lambda *_, **__: None)
    torch.utils._triton.has_triton_package = lambda: False
    torch.cuda.set_device = lambda _: None
    torch.cuda.current_device = lambda: 0
    torch.nn.Module._apply = _replace_tensors
    torch.nn.functional.scaled_dot_product_attention = _attention
    building.build = _with_values(building.build)  # someone else's network is tried out on the CPU as it is built
    device_mesh.init_device_mesh = _with_values(device_mesh.init_device_mesh)
    transfer.send_joined = _send
    torch.cuda.Stream = torch.cuda.Event = torch.cuda.current_stream = torch.cuda.CUDAGraph = Idle
    torch.cuda.stream = torch.cuda.graph = lambda *_, **__: contextlib.nullcontext()
    dist.Reducer._rebuild_buckets = lambda _: False  # once, after the first step, it reads rank 0's order of gradients
    DistributedDataParallel.__init__ = _hooked(DistributedDataParallel.__init__)

    start, new_group = dist.init_process_group, dist.new_group
    dist.init_process_group = lambda _, store, rank, world_size, **__: start(
        "fake", None, None, world_size, rank, store
    )
    dist.new_group = lambda *given, backend=None, **named: new_group(*given, **named)


def _with_values(function):
    def call(*arguments, **named):
        with unset_fake_temporarily():
            return function(*arguments, **named)

    return call


class Idle:
    """A stream, an event or a graph."""

    def __init__(self, *_, **__):
        pass

    wait_stream = wait_event = record = replay = __init__

    def record_event(self):
        return self


def _hooked(initialise):
    """DDP wants a tensor back from each all-reduce, and one of fake tensors gives none."""

    def all_reduce(_, bucket):
        dist.all_reduce(bucket.buffer(), async_op=True)
        done = torch.futures.Future()
        done.set_result(bucket.buffer())
        return done

    def call(self, *arguments, **named):
        initialise(self, *arguments, **named)
        self.register_comm_hook(None, all_reduce)

    return call


def _send(pieces, device, really=transfer.send_joined):
    if device.type == "cpu":
        return really(pieces, device)
    shape, dtype = (sum(map(len, pieces)), *pieces[0].shape[1:]), getattr(torch, pieces[0].dtype.name)
    return torch.empty(shape, dtype=dtype, device=device)


def _replace_tensors(network, convert, recurse=True):
    """For `to` and `to_empty`, which swap a fake parameter's insides with the new one's and fail."""
    made = {}
    for module in network.modules():
        for tensors in (module._parameters, module._buffers):
            for name, old in tensors.items():
                if old is not None and old not in made:
                    with torch.no_grad():
                        new = convert(old)
                    is_parameter = tensors is module._parameters and new is not old
                    made[old] = torch.nn.Parameter(new, old.requires_grad) if is_parameter else new
                tensors[name] = made.get(old)
    return network


def _attention(query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False):
    """torch asks the card which kernel to take. These are the two that keep no matrix of scores."""
    if not query.is_cuda:
        return torch._C._nn.scaled_dot_product_attention(
            query, key, value, attn_mask, dropout_p, is_causal, scale=scale
        )
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else query.dtype
    inputs, aten = [each.to(dtype) for each in (query, key, value)], torch.ops.aten
    if attn_mask is None and dtype != torch.float32:
        return aten._scaled_dot_product_flash_attention(*inputs, dropout_p, is_causal, scale=scale)[0]
    bias = None if attn_mask is None else attn_mask.to(dtype).expand(*query.shape[:-1], key.shape[-2])
    return aten._scaled_dot_product_efficient_attention(*inputs, bias, True, dropout_p, is_causal, scale=scale)[0]
