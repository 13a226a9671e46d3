"""Estimates a job's cost. No network is allocated and no worker is started."""

from dataclasses import asdict
from functools import partial
from typing import Any

from vitrail.jobs.driver.changed_defaults import keys_to_keep
from vitrail.jobs.driver.outlook import outlook
from vitrail.jobs.planning import scaling
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.job import Resources
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Trial
from vitrail.jobs.worker.memory import trained_parameters, training_pass, worker_bytes

FORMAT = 1


def plan(
    job: Job, assets: Assets, trials: dict[str, list[Trial]], hardware: scaling.Hardware | None = None
) -> dict[str, Any]:
    """Return each stage's sizes, cost, estimated speed and outlook, as `vitrail plan --json` prints them.

    A stage's figures are its first trial's. After a `select`, the first candidate stands in for the winner.
    """
    stages, outlooks = {}, outlook(job, assets, trials)
    hardware = hardware or scaling.Hardware()
    figures_of = partial(_figures, resources=job.resources, hardware=hardware)
    for name, candidates in trials.items():
        distinct: dict[str, Trial] = {}
        for trial in candidates:
            distinct.setdefault(trial.label, trial)
        figures = [
            {"label": trial.label, "settings": trial.swept, **figures_of(trial), **outlooks[name, trial.label]}
            for trial in distinct.values()
        ]
        stages[name] = {"kind": job.stages[name].kind, **figures_of(candidates[0])}
        stages[name] |= outlooks[name, candidates[0].label]
        if candidates[0].swept:
            stages[name]["trials"] = figures
    every = [trial for stage in stages.values() for trial in stage.get("trials", [stage])]
    flops = sum(trial["flops"] for trial in every)
    return {
        "format": FORMAT,
        "name": job.name,
        "flops": flops,
        "stages": stages,
        "keep": keys_to_keep(job, trials),
        "assumed": asdict(hardware),
    }


def _figures(trial: Trial, resources: Resources, hardware: scaling.Hardware) -> dict[str, Any]:
    request = trial.request
    workers = request.fewest
    task = scaling.on_assumed_gpus(trial.task, workers, hardware, request.device != "cpu")
    figures: dict[str, Any] = {
        "model": task.card.architecture.name,
        "resolution": task.card.architecture.resolution,
        "classes": task.card.architecture.classes,
        "parameters": trial.parameters,
        "steps": task.steps,
        "images_seen": trial.images_seen,
        "flops": trial.flops,
        "awaits": list(trial.awaits),
        "workers": workers,
        "cpus": workers * request.cpus,
        "memory_bytes_per_worker": worker_bytes(
            task, workers, min(workers, hardware.gpus_per_node), request.device != "cpu"
        ),
    }
    if task.training:
        sampler = task.training.sampler
        estimate = scaling.estimate(task, workers, resources, hardware)
        pace = estimate.without("storage")  # images a second that storage must serve
        requests = scaling.requests(sampler, workers, resources, hardware)
        figures |= {
            "trained_parameters": trained_parameters(task),
            "batch_size": sampler.batch_size,
            "micro_batch_size": training_pass(task, workers)[0],
            "epochs": trial.images_seen / sampler.samples,
            "requests_per_step": requests,
            "requests_per_second": requests * pace / sampler.batch_size,
            "read_bytes_per_second": pace * scaling.read_bytes(sampler),
            "estimate": asdict(estimate),
        }
    return figures
