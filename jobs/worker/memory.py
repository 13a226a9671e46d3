"""Estimates the peak memory of a task's tensors on one device, and finds the micro-batches that fit."""

import bisect
import math
from typing import Any

from vitrail.jobs.task import Task, Training
from vitrail.model.cost import coupled_loss_bytes, text_parameters
from vitrail.model.cost.footprint import Cost, Precision, inference_bytes, training_bytes
from vitrail.model.families import sizes as network_sizes
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import shard_count
from vitrail.pipeline.sampling.order import worker_slots

_ALLOWANCE = 1.02  # for the small tensors that nothing counts, and the rounding of allocations

# Bytes for each value of a worker's images.
_INPUT = 6  # this batch and the next as uint8, and this one as fp32
_AUGMENTING = 5  # more while the next is made: its uint8 planes, and the result
_MIXING = 5  # more again for mixup's partners, or for a blur
_SHARDED_COPIES = 5  # of a block: gathered, the next one arriving, its gradients, and two reductions' inputs


def usable_gpu_bytes(total: int) -> int:
    """Return what a card of this size has for tensors, after CUDA's context, workspaces and the allocator's gaps."""
    return int(0.9 * total) - 2**30


def training_pass(task: Task, workers: int) -> tuple[int, int]:
    """Return the most images in a training pass on any worker, and the passes that each worker makes in a step."""
    assert task.training
    worker_images = len(worker_slots(task.training.sampler.batch_size, 0, workers))  # no worker has more than the first
    passes = task.execution.passes(worker_images)
    return math.ceil(worker_images / passes), passes


def scoring_pass(task: Task, workers: int) -> int:
    """Return the most images in a pass of inference on any worker."""
    largest_share = math.ceil(max(dataset.samples for dataset in task.datasets) / workers)
    return min(task.execution.scoring_batch_size, largest_share + largest_share % 2)


def with_micro_batches(task: Task, workers: int, node_size: int, capacity: int, gpu: bool = True) -> Task:
    """Return the task with `micro_batch_size: auto` settled: the largest passes that take at most `capacity` bytes.

    Limits that the task has already are never raised. If nothing fits by the estimate, the passes are as small as is
    of any use, since the estimate may be too high.
    """
    if task.execution.micro_batch_size or worker_bytes(task, workers, node_size, gpu) <= capacity:
        return task
    sizes = {"scoring_limit": scoring_pass(task, workers)}
    if task.training and not task.training.needs_whole_batch:
        sizes["training_limit"], _ = training_pass(task, workers)
    task = task.with_execution(**dict.fromkeys(sizes, 1))
    allowed = max(capacity, worker_bytes(task, workers, node_size, gpu))
    for key, largest in sizes.items():

        def needed(size: int, task: Task = task, key: str = key) -> int:
            return worker_bytes(task.with_execution(**{key: size}), workers, node_size, gpu)

        largest_that_fits = bisect.bisect_right(range(1, largest + 1), allowed, key=needed)
        task = task.with_execution(**{key: max(1, largest_that_fits)})
    return task


def what_would_fit(task: Task, workers: int, node_size: int, capacity: int, gpu: bool = True) -> str:
    """Return a sentence on the least change that lets a task run, for one that does not fit in its smallest passes."""
    sizes = {"micro_batch_size": None, "scoring_limit": 1}
    if task.training and not task.training.needs_whole_batch:
        sizes["training_limit"] = 1
    smallest = task.with_execution(**sizes)
    needed = worker_bytes(smallest, workers, node_size, gpu)
    estimate = f"By the estimate it needs {needed / 2**30:,.1f} GiB, and a device has {capacity / 2**30:,.1f} for it"
    if needed <= capacity:
        return (
            f"{estimate}, so see what else is using the memory. Otherwise try `activation_checkpointing: true`, or "
            "`parallel: fsdp` on more workers."
        )
    recompute = {"activation_checkpointing": True, "cuda_graphs": False} if task.training else {}
    changes: list[dict[str, Any]] = [{}, recompute, {"parallel": "fsdp"}, recompute | {"parallel": "fsdp"}]
    for count in (workers * 2**doublings for doublings in range(11)):
        for change in changes:
            changed = smallest.with_execution(**change)
            if worker_bytes(changed, count, node_size, gpu) <= capacity:
                new = {key: value for key, value in change.items() if getattr(task.execution, key) != value}
                settings = new | ({"workers": count} if count > workers else {})
                listed = " and ".join(f"`{key}: {str(value).lower()}`" for key, value in settings.items())
                return f"{estimate}. It would fit with {listed}."
    return f"{estimate}, on any number of workers. Use a lower resolution, a smaller network or larger devices."


def worker_bytes(task: Task, workers: int, node_size: int, gpu: bool = True) -> int:
    """Return the greater of an uncompiled training step's peak and scoring's, and a little more."""
    return math.ceil(_ALLOWANCE * _counted_bytes(task, workers, node_size, gpu))


def trained_parameters(task: Task) -> int:
    """Return how many parameters a task trains."""
    assert task.training
    if task.training.optimization.freeze_backbone:
        return (network_sizes(task.card.architecture).features + 1) * task.card.architecture.classes
    return task.work.trained.parameters - task.work.fixed_parameters


def _counted_bytes(task: Task, workers: int, node_size: int, gpu: bool) -> int:
    execution, training = task.execution, task.training
    precision: Precision = "fp32"
    if execution.uses_bf16(gpu):
        precision = "bf16_residual" if execution.bf16_residual else "bf16"
    shards = shard_count(execution.parallel, workers, node_size)
    scoring = _scoring_bytes(task, workers, precision)
    if not training:
        gathered = 0 if execution.parallel == "ddp" else _gathered_bytes(task.inference_cost, trains=False)
        parameters = task.inference_cost.parameters + text_parameters(task.card)
        return 4 * parameters // shards + gathered + scoring

    worker_images = len(worker_slots(training.sampler.batch_size, 0, workers))
    values = worker_images * training.sampler.spec.pixel_bytes
    targets = 4 * worker_images * task.label_classes
    resident = _state_bytes(task, training, workers, shards) + values * _INPUT + targets
    step = _step_bytes(task, training, workers, shards, precision)
    between_steps = max(values * _augmenting(training) + 4 * targets, scoring)
    if execution.replays(gpu):  # a graph keeps its memory between steps, and a copy of its inputs
        return resident + step + 4 * values + targets + between_steps
    return resident + max(step, between_steps)


def _state_bytes(task: Task, training: Training, workers: int, shards: int) -> int:
    """Return what the weights and the optimiser hold from step to step."""
    work, optimization, trained = task.work, training.optimization, trained_parameters(task)
    matrices = 0 if optimization.freeze_backbone else work.trained.block_matrices
    values, averages = work.trained.parameters + work.frozen.parameters, training.objective.averaged_backbone
    values += OPTIMIZERS[optimization.name].state_values(trained, matrices)
    if training.keep_best:
        held_still = 0 if training.sampler.spec.tokenizer is None else work.frozen.parameters  # a tower is saved too
        values += network_sizes(task.card.architecture).parameters if averages else work.trained.parameters + held_still
        values -= work.fixed_parameters
    if training.objective.watches_features:  # the last good weights
        values += network_sizes(task.card.architecture).parameters
    if optimization.ema:
        values += trained
    if task.execution.parallel == "ddp":
        buckets = trained if workers > 1 else 0
        return 4 * (values + buckets)
    return (
        4 * values // shards + _gathered_bytes(work.trained, trains=True) + _gathered_bytes(work.frozen, trains=False)
    )


def _step_bytes(task: Task, training: Training, workers: int, shards: int, precision: Precision) -> int:
    """Return the peak of a step's passes."""
    execution, work, trained = task.execution, task.work, trained_parameters(task)
    images, passes = training_pass(task, workers)
    batch_size = training.sampler.batch_size
    if training.optimization.freeze_backbone:
        student = inference_bytes(work.trained.segments, images, precision, trainable=False) + 6 * trained
    else:
        # Gradients pile up in the backward pass, unless they go into DDP's buckets or an earlier pass has left them.
        piling = 4 / shards if passes == 1 and (workers == 1 or execution.parallel != "ddp") else 0
        piling *= trained / work.trained.parameters
        student = training_bytes(work.trained.segments, images, precision, execution.activation_checkpointing, piling)
    if training.objective.coupled:  # its loss comes between the last pass's two halves
        loss = coupled_loss_bytes(task.setup, len(worker_slots(batch_size, 0, workers)), batch_size)
        kept = images * work.trained.kept_bytes(precision, execution.activation_checkpointing)
        student = max(student, kept + sum(part.kernels[precision] for part in work.trained.segments) + loss)
    frozen = inference_bytes(work.frozen.segments, images, precision, trainable=False)
    earlier_gradients = 4 * trained // shards if passes > 1 else 0
    return max(student, frozen) + earlier_gradients


def _augmenting(training: Training) -> int:
    """Return the extra bytes for each value of a batch while it is augmented."""
    views = training.sampler.spec.views.values()
    mixes = any(view.transforms.mixup or view.transforms.three_augment or view.transforms.blur for view in views)
    return _AUGMENTING + _MIXING if mixes else _AUGMENTING


def _scoring_bytes(task: Task, workers: int, precision: Precision) -> int:
    """Return the peak of the task's most demanding scoring."""
    architecture, peak = task.card.architecture, 0
    trainable = bool(task.training and not task.training.optimization.freeze_backbone)
    for scoring in task.scorings:
        samples = max(dataset.samples for dataset in (*scoring.queries, scoring.support) if dataset)
        images = min(task.execution.scoring_batch_size, math.ceil(samples / workers))
        images += images % 2
        values = images * 3 * math.prod(architecture.size)
        forward_bytes = inference_bytes(task.inference_cost.segments, images, precision, trainable)
        scorer_bytes = scoring.device_bytes(network_sizes(architecture).features, images, workers)
        peak = max(peak, values * _INPUT + max(forward_bytes, values * _AUGMENTING) + scorer_bytes)
    return peak


def _gathered_bytes(network: Cost, trains: bool) -> int:
    """Return the bytes that FSDP holds unsharded: copies of the largest block and of all that is in no block."""
    largest = max((part.parameters for part in network.segments if part.inputs), default=0)
    rest = sum(part.parameters for part in network.segments if not part.inputs)
    return 4 * (_SHARDED_COPIES * largest + 2 * rest if trains else 3 * largest + 2 * rest)
