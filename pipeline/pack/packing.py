"""`vitrail pack`: images from anywhere into shuffled, indexed shards. Run again after a kill, it carries on."""

import io
import itertools
import json
import logging
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.decoding import depth
from vitrail.pipeline.decoding.decode import DOUBT, BadImage, open_image
from vitrail.pipeline.index import freshness
from vitrail.pipeline.index.caption_indexing import open_captions
from vitrail.pipeline.index.captions import Captions
from vitrail.pipeline.index.indexing import UNFINISHED, find_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.index.scans import VERIFY
from vitrail.pipeline.pack.destination import Destination
from vitrail.pipeline.pack.inputs import Entry, Found
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import PlannedShard
from vitrail.pipeline.pack.survey import Reading, Survey, find, reading
from vitrail.pipeline.pack.texts import members_of
from vitrail.pipeline.pack.writer import shard_name, write_class_names, write_shard
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources import files, origins
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.shards import FOLDER, ORIGINS, UNLABELLED, Source
from vitrail.pipeline.tasks import StartRay, run_tasks

log = logging.getLogger(__name__)

RULES = 2  # goes up when the same source would be read otherwise
JPEG_QUALITY = 90
IN_PROCESS_BYTES = 2 << 30  # less is packed sooner than Ray starts; a tenth of it if images are resized
IN_PROCESS_SAMPLES = 250_000
_READS_AT_ONCE = 256
_NOT_IN_A_KEY = re.compile(r"[.\x00-\x1f\\\ud800-\udfff]")


def pack(
    source: str,
    dest: str,
    options: PackOptions,
    start_ray: StartRay | None = None,
    always_ray: bool = False,
    show: Callable[[Survey], None] = lambda survey: None,
    found: Found | None = None,
) -> dict[str, Index]:
    """Pack a source into shards, and return the index of each split by its folder: `dest` itself if there is one.

    `show` is given the survey before any shard is written. `found` spares a caller that has it a second listing.
    """
    if dest == source:
        raise UserError(f"Pack into another folder than {storage.redact(source)} itself.")
    found = found or find(source, options, [dest], dest)
    state, destination = state_of(found, options), Destination(dest)
    record, written = destination.record, destination.finished_shards()
    same_state = all(record.get(name) == value for name, value in state.items())
    if (
        same_state
        and written
        and record["strays"] == found.strays
        and (options.allow_left_out or not record["survey"]["loss"])
    ):
        survey = _shown(Survey.from_json(record["survey"]), source, show)
    else:
        if not same_state and not written and destination.holds_shards():
            raise destination.taken()
        with destination.nothing_left_if_refused():
            if written or not same_state or "shards" in record:  # else it is a killed run's, which carries on
                storage.remove(destination.spool)
            if not written:
                destination.save_record(state, found.readers)
            large = always_ray or found.size * (10 if options.max_side else 1) > IN_PROCESS_BYTES
            spools = not (same_state and written)
            with reading(source, found, options, destination.spool, spools, start_ray if large else None) as read:
                survey = _shown(read.survey, source, show)
                tasks_on = start_ray if large or survey.samples > IN_PROCESS_SAMPLES else None
                if not written:
                    written = _write(read, destination, options, found.readers, tasks_on)
                elif not same_state and not _holds_the_same(read, destination, written, options, tasks_on):
                    storage.remove(destination.spool)
                    raise destination.taken()
        storage.remove(destination.spool)
    indexes, doubts = {}, Account()
    for folder in written:
        index, account = find_index(Source((destination.at(folder),)), write_under=None, start_ray=start_ray)
        indexes[destination.at(folder)] = index
        open_captions(Source((destination.at(folder),)), index, write_under=None, start_ray=start_ray)
        doubts.doubt(*(doubt for doubt in account.doubts if doubt.endswith(VERIFY)))  # the survey decodes nothing
    doubts.warn(source)
    destination.restrict(written, found.readers)
    destination.save_record(
        {**state, "shards": written, "strays": found.strays, "survey": survey.to_json()}, found.readers
    )
    return indexes


def state_of(found: Found, options: PackOptions) -> dict[str, Any]:
    """Return all that decides the shards. A label file counts by its content."""
    labels = files.file_at(options.labels) if options.labels else None
    state = {
        "rules": RULES,
        "source": found.fingerprint,
        "beside": found.labels_fingerprint,
        "bit_depth": None,
        **options.identity(),
    }
    state["labels"] = freshness.sha256(labels) if labels else None
    return dict(json.loads(json.dumps(state)))  # as it will read back from the record, with lists for tuples


def folder_of(split: str, splits: Collection[str]) -> str:
    """Return the folder for a split's shards, relative to the destination. It is empty if there is one split."""
    return (split or "other") if len(splits) > 1 else ""


def _shown(survey: Survey, source: str, show: Callable[[Survey], None]) -> Survey:
    show(survey)
    survey.account.warn(source)
    return survey


def _write(
    read: Reading, destination: Destination, options: PackOptions, readers: storage.Readers, start_ray: StartRay | None
) -> dict[str, int]:
    """Write the shards that are not there yet, and return how many each folder has."""
    survey = read.survey
    folders = {split: folder_of(split, survey.splits) for split in survey.splits}
    if len({folder.lower() for folder in folders.values()} - {FOLDER, ORIGINS}) < len(folders):
        raise UserError(f"The splits {some(list(folders.values()))} cannot each have a folder. Rename one.")
    destination.expect_room(folders.values(), survey.class_names)
    if options.max_side:  # shrinking stores 8 bits for good
        tried = [entry for _, entry in itertools.islice(read.plan.entries(shuffled=True), depth.IMAGES_TRIED)]
        deep = [entry for entry in tried if entry.extension in depth.DEEP_EXTENSIONS]
        depth.check_bit_depth(
            ((entry.file or entry.path, data) for entry, data in _with_bytes(deep)), options.bit_depth
        )
    present = {folder: set(storage.names(destination.at(folder))) for folder in folders.values()}
    for folder, names in present.items():
        if UNFINISHED in names:
            destination.remove_drafts(folder)
        destination.leave_note(folder, UNFINISHED)
    already_written = sum(name.endswith(".tar") for names in present.values() for name in names)
    if already_written:
        log.info("Carrying on: %d shards are already written.", already_written)
    counts = dict.fromkeys(present, 0)
    with progress("Packing", survey.samples, "images") as advance:

        def unwritten() -> Iterator[tuple[str, PlannedShard]]:
            for shard in read.plan.shards(options.shard_samples, read.assign):
                folder, name = folders[shard.split], shard_name(shard.number)
                counts[folder] += 1
                if name in present[folder]:
                    advance(len(shard.entries))
                else:
                    yield destination.at(folder, name), shard

        for samples, notes in run_tasks(partial(_write_one, options, readers), unwritten(), start_ray):
            advance(samples)
            for note in notes:
                log.warning("%s", note)
    for folder in {"", *counts}:
        if survey.class_names and not files.file_at(destination.at(folder, "classnames.txt")):
            write_class_names(destination.at(folder), survey.class_names)
        elif not survey.classes:
            destination.leave_note(folder, UNLABELLED)
    for folder in counts:
        storage.remove(destination.at(folder, UNFINISHED))
    return counts


def _write_one(options: PackOptions, readers: storage.Readers, job: tuple[str, PlannedShard]) -> tuple[int, list[str]]:
    """Write one shard and its source paths. Returns its number of samples, and any warnings."""
    url, shard = job
    notes: list[str] = []
    paths: dict[str, str | None] = {}
    for entry in shard.entries:
        key = _key(entry.path)
        while key in paths:  # a.jpg beside a.png, or the same key in two source shards
            key = f"{key}~{len(paths)}"
        paths[key] = entry.file
    origins.write(url, {key: _printable(path) for key, path in paths.items() if path}, readers)
    samples = zip(paths, _stored(shard.entries, options, notes), shard.labels, strict=True)
    write_shard(
        url, ((key, *image, label) for key, image, label in samples), readers, list(map(members_of, shard.entries))
    )
    return len(shard.entries), notes


def _printable(path: str) -> str:
    return path.encode(errors="backslashreplace").decode()


def _stored(entries: list[Entry], options: PackOptions, notes: list[str]) -> Iterator[tuple[bytes, str]]:
    """Yield each image's bytes and extension as a shard holds them."""
    for entry, data in _with_bytes(entries):
        name, smaller = f"{entry.path}.{entry.extension}", None
        try:
            if options.max_side:
                smaller = _shrunk(data, options.max_side, options.bit_depth, name, notes)
        except BadImage as error:
            notes.append(f"{name} cannot be decoded ({error}), so it is packed as it is.")
        yield (smaller, "jpg") if smaller else (data, entry.extension)


def _holds_the_same(
    read: Reading, destination: Destination, written: dict[str, int], options: PackOptions, start_ray: StartRay | None
) -> bool:
    """Return whether finished shards are those that would be packed now. Their source may only have been copied."""
    survey = read.survey
    folders = {split: folder_of(split, survey.splits) for split in survey.splits}
    if set(folders.values()) != written.keys():
        return False
    indexes = {}
    for split, folder in folders.items():
        source = Source((destination.at(folder),))
        index, _ = find_index(source, write_under=None, start_ray=start_ray)
        indexes[split] = index, open_captions(source, index, write_under=None, start_ray=start_ray)
        if index.samples != survey.splits[split].samples:
            return False
        if survey.class_names and index.class_names != tuple(survey.class_names):
            return False

    def jobs() -> Iterator[tuple[Index, Captions | None, int, PlannedShard]]:
        done = Counter[str]()
        for shard in read.plan.shards(options.shard_samples, read.assign):
            yield *indexes[shard.split], done[shard.split], shard
            done[shard.split] += len(shard.entries)

    same_size = destination.record.get("shard_samples") == options.shard_samples
    return same_size and all(run_tasks(partial(_holds_shard, options), jobs(), start_ray))


def _holds_shard(options: PackOptions, job: tuple[Index, Captions | None, int, PlannedShard]) -> bool:
    """Return whether the indexed samples from `first` on have a planned shard's labels, paths and contents."""
    index, captions, first, shard = job
    ids = np.arange(first, first + len(shard.entries))
    checksums = captions.index.locate(ids).checksum.tolist() if captions else [0] * len(ids)
    if checksums != [zlib.crc32((entry.caption or "").encode()) for entry in shard.entries]:
        return False
    labels = [sorted(label for label in row if label >= 0) for row in index.labels(ids).tolist()]
    planned = [[] if label is None else sorted(np.atleast_1d(label).tolist()) for label in shard.labels]
    paths = zip(index.names(ids)["file"].to_pylist(), shard.entries, strict=True)
    if labels != planned or any(path and path != _printable(entry.file or "") for path, entry in paths):
        return False
    images = zip(_stored(shard.entries, options, []), index.locate(ids).checksum.tolist(), strict=True)
    return all(zlib.crc32(data) == checksum for (data, _), checksum in images)


def _with_bytes(entries: list[Entry]) -> Iterator[tuple[Entry, bytes]]:
    for start in range(0, len(entries), _READS_AT_ONCE):
        batch = entries[start : start + _READS_AT_ONCE]
        pieces = iter(storage.read_ranges([(e.url, e.offset, e.offset + e.length) for e in batch if e.length]))
        for entry in batch:
            data = next(pieces) if entry.length else b""
            if len(data) != entry.length:
                raise UserError(f"{storage.redact(entry.url)} changed while it was being packed.")
            yield entry, data


def _key(path: str) -> str:
    """Return a path as a key that every WebDataset reader splits alike, and that `tar -x` keeps in its folder."""
    path = "/".join([part for part in path.split("/") if part not in ("", ".", "..")]) or "_"
    path = _NOT_IN_A_KEY.sub("_", path)
    return "_" + path.lstrip("_") if path.startswith("__") else path


def _shrunk(data: bytes, max_side: int, bit_depth: int | None, name: str, notes: list[str]) -> bytes | None:
    """Return a JPEG whose longer side is `max_side`, or None for an image that is no larger."""
    image = open_image(data, bit_depth)
    if max(image.size) <= max_side:
        return None
    if doubt := image.info.get(DOUBT):
        notes.append(f"{name} {doubt}.")
    width, height = (max(1, round(side * max_side / max(image.size))) for side in image.size)
    file = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
