"""A dataset, as a job file gives it."""

from dataclasses import dataclass
from typing import Annotated, Any

from vitrail.job_keys import After, Count, Filled, Key, Listed, Share, Text, Within
from vitrail.pipeline.sampling.slices import check_slice_by
from vitrail.pipeline.subsets import conditions


@dataclass(frozen=True)
class DatasetSettings:
    """The keys of one dataset in a job file. docs/job-file.md describes each."""

    shards: Annotated[tuple[Text, ...], Listed] = ()
    images: Text | None = None  # a source for `pack`
    image: str | None = None
    label: str | tuple[Text, ...] | None = None
    caption: Text | None = None
    target: Annotated[tuple[Text, ...], Listed] = ()
    split: str | None = None
    labels: str | None = None
    key: Text | None = None
    label_separator: Text | None = None
    layout: Text | None = None
    skip_bad_shards: bool = False
    allow_left_out: bool = False
    slice: tuple[Share, Share] = (0, 1)
    slice_by: Annotated[str, After(check_slice_by)] | None = None  # `key` for `images`, and `position` for `shards`
    only: Text | None = None
    without: Annotated[Text | None, Key("except")] = None
    where: Annotated[dict[Text, Any], Filled, After(conditions.check)] | None = None
    limit: Count | None = None
    read_run: Annotated[int, Within(ge=1, le=2**16)] | None = None
    keep_seen: bool = False
    bit_depth: Annotated[int, Within(ge=1, le=32)] | None = None

    def __post_init__(self) -> None:
        if bool(self.shards) == bool(self.images):
            raise ValueError("give either `shards`, or `images` to pack")
        if self.shards and self.layout:
            raise ValueError("`layout` is for the folders of `images`, and this dataset has `shards`")
        if self.images and self.skip_bad_shards:
            raise ValueError("`skip_bad_shards` is for `shards`, and this dataset has `images`")
        if len(set(self.target)) < len(self.target):
            raise ValueError("`target` names a column twice")
        if self.slice[0] >= self.slice[1]:
            raise ValueError(f"slice {list(self.slice)} is empty: its start must be below its end")
