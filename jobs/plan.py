"""What a job will cost, by arithmetic: no network is allocated and no worker started."""

import math
from typing import Any

from vitrail.jobs.driver.outlook import outlook
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Trial
from vitrail.model.training.optimizers import OPTIMIZERS
from vitrail.model.training.settings import shard_count
from vitrail.pipeline.loading.chunks import requests_per_step
from vitrail.pipeline.sampling.order import worker_slots
from vitrail.pipeline.sampling.sampler import StreamOptions

FORMAT = 1
# The pace that storage is sized for: each worker an H100 at 40% of its peak.
ASSUMED_FLOPS = 0.4 * 989e12
ASSUMED_NODE_SIZE = 8
ASSUMED_READERS = 9


def plan(job: Job, trials: dict[str, list[Trial]]) -> dict[str, Any]:
    """A stage's figures are its first trial's. After a `select`, the first candidate stands in for the winner."""
    stages, outlooks = {}, outlook(job, trials)
    options = StreamOptions(job.resources.buffer_mb, job.resources.readers or ASSUMED_READERS)
    for name, candidates in trials.items():
        distinct: dict[str, Trial] = {}
        for trial in candidates:
            distinct.setdefault(trial.label, trial)
        figures = [
            {"label": trial.label, "settings": trial.swept, **_figures(trial, options), **outlooks[name, trial.label]}
            for trial in distinct.values()
        ]
        stages[name] = {"kind": job.stages[name].kind, **_figures(candidates[0], options)}
        stages[name] |= outlooks[name, candidates[0].label]
        if candidates[0].swept:
            stages[name]["trials"] = figures
    every = [trial for stage in stages.values() for trial in stage.get("trials", [stage])]
    return {"format": FORMAT, "name": job.name, "flops": sum(trial["flops"] for trial in every), "stages": stages}


def _figures(trial: Trial, options: StreamOptions) -> dict[str, Any]:
    task, request = trial.task, trial.request
    workers = request.fewest
    figures = {
        "model": task.card.architecture.name,
        "resolution": task.card.architecture.resolution,
        "classes": task.card.architecture.classes,
        "parameters": trial.cost.parameters,
        "steps": task.steps,
        "images_seen": trial.images_seen,
        "flops": trial.flops,
        "workers": workers,
        "cpus": workers * request.cpus,
        "memory_bytes_per_worker": _memory(trial, workers),
    }
    if task.training:
        sampler = task.training.sampler
        pace = workers * ASSUMED_FLOPS / task.work.flops_done  # images a second
        mean_bytes = sum(
            share * each.index.mean_bytes for share, each in zip(sampler.shares, sampler.datasets, strict=True)
        )
        requests = requests_per_step(sampler, worker_slots(sampler.batch_size, 0, workers), options)
        figures |= {
            "batch_size": sampler.batch_size,
            "epochs": trial.images_seen / sampler.samples,
            "requests_per_step": requests,
            "requests_per_second": requests * pace / sampler.batch_size,
            "read_bytes_per_second": pace * mean_bytes * sampler.repeats.images / sampler.batch_size,
        }
    return figures


def _memory(trial: Trial, workers: int) -> int:
    """An estimate for one GPU, without the CUDA context or the allocator's slack."""
    task, cost = trial.task, trial.cost
    execution = task.execution
    shards = shard_count(execution.parallel, workers, min(workers, ASSUMED_NODE_SIZE))
    value_bytes = 2 if execution.uses_bf16(gpu=trial.request.device != "cpu") else 4
    if not task.training:
        images = execution.scoring_batch_size
        return 4 * cost.parameters // shards + images * cost.activation_bytes(value_bytes, checkpointing=True) // 2
    optimization, work = task.training.optimization, task.work
    cost, pixels = work.trained, 3 * task.training.sampler.resolution**2
    moments = OPTIMIZERS[optimization.name].state_values(cost.parameters, cost.block_matrices)
    state = (
        cost.parameters if optimization.freeze_backbone else (2 + bool(optimization.ema)) * cost.parameters + moments
    )
    state += cost.parameters * bool(task.training.keep_best)
    state += work.teacher.parameters
    held = len(worker_slots(task.training.sampler.batch_size, 0, workers))
    images = math.ceil(held / execution.passes(held))
    activations = cost.activation_bytes(value_bytes, execution.activation_checkpointing or optimization.freeze_backbone)
    # A teacher's activations are freed before the student's are made.
    activations = max(activations, work.teacher.activation_bytes(value_bytes, checkpointing=True) // 2)
    casts = 2 * cost.parameters * (value_bytes == 2)  # autocast keeps a bf16 copy of each kernel for the backward pass
    inputs = held * (pixels * (2 + 4) + 4 * task.label_classes)  # two batches as uint8, one as fp32
    return 4 * state // shards + casts + images * activations + inputs
