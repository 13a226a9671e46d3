"""The datasets and outside weights that a job names, each opened once."""

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.job_keys import part
from vitrail.jobs.settings.jobfile import Job
from vitrail.jobs.settings.seen import SeenImages
from vitrail.model.weights.store import Weights, open_weights
from vitrail.model.weights.text import TextModel, open_text_model, text_side_of
from vitrail.pipeline.dataset import Dataset
from vitrail.pipeline.index.caption_indexing import open_captions
from vitrail.pipeline.index.captions import Captions
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.index.targets import Targets
from vitrail.pipeline.inspection import check_depth
from vitrail.pipeline.pack.options import READING, PackOptions
from vitrail.pipeline.sampling.masks import SampleMask
from vitrail.pipeline.sampling.slices import KEY, POSITION
from vitrail.pipeline.settings import DatasetSettings
from vitrail.pipeline.sources.labels import NONE
from vitrail.pipeline.sources.shards import Source
from vitrail.pipeline.sources.splits import NotDivided

if TYPE_CHECKING:
    from vitrail.pipeline.index.values import FieldValues
    from vitrail.pipeline.pack.on_demand import PackedSource

PINS_FORMAT = 1


class Assets:
    """Opens a job's datasets and outside weights, through cached functions such as `dataset` and `weights`.

    `start_ray` is called if a dataset is so large that indexing or packing it needs Ray.
    """

    def __init__(self, job: Job, start_ray: Callable[[], None] | None = None) -> None:
        self._job, self._start_ray = job, start_ray
        self._pins_file = storage.join(job.output, "pins.json")
        self._pins: dict[str, str] = {}
        if storage.exists(self._pins_file):
            self._pins = storage.read_json(self._pins_file, PINS_FORMAT)["revisions"]
        self._packed: dict[tuple[str, PackOptions], PackedSource] = {}
        self.seen = SeenImages()
        self.dataset = functools.cache(self._dataset)
        self.weights = functools.cache(self._weights)
        self.text_side = functools.cache(text_side_of)
        self.text_model = functools.cache(self._text_model)
        self._captions = functools.cache(self._open_captions)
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
        settings = self._job.datasets[name]
        try:
            targets, masks = None, []
            if settings.target:
                index, targets, has_targets = self._with_targets(settings)
                masks += [has_targets] if has_targets.notes["kept"] < index.samples else []
            else:
                index = self._index_of(settings)
            self._check_depth(index, settings.bit_depth)
            if settings.only or settings.without or settings.where:
                masks += self._masks(index, settings)
        except UserError as error:
            raise UserError(f"datasets.{name}: {error}") from None
        return Dataset(
            name,
            index,
            settings.slice,
            settings.read_run,
            slice_by=settings.slice_by or (KEY if settings.images else POSITION),
            limit=settings.limit,
            masks=tuple(masks),
            targets=targets,
            keep_seen=settings.keep_seen,
            bit_depth=settings.bit_depth,
        )

    def _index_of(self, settings: DatasetSettings) -> Index:
        if settings.images:
            return self._pack(settings.images, settings).split(settings.split)
        return self._index(part(Source, settings))

    def _with_targets(self, settings: DatasetSettings) -> tuple[Index, Targets, SampleMask]:
        """Return a dataset's index, its targets, and the mask of the samples that have them."""
        from vitrail.pipeline.index import target_indexing
        from vitrail.pipeline.sources.target_files import table_in

        names, allow = settings.target, settings.allow_left_out
        table = settings.labels or (table_in(settings.images) if settings.images else None)
        # Unless `label` asks for classes too, the label file is read only for the targets.
        images = settings if settings.label else replace(settings, label=NONE, labels=None, key=None)
        if not table or names[0].startswith("json:"):
            index = self._index_of(images)
            return index, *target_indexing.from_json(self._values(index, settings), names, allow)
        try:
            index, is_one_split = self._index_of(images), bool(settings.split)
        except NotDivided:  # so the split is the table's
            index, is_one_split = self._index_of(replace(images, split=None)), False
        folder = self._values(index, settings).folder
        key, split = settings.key, settings.split
        return index, *target_indexing.from_table(index, folder, table, names, key, split, is_one_split, allow)

    def _masks(self, index: Index, settings: DatasetSettings) -> tuple[SampleMask, ...]:
        """Return the masks of a dataset's `only`, `except` and `where`."""
        from vitrail.pipeline.subsets import conditions, listed, where

        values, masks = self._values(index, settings), []
        for location, inverted in ((settings.only, False), (settings.without, True)):
            if location:
                masks.append(listed.listed_mask(location, index, values, values.folder, inverted))
        if settings.where:
            masks.append(where.where_mask(conditions.parse(settings.where), values, values.folder))
        return tuple(masks)

    def _values(self, index: Index, settings: DatasetSettings) -> "FieldValues":
        from vitrail.pipeline.index.values import FieldValues

        image = None if settings.images else settings.image
        return FieldValues(index, storage.join(self._job.output, "indexes", "fields"), image, self._start_ray)

    def with_captions(self, dataset: Dataset) -> Dataset:
        """Return one of the job's datasets with its captions, if it has any. Its identity then includes them."""
        if not (settings := self._job.datasets.get(dataset.origin or dataset.name)):
            return dataset  # a `predict` stage has labelled it, in an index of its own
        source = Source((dataset.index.home,)) if settings.images else part(Source, settings)
        try:
            return replace(dataset, captions=self._captions(source, dataset.index))
        except UserError as error:
            raise UserError(f"datasets.{dataset.name}: {error}") from None

    def _open_captions(self, source: Source, index: Index) -> Captions | None:
        write_under = storage.join(self._job.output, "indexes")
        return open_captions(source, index, write_under=write_under, start_ray=self._start_ray)

    def _pack(self, source: str, settings: DatasetSettings) -> "PackedSource":
        from vitrail.pipeline.pack.on_demand import pack_under

        options = PackOptions(**{key: getattr(settings, key) for key in READING})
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

    def _text_model(self, location: str, with_tensors: bool) -> TextModel:
        model = open_text_model(location, with_tensors, self._pins.get(location))
        if model.revision:
            self._pins[location] = model.revision
        return model
