"""Finds each sample's targets, in its `.json` or in a label file, and stores them beside the index."""

import hashlib
import json
import logging
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError, counted, nearest
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.index.targets import Targets
from vitrail.pipeline.index.values import FieldValues
from vitrail.pipeline.sampling.masks import SampleMask, packed
from vitrail.pipeline.sampling.slices import CHUNK
from vitrail.pipeline.sources.account import describe_loss
from vitrail.pipeline.sources.captions import JSON
from vitrail.pipeline.sources.splits import choose_split, find_split
from vitrail.pipeline.sources.target_files import TargetFile

logger = logging.getLogger(__name__)

FORMAT = 1  # of the file of numbers; it is part of the file's name
_ALLOW = "If that is as it should be, give the dataset `allow_left_out: true`."

# For consecutive samples, their targets [n, names] and whether each is in the dataset's split [n].
Rows = Iterator[tuple[NDArray[np.float64], NDArray[np.bool_]]]


def from_json(values: FieldValues, names: Sequence[str], allow_left_out: bool) -> tuple[Targets, SampleMask]:
    """Return the targets in these fields of the samples' `.json`, and the mask of the samples that have them all."""
    paths = [name.removeprefix(f"{JSON}:") for name in names]
    if JSON not in values.index.manifest["fields"]:
        raise UserError(f"The samples have no .json to hold `{paths[0]}`. If a table does, name it with `labels`.")

    def rows() -> Rows:
        is_found = np.zeros(len(paths), bool)
        for tables in values.read(paths):
            numbers = np.stack([table["number"].to_numpy() for table in tables], 1)
            is_found |= ~np.isnan(numbers).all(0)
            yield numbers, np.ones(len(numbers), bool)
        if not is_found.all():
            path = paths[is_found.argmin()]
            raise UserError(f"No sample's .json has a number in `{path}`. {nearest(path, values.example_fields())}")

    return _stored(values.index, values.folder, paths, [], rows(), allow_left_out)


def from_table(
    index: Index,
    folder: str,
    url: str,
    names: Sequence[str],
    key: str | None,
    split: str | None,
    is_one_split: bool,
    allow_left_out: bool,
) -> tuple[Targets, SampleMask]:
    """Return the targets in these columns of a label file, and the mask of the samples that have them all.

    The mask also keeps to `split`, if the file divides the samples. With `is_one_split`, the index is that split.
    """
    if not storage.exists(url):
        raise UserError(f"The label file {storage.redact(url)} does not exist.")
    content = hashlib.sha256(storage.read(url)).hexdigest()

    def rows() -> Rows:
        table = TargetFile(url, names, key)
        numbers = np.vstack([table.numbers(), np.full(len(names), np.nan)])  # the last is for a sample with no row
        places, splits = _match(index, table)
        in_split = _in_split(table, splits, split, is_one_split)
        if not is_one_split:  # or else the other rows are those of the other splits
            loss = describe_loss(len(table.lost_rows()), index.samples, "the rows")
            if loss and not allow_left_out:
                raise UserError(f"{table.name}: {loss} No image has their names. {_ALLOW}")
        yield numbers[places], in_split

    return _stored(index, folder, names, [content, key, split, is_one_split, allow_left_out], rows(), allow_left_out)


def _match(index: Index, table: TargetFile) -> tuple[NDArray[np.int64], NDArray[np.object_]]:
    """Return each sample's row of the table's numbers, or -1, and its split, or None."""
    places, splits = np.full(index.samples, -1), np.full(index.samples, None)
    for start in range(0, index.samples, CHUNK):
        for sample, names in enumerate(index.names(range(start, min(start + CHUNK, index.samples))).to_pylist(), start):
            row = table.find(names["file"], names["shard"]) if names["file"] else None
            if row := row or table.find(names["key"], names["shard"]):
                places[sample], splits[sample] = -1 if row.label is None else row.label, row.split.casefold()
    if all(split is None for split in splits):
        raise UserError(
            f"{table.name} names no image. Its keys look like {table.example!r}, and the images' like "
            f"{index.keys(range(1))[0]!r}. `key` picks another column."
        )
    return places, splits


def _in_split(table: TargetFile, splits: NDArray[np.object_], wanted: str | None, is_one: bool) -> NDArray[np.bool_]:
    """Return which samples belong to the wanted split. One that has no row counts as a loss of every split."""
    by_name = {split or "other": split for split in set(splits) - {None}}
    if len(by_name) == 1 and (is_one or not wanted):
        return np.ones(len(splits), bool)
    if not table.has_splits:
        raise UserError(f"Neither the images nor {table.name} are divided into splits, so there is no {wanted!r}.")
    if not (chosen := find_split(by_name, wanted) if wanted else None):
        raise choose_split(table.name, sorted(by_name), wanted)
    return np.array([split in (None, by_name[chosen]) for split in splits])


def _stored(
    index: Index, folder: str, names: Sequence[str], settings: list[Any], rows: Rows, allow_left_out: bool
) -> tuple[Targets, SampleMask]:
    """Return the stored targets and their mask. `rows` is read only if these `settings` have none yet."""
    name = hashlib.sha256(json.dumps([FORMAT, index.manifest["check"], names, settings]).encode()).hexdigest()[:32]
    location = storage.join(folder, f"targets-{name}")
    mask = SampleMask.open(f"{location}.mask") if storage.exists(location) else None
    mask = mask or _write(index, location, rows)
    lacking, kept = mask.notes["lacking"], mask.notes["kept"]
    loss = describe_loss(lacking, kept)
    if loss and not allow_left_out:
        raise UserError(f"{loss} They lack a number in {' or '.join(names)}. {_ALLOW}")
    if lacking:
        logger.info("Left out %s with no number in %s.", counted(lacking, "image"), " or ".join(names))
    return Targets(location, mask.notes["digest"], tuple(names), tuple(range(len(names)))), mask


def _write(index: Index, location: str, rows: Rows) -> SampleMask:
    """Store the numbers, and then the mask, whose notes hold their digest and their counts."""
    digest, counts = hashlib.sha256(), {"lacking": 0, "kept": 0}
    readers = storage.readers_of(map(index.shard_url, range(index.shard_count)), location)
    with storage.staged(location, readers) as draft, draft.open("wb") as file:

        def usable_ids() -> Iterator[NDArray[np.int64]]:
            start = 0
            for numbers, in_split in rows:
                is_usable = in_split & ~np.isnan(numbers).any(1)
                data = np.where(is_usable[:, None], numbers, np.nan).astype("<f8").tobytes()
                file.write(data)
                digest.update(data)
                counts["kept"] += int(is_usable.sum())
                counts["lacking"] += int(in_split.sum() - is_usable.sum())
                yield start + np.flatnonzero(is_usable)
                start += len(numbers)

        bits = packed(index.samples, usable_ids())
    return SampleMask.write(f"{location}.mask", bits, digest=digest.hexdigest(), **counts)
