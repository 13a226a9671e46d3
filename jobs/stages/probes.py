"""The kinds of probe: scores of a network's features that a stage takes while it trains."""

from dataclasses import dataclass
from typing import Annotated, Any

from vitrail.job_keys import Before, ByKind, Count
from vitrail.jobs.stages.fewshot import Shots
from vitrail.jobs.stages.knn import Neighbours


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


def _with_kind(value: Any) -> Any:
    """Fill in a probe's `kind`, where the job leaves it out, from its other keys."""
    if not isinstance(value, dict):
        return value
    return {"kind": "knn" if value.keys() & {"k", "temperature"} else "fewshot"} | value


ProbeSettings = Annotated[FewshotProbe | KnnProbe, ByKind(fewshot=FewshotProbe, knn=KnnProbe), Before(_with_kind)]
