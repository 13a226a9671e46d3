"""The checks of a job that the driver makes by itself, before any node is asked."""

from dataclasses import dataclass, field, replace

from vitrail.cluster import storage
from vitrail.errors import Outage, RunError, UserError, counted
from vitrail.jobs.doctor import access
from vitrail.jobs.preflight.checks import Check, Finding, cause
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.trials import Trial, resolve
from vitrail.pipeline.index.reader import Index

_OUTAGE = "Check AWS_ENDPOINT_URL, and that this machine reaches the store."
_EXPECTED = (UserError, RunError, OSError)


class _Large(Exception):
    """There is so much to index or pack that it wants Ray."""


@dataclass
class Prepared:
    """A job with its trials and indexes, and the problems that the driver met in working them out."""

    job: Job
    check: Check = Check("job", "skipped", "The file is valid, but its stages are not checked without their data.")
    output_problem: str | None = None
    indexes: dict[str, Index] = field(default_factory=dict)  # of the datasets that nodes should be able to read
    data_findings: list[Finding] = field(default_factory=list)  # about the others
    trials: list[Trial] = field(default_factory=list)


def prepare(job: Job, scratch: str) -> Prepared:
    """Try the job's output, open its datasets and resolve its trials.

    A small dataset is indexed, as by `plan`. `scratch` stands in for an output that cannot be used.
    """
    prepared = Prepared(job)
    try:
        access.try_output(job.output)
    except _EXPECTED as error:
        prepared.output_problem = f"{cause(error)} {_OUTAGE}" if isinstance(error, Outage) else cause(error)
        job = replace(job, output=scratch)

    def refuse() -> None:
        raise _Large

    with storage.patience(access.STORAGE_SECONDS):
        try:
            assets = Assets(job, refuse)
            opened = [_open(name, assets, scratch, prepared) for name in _used(job)]
            if all(opened):
                prepared.trials = [trial for stage_trials in resolve(job, assets).values() for trial in stage_trials]
                prepared.check = Check("job", "ok", f"{job.name} is sound: {counted(len(job.stages), 'stage')}.")
        except Outage as error:  # each further dataset would wait as long
            prepared.data_findings.append(("failed", f"{cause(error)} {_OUTAGE}"))
        except _EXPECTED as error:
            prepared.check = Check("job", "failed", cause(error))
    return prepared


def _used(job: Job) -> list[str]:
    stages = (variant.settings for stage in job.stages.values() for variant in stage.variants)
    used = dict.fromkeys(name for stage in stages for names in stage.uses().values() for name in names)
    return [name for name in used if name in job.datasets]  # the others are stages


def _open(name: str, assets: Assets, scratch: str, prepared: Prepared) -> bool:
    """Open a dataset, note its index or its problem in `prepared`, and return whether it opened."""
    try:
        index = assets.dataset(name).index
    except Outage:
        raise
    except _Large:
        prepared.data_findings.append(("warning", f"{name} has no index yet. Run `vitrail plan`, and then this again."))
        return False
    except _EXPECTED as error:
        text = cause(error)
        prepared.data_findings.append(("failed", text if text.startswith("datasets.") else f"datasets.{name}: {text}"))
        settings = prepared.job.datasets[name]
        if any(location.startswith("s3") for location in (*settings.shards, settings.images or "")):
            prepared.data_findings.append(("failed", "Check the bucket's name, the prefix and AWS_ENDPOINT_URL."))
        return False
    if index.folder.startswith(scratch):
        prepared.data_findings.append(("skipped", f"{name}: its index belongs in the output, so no node was asked."))
    else:
        prepared.indexes[name] = index
    return True
