"""The top level of a job file."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vitrail.cluster.resources import Request
from vitrail.job_keys import Amount, Before, Count, Filled, Name, Positive, Text, Whole, short_for
from vitrail.jobs.stages.stage import WorkerCount
from vitrail.pipeline.sampling.sampler import StreamOptions
from vitrail.pipeline.settings import DatasetSettings

FORMAT = 1


@dataclass(frozen=True)
class Tracking:
    """A job's `tracking` section: the MLflow store and experiment that its runs are copied to."""

    uri: str | None = None
    experiment: Text = "vitrail"


@dataclass(frozen=True)
class Resources:
    """A job's `resources` section: what each worker asks of the cluster."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    accelerator: str | None = None
    cpus_per_worker: Positive = Request.cpus
    decode_nodes: dict[str, str] | None = None
    readers: Count | None = None
    buffer_mb: Count = StreamOptions.buffer_mb
    wait_minutes: Amount = Request.wait_minutes


@dataclass(frozen=True, kw_only=True)
class JobSettings:
    """The top-level keys of a job file, as they are written."""

    format: Count = FORMAT
    name: Name
    output: Annotated[str, Before(lambda location: "" if location is None else location)] = ""  # runs/<name>
    seed: Whole = 0
    workers: WorkerCount = None
    max_restarts: Whole = 3
    stall_seconds: Positive = 300.0
    resources: Resources = Resources()
    tracking: Tracking = Tracking()
    datasets: dict[Name, Annotated[DatasetSettings, short_for("shards")]]
    stages: Annotated[dict[Name, dict[str, Any]], Filled]  # checked for each trial: a sweep may supply their keys
