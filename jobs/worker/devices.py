"""Settles a task's `auto` settings for the workers' devices: the precision, compilation and the micro-batch size."""

import functools
import importlib.util
import logging
import math
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

from vitrail.errors import UserError, counted
from vitrail.jobs.preflight.facts import compiler_lacks
from vitrail.jobs.task import Task
from vitrail.jobs.worker import memory
from vitrail.jobs.worker.context import WorkerContext
from vitrail.model.training import cards

HOST_SHARE = 0.5  # of a node's memory, for its CPU workers' tensors. The rest is for Ray, the readers and the system
_CONTAINER_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"


@dataclass(frozen=True)
class Device:
    """The memory and abilities of one worker's GPU, or of its share of the CPUs."""

    name: str
    usable_bytes: int  # from its size and not from what is free, so that a resumed run cuts its batches alike
    has_bf16: bool = False
    compile_obstacle: str | None = None  # why `torch.compile` cannot work here


def describe_device(context: WorkerContext) -> Device:
    """Return the facts of this worker's device."""
    device = context.world.device
    if device.type != "cuda":
        neighbours = context.world.node_size * context.groups
        return Device("CPU", int(HOST_SHARE * _host_bytes() / neighbours))
    gpu = torch.cuda.get_device_properties(device)
    capability, obstacle = (gpu.major, gpu.minor), None
    if capability < cards.OLDEST_FOR_TRITON:
        obstacle = f"Triton does not support the {gpu.name}"
    elif not importlib.util.find_spec("triton"):
        obstacle = "Triton is not installed"
    elif lacks := compiler_lacks():
        obstacle = f"a node lacks {' and '.join(lacks)} (install gcc and python3-dev)"
    return Device(gpu.name, memory.usable_gpu_bytes(gpu.total_memory), capability >= cards.NATIVE_BF16, obstacle)


def check_card(device: torch.device) -> None:
    """Refuse a card that this build of torch has no kernels for."""
    capability, architectures = torch.cuda.get_device_capability(device), torch.cuda.get_arch_list()
    if not cards.has_kernels_for(capability, architectures):
        name = torch.cuda.get_device_name(device)
        raise UserError(cards.explain_missing_kernels(name, capability, torch.__version__, architectures))


def fit_to_devices(task: Task, context: WorkerContext) -> tuple[Task, int]:
    """Return the task with no setting left on `auto`, and the bytes that the smallest device has for tensors.

    Every worker must call this. They all get the same answer, which suits the least able of their devices.
    """
    world, execution = context.world, task.execution
    devices = world.all_gather(describe_device(context))
    on_gpu = world.device.type == "cuda"
    capacity = min(device.usable_bytes for device in devices)

    def say(message: str) -> None:
        if world.is_main:
            context.reporter.say(logging.INFO, message)

    without_bf16 = [device.name for device in devices if not device.has_bf16]
    if on_gpu and execution.precision == "auto" and without_bf16:
        say(f"Computing in fp32, since the {without_bf16[0]} has no bf16.")
        task = task.with_execution(precision="fp32", bf16_residual=False, bf16_gather=False)

    obstacles = [device.compile_obstacle for device in devices if device.compile_obstacle]
    if obstacles and execution.compile:
        raise UserError(f"`compile: true` cannot be honoured: {obstacles[0]}. Leave it out, to run without compiling.")
    if obstacles and execution.compile is None:
        say(f"Not compiling, which is slower: {obstacles[0]}.")
        task = task.with_execution(compile=False)

    task = memory.with_micro_batches(task, world.size, world.node_size, capacity, on_gpu)
    if task.training and execution.micro_batch_size is None:
        size, passes = memory.training_pass(task, world.size)
        if on_gpu or passes > 1:
            say(f"micro_batch_size is {size}: {counted(passes, 'pass')} a step on each worker.")
    return task, capacity


@contextmanager
def deterministic_kernels() -> Iterator[None]:
    """Within this block, torch uses only kernels that repeat bit for bit, and raises where it has none."""
    was_on, was_benchmarking = torch.are_deterministic_algorithms_enabled(), torch.backends.cudnn.benchmark
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    torch.backends.cudnn.benchmark = False  # which kernel wins a timing varies from run to run
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on)
        torch.backends.cudnn.benchmark = was_benchmarking


@functools.cache
def _host_bytes() -> float:
    """Return the machine's memory, or the container's limit if that is less."""
    limits = [Path(file).read_text().strip() for file in _CONTAINER_LIMITS if os.access(file, os.R_OK)]
    container = min((int(limit) for limit in limits if limit.isdecimal()), default=math.inf)
    return min(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), container)
