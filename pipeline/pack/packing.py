"""`vitrail pack`: images from anywhere into shuffled, indexed shards. Run again after a kill, it carries on."""

import io
import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path

from PIL import Image

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.decoding.decode import BadImage, open_image
from vitrail.pipeline.index.indexing import FOLDER, UNFINISHED, open_index
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.pack import inputs
from vitrail.pipeline.pack.containers import catalogue, read_catalogue
from vitrail.pipeline.pack.inputs import Entry, Found
from vitrail.pipeline.pack.plan import Plan, PlannedShard
from vitrail.pipeline.pack.writer import SHARD_SAMPLES, Packed, shard_name, write_class_names, write_shard
from vitrail.pipeline.sources import files, shards
from vitrail.pipeline.sources.labels import read_class_names
from vitrail.pipeline.tasks import StartRay, progress, run_tasks

log = logging.getLogger(__name__)

FORMAT = 1
JPEG_QUALITY = 90
IN_PROCESS_BYTES = 2 << 30  # less is packed sooner than Ray starts; a tenth of it if images are resized
IN_PROCESS_SAMPLES = 250_000
_READS_AT_ONCE = 256


@dataclass(frozen=True)
class PackOptions:
    max_side: int | None = None
    shard_samples: int = SHARD_SAMPLES
    seed: int = 0
    image: str | None = None  # for WebDataset shards, as the dataset keys; for Parquet, the columns
    label: str | None = None


def pack(
    source: str, dest: str, options: PackOptions, start_ray: StartRay | None = None, always_ray: bool = False
) -> dict[str, Index]:
    """The index of each split, by its folder: `dest` itself if there is one split."""
    if dest == source:
        raise UserError(f"Pack into another folder than {storage.redact(source)} itself.")
    found = inputs.find(source, dest)
    state = {"source": found.fingerprint, **asdict(options)}
    written = _claim(dest, state)
    if written is None:
        large = always_ray or found.size * (10 if options.max_side else 1) > IN_PROCESS_BYTES
        with closing(Plan(options.seed)) as plan:
            names = _fill(plan, found, dest, options, start_ray if large else None)
            large = large or plan.samples > IN_PROCESS_SAMPLES
            written = _write(plan, dest, options, start_ray if large else None)
        for folder in {"", *written} if names else ():
            write_class_names(_in(dest, folder), names or ())
        for folder in written:
            storage.remove(_in(dest, folder, UNFINISHED))
        storage.write_json(_in(dest, FOLDER, "pack.json"), FORMAT, {**state, "shards": written})
    storage.remove(_in(dest, FOLDER, "spool"))
    folders = [_in(dest, folder) for folder in written]
    return {folder: open_index(shards.Source((folder,)), write_under=None, start_ray=start_ray) for folder in folders}


def _in(dest: str, *parts: str) -> str:
    return storage.join(dest, *filter(None, parts))


def _claim(dest: str, state: dict[str, object]) -> dict[str, int] | None:
    """Make sure that `dest` is ours. Returns the number of shards in each folder if they have all been written."""
    if files.file_at(dest):
        raise UserError(f"{storage.redact(dest)} is a file. Give a folder for the shards.")
    url = _in(dest, FOLDER, "pack.json")
    before = storage.read_json(url, FORMAT) if files.file_at(url) else {}
    same = all(name in before and before[name] == value for name, value in state.items())
    if not same:
        folders = [dest, *(f"{dest}/{name}" for name in files.list_folder(dest).folders if name != FOLDER)]
        if any(name.endswith(".tar") for folder in folders for name in storage.names(folder)):
            raise UserError(
                f"{storage.redact(dest)} already holds shards that were not packed from these files with these "
                "options. Give another folder, or delete it."
            )
        storage.remove(_in(dest, FOLDER, "spool"))
        storage.write_json(url, FORMAT, state)
        return None
    written: dict[str, int] = before.get("shards", {})
    whole = all(set(map(shard_name, range(n))) <= set(storage.names(_in(dest, at))) for at, n in written.items())
    return written if written and whole else None


def _fill(
    plan: Plan, found: Found, dest: str, options: PackOptions, start_ray: StartRay | None
) -> Sequence[str] | None:
    """Give the plan every image. Returns the class names."""
    where = storage.redact(found.root)
    if not found.containers:
        walked = inputs.walk(found.root, dest)
        plan.add("", "", filter(None, (inputs.image_entry(path, f.url, 0, f.size) for path, f in walked)))
        return plan.settle(where, None, inputs.sibling_classes(found.root))
    jobs = [(one.file, _in(dest, FOLDER, "spool", f"{number:06}")) for number, one in enumerate(found.containers)]
    problems = []
    with progress("Reading", len(jobs), "files") as advance:
        for problem in run_tasks(partial(catalogue, options.image, options.label), jobs, start_ray):
            problems += [problem] if problem else []
            advance(1)
    if problems:
        listed = "\n".join(f"  {problem}" for problem in sorted(problems))
        raise UserError(f"{len(problems)} of {len(jobs)} files cannot be packed:\n{listed}")
    names_file = shards.class_names_file(shards.Listing([found.containers[0].file]))
    given: Sequence[str] | None = read_class_names(names_file) if names_file else None
    for container, (_, stem) in zip(found.containers, jobs, strict=True):
        names, entries = read_catalogue(stem)
        if names and given and list(given) != names:
            raise UserError(f"{storage.redact(container.file.url)} names other classes than the files before it.")
        given = names or given
        # A folder of archives that hold bare images, as ImageNet's n01440764.tar, has an archive a class.
        stem = container.name.rpartition("/")[2].partition(".")[0]
        is_class = len(jobs) > 1 and not stem.isdecimal() and not shards.split_of(stem)
        plan.add(container.name, container.split, entries, lone_class=stem if is_class else None)
    return plan.settle(where if len(jobs) > 1 else storage.redact(jobs[0][0].url), given, set())


def _write(plan: Plan, dest: str, options: PackOptions, start_ray: StartRay | None) -> dict[str, int]:
    folder_of = {split: (split or "other") if len(plan.splits) > 1 else "" for split in plan.splits}
    present = {folder: set(storage.names(_in(dest, folder))) for folder in folder_of.values()}
    for folder in present:
        storage.write(_in(dest, folder, UNFINISHED), b"`vitrail pack` has not finished this folder.\n")
        if not storage.is_remote(dest):
            for draft in Path(dest, folder).glob(".*.part"):  # left by a kill
                draft.unlink(missing_ok=True)
    if kept := sum(name.endswith(".tar") for names in present.values() for name in names):
        log.info("Carrying on: %d shards are already written.", kept)
    counts = dict.fromkeys(present, 0)
    with progress("Packing", plan.samples, "images") as advance:

        def unwritten() -> Iterator[tuple[str, PlannedShard]]:
            for shard in plan.shards(options.shard_samples):
                folder, name = folder_of[shard.split], shard_name(shard.number)
                counts[folder] += 1
                if name in present[folder]:
                    advance(len(shard.entries))
                else:
                    yield _in(dest, folder, name), shard

        for samples, notes in run_tasks(partial(_write_one, options.max_side), unwritten(), start_ray):
            advance(samples)
            for note in notes:
                log.warning("%s", note)
    return counts


def _write_one(max_side: int | None, job: tuple[str, PlannedShard]) -> tuple[int, list[str]]:
    url, shard = job
    notes = []

    def samples() -> Iterator[Packed]:
        keys: set[str] = set()
        for (entry, data), label in zip(_with_bytes(shard.entries), shard.labels, strict=True):
            extension = entry.extension
            try:
                if max_side and (smaller := _shrunk(data, max_side)):
                    data, extension = smaller, "jpg"
            except BadImage as error:
                notes.append(f"{entry.path}.{extension} cannot be decoded ({error}), so it is packed as it is.")
            key = _key(entry.path)
            if key in keys:  # a.jpg beside a.png, or the same key in two source shards
                key = f"{key}~{len(keys)}"
            keys.add(key)
            yield key, data, extension, label

    write_shard(url, samples())
    return len(shard.entries), notes


def _with_bytes(entries: list[Entry]) -> Iterator[tuple[Entry, bytes]]:
    for start in range(0, len(entries), _READS_AT_ONCE):
        some = entries[start : start + _READS_AT_ONCE]
        pieces = iter(storage.read_ranges([(e.url, e.offset, e.offset + e.length) for e in some if e.length]))
        for entry in some:
            data = next(pieces) if entry.length else b""
            if len(data) != entry.length:
                raise UserError(f"{storage.redact(entry.url)} changed while it was being packed.")
            yield entry, data


def _key(path: str) -> str:
    """A path as a key that every WebDataset reader splits the same way, and that `tar -x` keeps in its folder."""
    path = "/".join(part for part in path.split("/") if part not in ("", ".", ".."))
    return re.sub(r"[.\x00-\x1f\\\ud800-\udfff]", "_", re.sub(r"^_+", "_", path))


def _shrunk(data: bytes, max_side: int) -> bytes | None:
    """A JPEG whose longer side is `max_side`, or None for an image that is no larger."""
    image = open_image(data)
    if max(image.size) <= max_side:
        return None
    width, height = (max(1, round(side * max_side / max(image.size))) for side in image.size)
    file = io.BytesIO()
    image.resize((width, height), Image.Resampling.BICUBIC, reducing_gap=3).save(file, "JPEG", quality=JPEG_QUALITY)
    return file.getvalue()
