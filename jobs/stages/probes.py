"""The kinds of probe: scores of a network's features that a stage takes while it trains."""

from dataclasses import dataclass
from typing import Annotated, Any

from vitrail.job_keys import Before, ByKind, Count
from vitrail.jobs.stages.fewshot import Shots
from vitrail.jobs.stages.knn import Neighbours


@dataclass(frozen=True, kw_only=True)
class FewshotProbe(Shots):
    kind: str
    every: Count | None = None


@dataclass(frozen=True, kw_only=True)
class KnnProbe(Neighbours):
    kind: str
    every: Count | None = None


def _with_kind(given: Any) -> Any:
    if not isinstance(given, dict):
        return given
    return {"kind": "knn" if given.keys() & {"k", "temperature"} else "fewshot"} | given


ProbeSettings = Annotated[FewshotProbe | KnnProbe, ByKind(fewshot=FewshotProbe, knn=KnnProbe), Before(_with_kind)]
