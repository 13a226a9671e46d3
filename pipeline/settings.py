"""A dataset, as a job file gives it."""

from dataclasses import dataclass
from typing import Annotated

from vitrail.cluster.fields import Count, Filled, Listed, Share, Text


@dataclass(frozen=True)
class DatasetSettings:
    shards: Annotated[tuple[Text, ...], Filled, Listed]
    image: str | None = None
    label: str | None = None
    split: str | None = None
    labels: str | None = None
    skip_bad_shards: bool = False
    slice: tuple[Share, Share] = (0, 1)
    limit: Count | None = None
    read_run: Count | None = None

    def __post_init__(self) -> None:
        if self.slice[0] >= self.slice[1]:
            raise ValueError(f"slice {list(self.slice)} is empty: its start must be below its end")
