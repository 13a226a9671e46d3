"""The kinds of probe: scores of a network's features that a stage takes while it trains."""

from dataclasses import dataclass
from typing import Annotated, Any

from vitrail.errors import UserError
from vitrail.job_keys import Before, ByKind, Count
from vitrail.jobs.stages.fewshot import Shots
from vitrail.jobs.stages.knn import Neighbours
from vitrail.jobs.stages.stage import JobParts
from vitrail.jobs.stages.zeroshot import Prompted
from vitrail.jobs.task import Scoring


@dataclass(frozen=True, kw_only=True)
class FewshotProbe(Shots):
    """The keys of a few-shot score that is taken `every` so many steps of training."""

    kind: str
    every: Count | None = None


@dataclass(frozen=True, kw_only=True)
class KnnProbe(Neighbours):
    """The keys of a kNN score that is taken `every` so many steps of training."""

    kind: str
    every: Count | None = None


@dataclass(frozen=True, kw_only=True)
class ZeroshotProbe(Prompted):
    """The keys of zero-shot scores that are taken `every` so many steps of training."""

    kind: str
    every: Count | None = None


Probe = FewshotProbe | KnnProbe | ZeroshotProbe


def datasets_of(probe: Probe) -> list[str]:
    """Return the names of the datasets that a probe reads."""
    return list(probe.eval) if isinstance(probe, ZeroshotProbe) else [probe.train, *probe.eval]


def scorings_of(probe: Probe, job: JobParts, has_text_tower: bool) -> list[Scoring]:
    """Return what a probe measures."""
    if not isinstance(probe, ZeroshotProbe):
        return [probe.scoring(job, probe.every)]
    if not has_text_tower:
        raise UserError("A zeroshot probe needs the text tower of `objective: siglip` or `clip`. Use a knn probe.")
    return probe.scorings(job, probe.every)


def _with_kind(value: Any) -> Any:
    """Fill in a probe's `kind`, where the job leaves it out, from its other keys."""
    if not isinstance(value, dict):
        return value
    if "prompts" in value:
        return {"kind": "zeroshot"} | value
    return {"kind": "knn" if value.keys() & {"k", "temperature"} else "fewshot"} | value


ProbeSettings = Annotated[Probe, ByKind(fewshot=FewshotProbe, knn=KnnProbe, zeroshot=ZeroshotProbe), Before(_with_kind)]
