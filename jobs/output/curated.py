"""What a `curate` stage is asked to leave out, and the names of what it writes."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from vitrail.job_keys import After, Count, Off, Within

PICTURES = "curated-"  # starts the names of its pictures
PICTURE_TITLES = {
    "copies": "The largest groups of copies. The best of each is kept.",
    "leaks": "Leaks, each beside its twin",
    "labels": "The most doubtful labels, each with the suggested one",
    "captions": "The captions that match their images least",
    "clusters": "The largest clusters, one in each row",
    "histograms": "How the scores are spread",
}


def _duplicates(value: Any) -> Any:
    if not (isinstance(value, bool) or (isinstance(value, float) and 0 < value < 1)):
        raise ValueError("should be true, false, or a cosine between 0 and 1 such as 0.95")
    return value


@dataclass(frozen=True, kw_only=True)
class Rules:
    """The keys that say which images a `curate` stage leaves out."""

    duplicates: Annotated[Any, After(_duplicates)] = True
    caption_match: Annotated[Annotated[float, Within(gt=0, le=1)] | None, Off] = None
    balance: Annotated[Count | None, Off] = None
    wrong_labels: Literal["report", "drop"] = "report"


def mask_beside(table: str) -> str:
    """Return where the mask of the kept samples lies, given the location of the stage's table."""
    return table.removesuffix(".parquet") + ".kept"
