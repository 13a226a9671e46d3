"""The datasets and outside weights that a job names, each opened once."""

import functools
from collections.abc import Callable

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.jobs.settings.jobfile import Job
from vitrail.model.weights.store import Weights, open_weights
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.sources.shards import Source

PINS_FORMAT = 1


class Assets:
    def __init__(self, job: Job, start_ray: Callable[[], None] | None = None) -> None:
        self._job, self._start_ray = job, start_ray
        self._pins_file = storage.join(job.output, "pins.json")
        self._pins: dict[str, str] = {}
        if storage.exists(self._pins_file):
            self._pins = storage.read_json(self._pins_file, PINS_FORMAT)["revisions"]
        self.dataset = functools.cache(self._dataset)
        self.weights = functools.cache(self._weights)
        self._index = functools.cache(self._open_index)

    def pin(self) -> None:
        """Record each hub model's commit, so that a later upload to the hub cannot change this job."""
        if self._pins:
            storage.write_json(self._pins_file, PINS_FORMAT, {"revisions": self._pins})

    def _dataset(self, name: str) -> Dataset:
        given = self._job.datasets[name]
        source = Source(given.shards, given.image, given.label, given.split, given.labels, given.skip_bad_shards)
        try:
            index = self._index(source)
        except UserError as error:
            raise UserError(f"datasets.{name}: {error}") from None
        start, end = given.slice
        if given.limit:
            end = min(end, (round(start * index.samples) + given.limit) / index.samples)
        return Dataset(name, index, (start, end), given.read_run)

    def _open_index(self, source: Source) -> Index:
        return open_index(source, write_under=storage.join(self._job.output, "indexes"), start_ray=self._start_ray)

    def _weights(self, location: str) -> Weights:
        weights = open_weights(location, self._pins.get(location))
        if weights.revision:
            self._pins[location] = weights.revision
        return weights
