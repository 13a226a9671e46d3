"""How fast a training stage would run on GPUs, and what would bound it. Arithmetic: no GPU has checked it.

Decoding, storage, the network, the host and the GPU work at the same time, so a step lasts as long as the slowest.
"""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from vitrail.errors import UserError, nearest
from vitrail.jobs.settings.job import Resources
from vitrail.jobs.task import Task
from vitrail.jobs.worker import memory
from vitrail.model.cost.footprint import Precision
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import shard_count
from vitrail.pipeline.loading.chunks import requests_per_step
from vitrail.pipeline.loading.ranges import is_remote
from vitrail.pipeline.loading.whole_shards import shards_of, worth_fetching
from vitrail.pipeline.sampling.order import worker_slots
from vitrail.pipeline.sampling.sampler import StreamOptions, TrainSampler

# A core's seconds in the stream: for each crop, each stored byte and each pixel put out. They are fitted to its three
# rates in docs/sizing.md.
CROP_SECONDS, BYTE_SECONDS, PIXEL_SECONDS = 145e-6, 30e-9, 20.3e-9
# The host's other times, as multiples of a block's: FSDP's for each block, RandAugment's, and the rest of a step.
HOST_SHARDING, HOST_RANDAUGMENT, HOST_REST = 11 / 3, 3, 4 / 3
ACTIVATION_MOVES = 4  # a kept value is written and read forward; backward it is read, and its gradient written
AUGMENTATION_BYTES = 22  # moved for each value of an image
FP32_SLOWDOWN = 11  # with no tensor cores
BUCKET_BYTES = 25 * 2**20  # DDP reduces so many bytes of gradients at a time


@dataclass(frozen=True)
class Hardware:
    """The assumed cluster: nodes of eight H100s with RDMA between them. docs/sizing.md has each figure's origin."""

    tflops: float = 550  # a GPU's sustained rate for bf16 products
    memory_gb_s: float = 2700  # a GPU's
    gpu_gib: float = 80  # its size
    gpus_per_node: int = 8
    cores_per_gpu: float = 22  # one is the worker's, and the rest decode
    core_speed: float = 1  # at decoding, relative to the measured stream's
    block_ms: float = 1.5  # the host's time to launch one block, forward and backward
    nvlink_gb_s: float = 350  # bus bandwidth within a node
    network_gb_s: float = 300  # bus bandwidth between nodes
    hop_us: float = 5  # from one GPU to the next in a collective
    storage_gb_s: float = 5  # to one node
    requests_s: float = 5500  # that an object store serves for one prefix
    cache_gb: float = 3800  # of a node's disk, for whole shards
    fetch_gb_s: float = 0.3  # at which each worker fetches those in the background

    def assuming(self, assignments: Sequence[str]) -> Self:
        """Return a copy with the figures that are given as `name=number`."""
        names = [field.name for field in dataclasses.fields(self)]
        for assignment in assignments:
            name, _, text = assignment.partition("=")
            if name not in names:
                raise UserError(f"--assume: there is no figure `{name}`. {nearest(name, names)}")
            whole = name == "gpus_per_node"
            try:
                value = int(text) if whole else float(text)
            except ValueError:
                value = 0
            if not 1e-6 <= value <= 1e9:
                kind = "whole number" if whole else "number"
                raise UserError(f"--assume {assignment}: give a {kind} above 0 and up to 1e9.")
            self = dataclasses.replace(self, **{name: value})  # type: ignore[arg-type]
        return self


@dataclass(frozen=True)
class Cached:
    """A stage's speed once each node's disk holds its remote shards."""

    images_per_second: float
    bound: str
    ceilings: dict[str, float]
    from_step: int  # the first that makes no requests


@dataclass(frozen=True)
class Estimate:
    """A training stage's estimated speed in its first epoch, and the part of the system that bounds it."""

    images_per_second: float
    bound: str  # the lowest of `ceilings`
    ceilings: dict[str, float]  # images a second, if nothing else were slower. A part that sets no limit is left out
    seconds: float  # for all the steps
    decode_cores: float  # in all, to decode as fast as the workers would train
    later_epochs: Cached | None  # unless they are like the first

    def without(self, *parts: str) -> float:
        """Return the images a second that training would reach if these parts kept up."""
        return min(rate for part, rate in self.ceilings.items() if part not in parts)


def on_assumed_gpus(task: Task, workers: int, hardware: Hardware, gpu: bool = True) -> Task:
    """Return the task with the micro-batches that `micro_batch_size: auto` would start from on such cards."""
    capacity = memory.usable_gpu_bytes(int(hardware.gpu_gib * 2**30))
    return memory.with_micro_batches(task, workers, min(workers, hardware.gpus_per_node), capacity, gpu)


def estimate(task: Task, workers: int, resources: Resources, hardware: Hardware) -> Estimate:
    """Return the speed of a training task on so many GPUs, and what bounds it."""
    task = on_assumed_gpus(task, workers, hardware)
    assert task.training
    sampler = task.training.sampler
    worker_images = len(worker_slots(sampler.batch_size, 0, workers))  # no worker has more
    passes, node_size = task.execution.passes(worker_images), min(workers, hardware.gpus_per_node)
    shards = shard_count(task.execution.parallel, workers, node_size)
    cores = max(1, max(hardware.cores_per_gpu, resources.cpus_per_worker) - 1)
    core_seconds = decode_seconds(sampler) / hardware.core_speed
    computing = worker_images * _image_seconds(task, passes, hardware)
    update = _update_bytes(task) / shards / (hardware.memory_gb_s * 1e9)
    seconds = {"gpu": computing + update, "host": _host_seconds(task, passes, hardware)}  # of a step
    if workers > 1:
        # DDP has no gradient to send until the last pass turns back, two thirds of a pass before its end.
        before_sending = computing * (1 - 2 / 3 / passes) if shards == 1 else 0
        seconds["network"] = before_sending + _network_seconds(task, workers, shards, passes, hardware) + update
    if resources.decode_nodes:  # as many as it takes; their pixels come in as stored bytes otherwise do
        seconds["decoding"] = node_size * worker_images * sampler.spec.pixel_bytes / (hardware.storage_gb_s * 1e9)
    else:
        seconds["decoding"] = worker_images * core_seconds / min(cores, resources.readers or cores)
        seconds["storage"] = node_size * worker_images * read_bytes(sampler) / (hardware.storage_gb_s * 1e9)
    from_disk = _ceilings(sampler, seconds)
    if any(is_remote(dataset.index) for dataset in sampler.datasets):
        request_seconds = requests(sampler, workers, resources, hardware) / hardware.requests_s
        seconds["storage"] = max(seconds.get("storage", 0), request_seconds)
    ceilings = _ceilings(sampler, seconds)
    bound = _lowest(ceilings)
    total_seconds, later = task.steps * seconds[bound], None
    cold_steps = task.steps if resources.decode_nodes else _cold_steps(task, workers, seconds[bound], hardware)
    if cold_steps < task.steps:
        later = Cached(min(from_disk.values()), _lowest(from_disk), from_disk, cold_steps + 1)
        warm_images = (task.steps - cold_steps) * sampler.batch_size
        total_seconds = cold_steps * seconds[bound] + warm_images / later.images_per_second
    training_rate = min(rate for part, rate in ceilings.items() if part not in ("decoding", "storage"))
    return Estimate(ceilings[bound], bound, ceilings, total_seconds, training_rate * core_seconds, later)


def _ceilings(sampler: TrainSampler, step_seconds: dict[str, float]) -> dict[str, float]:
    return {part: sampler.batch_size / seconds for part, seconds in step_seconds.items() if seconds}


def _lowest(ceilings: dict[str, float]) -> str:
    return min(ceilings, key=lambda part: ceilings[part])


def _cold_steps(task: Task, workers: int, step_seconds: float, hardware: Hardware) -> int:
    """Return how many steps pass before each node has fetched the remote shards whole: all, if it never does."""
    assert task.training
    sampler, node_size = task.training.sampler, min(workers, hardware.gpus_per_node)
    fetched = worth_fetching(sampler, task.steps, node_size / workers)
    size = sum(size for _, size in shards_of(fetched))
    remote = [dataset for dataset in sampler.datasets if is_remote(dataset.index)]
    if not fetched or len(fetched) < len(remote) or size > hardware.cache_gb * 1e9:
        return task.steps
    epoch_steps = math.ceil(sampler.samples / sampler.repeats.images)
    if node_size == workers:  # a lone node reads every sample in the first epoch
        return epoch_steps
    seconds = size / (min(node_size * hardware.fetch_gb_s, hardware.storage_gb_s) * 1e9)
    return max(epoch_steps, math.ceil(seconds / step_seconds))


def read_bytes(sampler: TrainSampler) -> float:
    """Return the mean stored bytes that are read for each image of a batch."""
    mean = sum(
        share * dataset.index.mean_bytes for share, dataset in zip(sampler.shares, sampler.datasets, strict=True)
    )
    return mean * sampler.repeats.images / sampler.batch_size


def requests(sampler: TrainSampler, workers: int, resources: Resources, hardware: Hardware) -> float:
    """Return the number of range reads for one global batch."""
    readers = resources.readers or math.ceil(max(hardware.cores_per_gpu, resources.cpus_per_worker))
    options = StreamOptions(resources.buffer_mb, readers)
    return requests_per_step(sampler, worker_slots(sampler.batch_size, 0, workers), options)


def decode_seconds(sampler: TrainSampler) -> float:
    """Return one core's seconds of decoding for each image of a batch."""
    return (
        CROP_SECONDS * sampler.spec.crops
        + BYTE_SECONDS * read_bytes(sampler)
        + PIXEL_SECONDS * sampler.spec.pixel_bytes / 3
    )


def _forwards(task: Task, passes: int) -> float:
    """Return the work of training on an image, in forward passes. A backward pass costs as much as two."""
    assert task.training
    if task.training.optimization.freeze_backbone:
        return 1
    recomputed = 1 if task.execution.activation_checkpointing else 0
    run_twice = (passes - 1) / passes if task.training.objective.coupled else 0
    return 3 + recomputed + run_twice


def _image_seconds(task: Task, passes: int, hardware: Hardware) -> float:
    """Products go at the GPU's arithmetic rate, and all that lies between them at its memory's."""
    assert task.training
    work, execution = task.work, task.execution
    bf16 = execution.uses_bf16(gpu=True)
    precision: Precision = "fp32" if not bf16 else "bf16_residual" if execution.bf16_residual else "bf16"
    forwards = _forwards(task, passes)
    flops = 2 * (forwards * work.trained.macs + work.frozen.macs)
    activation_bytes = forwards * work.trained.kept_bytes(precision) + work.frozen.kept_bytes(precision)
    moved = activation_bytes * ACTIVATION_MOVES / 3 + AUGMENTATION_BYTES * task.training.sampler.spec.pixel_bytes
    return flops * (1 if bf16 else FP32_SLOWDOWN) / (hardware.tflops * 1e12) + moved / (hardware.memory_gb_s * 1e9)


def _update_bytes(task: Task) -> int:
    """Return the bytes that an update moves, in reading and writing weights, gradients, optimiser state and EMA.

    The gradients are written too, by clipping.
    """
    assert task.training
    optimization, parameters = task.training.optimization, memory.trained_parameters(task)
    matrices = min(parameters, task.work.trained.block_matrices)
    state = OPTIMIZERS[optimization.name].state_values(parameters, matrices)
    copies = 3 if optimization.ema else 2
    return 8 * (copies * parameters + state)


def _host_seconds(task: Task, passes: int, hardware: Hardware) -> float:
    assert task.training
    work, execution = task.work, task.execution
    forwards = _forwards(task, passes)
    blocks = (forwards * work.trained.blocks + work.frozen.blocks) / 3
    if execution.replays(gpu=True):
        blocks = 0
    elif execution.parallel != "ddp":
        blocks *= 1 + HOST_SHARDING
    views = task.training.sampler.spec.views.values()
    rest = HOST_REST + HOST_RANDAUGMENT * sum(1 for view in views if view.transforms.randaugment)
    return (passes * blocks + rest) * hardware.block_ms / 1e3


def traffic(task: Task, workers: int, shards: int, passes: int) -> tuple[float, float]:
    """Return the bytes that a GPU sends in a step: within its copy of the network, and to the other copies.

    To gather or scatter S bytes among n, each sends S (n - 1) / n. An all-reduce is one of each.
    """
    work, gradients, copies = task.work, 4 * memory.trained_parameters(task), workers // shards
    # In each pass, weights are gathered forward and again backward, and gradients are scattered.
    gathered = (2 if task.execution.bf16_gather else 4) * (2 * work.trained.parameters + work.frozen.parameters)
    return passes * (gathered + gradients) * (shards - 1) / shards, 2 * gradients / shards * (copies - 1) / copies


def _network_seconds(task: Task, workers: int, shards: int, passes: int, hardware: Hardware) -> float:
    def rate(spanned: int) -> float:
        return 1e9 * min(hardware.nvlink_gb_s, hardware.network_gb_s if spanned > hardware.gpus_per_node else math.inf)

    within, between = traffic(task, workers, shards, passes)
    blocks = task.work.trained.blocks + 1  # and what is in none
    reductions = math.ceil(4 * memory.trained_parameters(task) / BUCKET_BYTES) if shards == 1 else blocks
    hops = 3 * passes * blocks * (shards - 1) + 2 * reductions * math.log2(workers // shards)  # rings, and trees
    # Each shard has an all-reduce of its own, and they share the node's link.
    return within / rate(shards) + shards * between / rate(workers) + hops * hardware.hop_us / 1e6
