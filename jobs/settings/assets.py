"""The datasets and outside weights that a job names, each opened once."""

import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.job_keys import part
from vitrail.jobs.settings.jobfile import Job
from vitrail.model.weights.store import Weights, open_weights
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.inspection import check_depth
from vitrail.pipeline.pack.options import READING, PackOptions
from vitrail.pipeline.sampling.listed import SampleList
from vitrail.pipeline.sampling.slices import KEY, POSITION
from vitrail.pipeline.settings import DatasetSettings
from vitrail.pipeline.sources.shards import Source

if TYPE_CHECKING:
    from vitrail.pipeline.pack.on_demand import PackedSource

PINS_FORMAT = 1


class Assets:
    def __init__(self, job: Job, start_ray: Callable[[], None] | None = None) -> None:
        self._job, self._start_ray = job, start_ray
        self._pins_file = storage.join(job.output, "pins.json")
        self._pins: dict[str, str] = {}
        if storage.exists(self._pins_file):
            self._pins = storage.read_json(self._pins_file, PINS_FORMAT)["revisions"]
        self._packed: dict[tuple[str, PackOptions], PackedSource] = {}
        self.dataset = functools.cache(self._dataset)
        self.weights = functools.cache(self._weights)
        self._index = functools.cache(self._open_index)
        self._check_depth = functools.cache(check_depth)

    def pin(self) -> None:
        """Record each hub model's commit, so that a later upload to the hub cannot change this job.

        Only the holder of the output calls this, so it is also when shards of `images` that have changed can go.
        """
        for packed in self._packed.values():
            packed.remove_older()
        if self._pins:
            storage.write_json(self._pins_file, PINS_FORMAT, {"revisions": self._pins})

    def _dataset(self, name: str) -> Dataset:
        given = self._job.datasets[name]
        try:
            if given.images:
                index = self._pack(given.images, given).split(given.split)
            else:
                index = self._index(part(Source, given))
            self._check_depth(index, given.bit_depth)
            only, without = (SampleList.at(each) if each else None for each in (given.only, given.without))
        except UserError as error:
            raise UserError(f"datasets.{name}: {error}") from None
        return Dataset(
            name,
            index,
            given.slice,
            given.read_run,
            slice_by=given.slice_by or (KEY if given.images else POSITION),
            limit=given.limit,
            only=only,
            without=without,
            keep_seen=given.keep_seen,
            bit_depth=given.bit_depth,
        )

    def _pack(self, source: str, given: DatasetSettings) -> "PackedSource":
        from vitrail.pipeline.pack.on_demand import pack_under

        options = PackOptions(**{key: getattr(given, key) for key in READING})
        if (source, options) not in self._packed:
            output = self._job.output
            # The output may lie within the source, and so may other jobs' outputs beside it.
            without = [output, str(self._job.folder / "runs")]
            self._packed[source, options] = pack_under(f"{output}/packed", source, options, without, self._start_ray)
        return self._packed[source, options]

    def _open_index(self, source: Source) -> Index:
        return open_index(source, write_under=storage.join(self._job.output, "indexes"), start_ray=self._start_ray)

    def _weights(self, location: str) -> Weights:
        weights = open_weights(location, self._pins.get(location))
        if weights.revision:
            self._pins[location] = weights.revision
        return weights
