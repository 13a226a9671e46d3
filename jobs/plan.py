"""What a job will cost, by arithmetic: no network is allocated and no worker started."""

from typing import Any

from vitrail.jobs.driver.outlook import outlook
from vitrail.jobs.memory import worker_bytes
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Trial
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
        "memory_bytes_per_worker": worker_bytes(
            task, workers, min(workers, ASSUMED_NODE_SIZE), request.device != "cpu"
        ),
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
