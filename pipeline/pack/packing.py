"""`vitrail pack`: images from anywhere into shuffled, indexed shards. Run again after a kill, it carries on."""

import hashlib
import io
import json
import logging
import re
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

from PIL import Image

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.decoding.decode import DOUBT, BadImage, open_image
from vitrail.pipeline.index import freshness
from vitrail.pipeline.index.indexing import UNFINISHED, find_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.index.scans import VERIFY
from vitrail.pipeline.pack.inputs import Entry, Found
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.plan import PlannedShard
from vitrail.pipeline.pack.survey import Reading, Survey, find, reading
from vitrail.pipeline.pack.writer import shard_name, write_class_names, write_shard
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources import files, origins
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.shards import FOLDER, UNLABELLED, Source
from vitrail.pipeline.tasks import StartRay, run_tasks

log = logging.getLogger(__name__)

FORMAT = 1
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
    """The index of each split, by its folder: `dest` itself if there is one split.

    `show` is given the survey before any shard is written. `found` spares a caller that has it a second listing.
    """
    if dest == source:
        raise UserError(f"Pack into another folder than {storage.redact(source)} itself.")
    found = found or find(source, options, [dest])
    state, record = state_of(found, options), _in(dest, FOLDER, "pack.json")
    with _nothing_left_if_refused(dest):
        before = _claim(dest, state)
        written = before.get("shards")
        if written and before.get("strays") == found.strays:
            survey = _shown(Survey.from_json(before["survey"]), source, show)
        else:
            large = always_ray or found.size * (10 if options.max_side else 1) > IN_PROCESS_BYTES
            spool = _in(dest, FOLDER, "spool")
            with reading(source, found, options, spool, not written, start_ray if large else None) as read:
                survey = _shown(read.survey, source, show)
                if not written:
                    large = large or survey.samples > IN_PROCESS_SAMPLES
                    written = _write(read, dest, options, start_ray if large else None)
    storage.remove(_in(dest, FOLDER, "spool"))
    indexes, doubts = {}, Account()
    for folder in written:
        index, account = find_index(Source((_in(dest, folder),)), write_under=None, start_ray=start_ray)
        indexes[_in(dest, folder)] = index
        doubts.doubt(*(doubt for doubt in account.doubts if doubt.endswith(VERIFY)))  # the survey decodes nothing
    doubts.warn(source)
    if before.get("shards") and "survey" not in before:
        _expect_as_surveyed(dest, indexes, survey)
    finished = {**state, "shards": written, "strays": found.strays, "survey": survey.to_json()}
    if finished != before:
        storage.write_json(record, FORMAT, finished)
    return indexes


def state_of(found: Found, options: PackOptions) -> dict[str, Any]:
    """All that decides the shards. A label file counts by its content."""
    labels = hashlib.sha256()
    if options.labels and (file := files.file_at(options.labels)):
        for chunk in freshness.chunks(file):
            labels.update(chunk)
    state = {"source": found.fingerprint, "beside": found.beside, **asdict(options)}
    return dict(json.loads(json.dumps(state | {"labels": options.labels and labels.hexdigest()})))


def folder_of(split: str, splits: Collection[str]) -> str:
    """Where a split's shards go, from the destination."""
    return (split or "other") if len(splits) > 1 else ""


def _in(dest: str, *parts: str) -> str:
    return storage.join(dest, *filter(None, parts))


def _shown(survey: Survey, source: str, show: Callable[[Survey], None]) -> Survey:
    show(survey)
    survey.account.warn(source)
    return survey


def _holds_shards(dest: str) -> bool:
    folders = [dest, *(f"{dest}/{name}" for name in files.list_folder(dest).folders if name != FOLDER)]
    return any(name.endswith(".tar") for folder in folders for name in storage.names(folder))


@contextmanager
def _nothing_left_if_refused(dest: str) -> Iterator[None]:
    if files.file_at(dest):
        raise UserError(f"{storage.redact(dest)} is a file. Give a folder for the shards.")
    state = _in(dest, FOLDER)
    new = [] if storage.is_remote(dest) else [path for path in (Path(state), *Path(state).parents) if not path.exists()]
    try:
        yield
    except UserError:
        if not _holds_shards(dest):
            for name in ("spool", "pack.json"):
                storage.remove(f"{state}/{name}")
            for path in new:
                with suppress(OSError):  # something else has been put there since
                    path.rmdir()
        raise


def _claim(dest: str, state: dict[str, Any]) -> dict[str, Any]:
    """Make sure that `dest` is ours. Returns its record if the shards have all been written, else nothing."""
    url = _in(dest, FOLDER, "pack.json")
    before = storage.read_json(url, FORMAT) if files.file_at(url) else {}
    before.pop("format", None)
    older = "beside" not in before  # it knew fewer options, and may have read the source otherwise
    same = all(before.get(name) == value for name, value in state.items() if not (older and name == "beside"))
    written: dict[str, int] = before.get("shards", {})
    whole = all(set(map(shard_name, range(n))) <= set(storage.names(_in(dest, at))) for at, n in written.items())
    if same and written and whole:
        return before
    if not same and _holds_shards(dest):
        raise UserError(
            f"{storage.redact(dest)} already holds shards that were not packed from these files with these "
            "options. Give another folder, or delete it."
        )
    if older and _holds_shards(dest):
        raise UserError(f"An earlier release left {storage.redact(dest)} unfinished. Delete it, and pack again.")
    if older or not same:
        storage.remove(_in(dest, FOLDER, "spool"))
        storage.write_json(url, FORMAT, state)
    return {}


def _expect_as_surveyed(dest: str, indexes: dict[str, Index], survey: Survey) -> None:
    names = survey.class_names and tuple(survey.class_names)
    now = {_in(dest, folder_of(name, survey.splits)): (split.samples, names) for name, split in survey.splits.items()}
    if now != {folder: (index.samples, index.class_names) for folder, index in indexes.items()}:
        raise UserError(
            f"An earlier release packed {storage.redact(dest)}, and found other splits, classes or images than these. "
            "Those shards still open. For this reading, give another folder."
        )


def _write(read: Reading, dest: str, options: PackOptions, start_ray: StartRay | None) -> dict[str, int]:
    survey = read.survey
    folders = {split: folder_of(split, survey.splits) for split in survey.splits}
    if len({folder.lower() for folder in folders.values()} - {FOLDER}) < len(folders):
        raise UserError(f"The splits {some(list(folders.values()))} cannot each have a folder. Rename one.")
    present = {folder: set(storage.names(_in(dest, folder))) for folder in folders.values()}
    for folder in present:
        storage.write(_in(dest, folder, UNFINISHED), b"`vitrail pack` has not finished this folder.\n")
        if not storage.is_remote(dest):
            for draft in Path(dest, folder).rglob(".*.part"):  # left by a kill
                draft.unlink(missing_ok=True)
    if kept := sum(name.endswith(".tar") for names in present.values() for name in names):
        log.info("Carrying on: %d shards are already written.", kept)
    counts = dict.fromkeys(present, 0)
    with progress("Packing", survey.samples, "images") as advance:

        def unwritten() -> Iterator[tuple[str, PlannedShard]]:
            for shard in read.plan.shards(options.shard_samples, read.assign):
                folder, name = folders[shard.split], shard_name(shard.number)
                counts[folder] += 1
                if name in present[folder]:
                    advance(len(shard.entries))
                else:
                    yield _in(dest, folder, name), shard

        for samples, notes in run_tasks(partial(_write_one, options.max_side), unwritten(), start_ray):
            advance(samples)
            for note in notes:
                log.warning("%s", note)
    for folder in {"", *counts}:
        if survey.class_names:
            write_class_names(_in(dest, folder), survey.class_names)
        elif not survey.classes:
            storage.write(_in(dest, folder, UNLABELLED), b"These shards were packed with `--label none`.\n")
    for folder in counts:
        storage.remove(_in(dest, folder, UNFINISHED))
    return counts


def _write_one(max_side: int | None, job: tuple[str, PlannedShard]) -> tuple[int, list[str]]:
    url, shard = job
    notes: list[str] = []
    paths: dict[str, str | None] = {}
    for entry in shard.entries:
        key = _key(entry.path)
        while key in paths:  # a.jpg beside a.png, or the same key in two source shards
            key = f"{key}~{len(paths)}"
        paths[key] = entry.file
    origins.write(url, {key: path.encode(errors="backslashreplace").decode() for key, path in paths.items() if path})

    def content(entry: Entry, data: bytes) -> tuple[bytes, str]:
        try:
            if max_side and (smaller := _shrunk(data, max_side, f"{entry.path}.{entry.extension}", notes)):
                return smaller, "jpg"
        except BadImage as error:
            notes.append(f"{entry.path}.{entry.extension} cannot be decoded ({error}), so it is packed as it is.")
        return data, entry.extension

    samples = zip(paths, _with_bytes(shard.entries), shard.labels, strict=True)
    write_shard(url, ((key, *content(entry, data), label) for key, (entry, data), label in samples))
    return len(shard.entries), notes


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
    """A path as a key that every WebDataset reader splits the same way, and that `tar -x` keeps in its folder."""
    path = "/".join([part for part in path.split("/") if part not in ("", ".", "..")]) or "_"
    path = _NOT_IN_A_KEY.sub("_", path)
    return "_" + path.lstrip("_") if path.startswith("__") else path


def _shrunk(data: bytes, max_side: int, name: str, notes: list[str]) -> bytes | None:
    """A JPEG whose longer side is `max_side`, or None for an image that is no larger."""
    image = open_image(data)
    if max(image.size) <= max_side:
        return None
    if doubt := image.info.get(DOUBT):
        notes.append(f"{name} {doubt}.")
    width, height = (max(1, round(side * max_side / max(image.size))) for side in image.size)
    file = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
