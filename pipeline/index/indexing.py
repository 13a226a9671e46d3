"""Finding a dataset's index, or building it from the shards that have not been read before."""

import errno
import hashlib
import json
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING

from vitrail.cluster import storage
from vitrail.errors import UserError, counted
from vitrail.pipeline.index import freshness
from vitrail.pipeline.index.files import DamagedIndex
from vitrail.pipeline.index.layout import FORMAT
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources import files, shards
from vitrail.pipeline.sources.account import Account, describe_loss
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import read_class_names
from vitrail.pipeline.sources.samples import Fields
from vitrail.pipeline.sources.shards import FOLDER, Listing, Source
from vitrail.pipeline.tasks import StartRay, run_tasks

if TYPE_CHECKING:
    from vitrail.pipeline.index.scans import Scan

log = logging.getLogger(__name__)

UNFINISHED = "UNFINISHED"  # a file that `pack` keeps beside the shards until they are all there
IN_PROCESS_BYTES = freshness.IN_PROCESS_BYTES
LABEL_FILE_RULES = 2  # goes up when the same label file would be read otherwise
TASK_BYTES = 128 << 20
TASK_SHARDS = 64
MOST_LISTED = 200


def _hash(*parts: object) -> str:
    return hashlib.sha256(json.dumps([FORMAT, *parts]).encode()).hexdigest()[:20]


@dataclass(frozen=True)
class IndexRequest:
    """A dataset as it lies now, and the names of the index and scans that belong to it."""

    source: Source
    listing: Listing

    @cached_property
    def names(self) -> list[str]:
        return self.listing.names()

    @cached_property
    def fields(self) -> Fields:
        label = self.source.label or shards.default_label(self.listing)
        return Fields.of(self.source.image, label, self.source.labels is None, self.source.label_separator)

    @property
    def labelled(self) -> bool:
        return bool(self.source.labels or self.fields.labels)

    @cached_property
    def class_names_file(self) -> str | None:
        return shards.class_names_file(self.listing.home) if self.labelled else None

    @cached_property
    def class_names(self) -> tuple[str, ...] | None:
        return read_class_names(self.class_names_file) if self.class_names_file else None

    @cached_property
    def index_name(self) -> str:
        side = None
        if self.source.labels:
            if not (file := files.file_at(self.source.labels)):
                raise UserError(f"The label file {storage.redact(self.source.labels)} does not exist.")
            source = self.source
            side = [
                freshness.sha256(file),
                source.label,
                source.key,
                source.label_separator,
                source.split,
                LABEL_FILE_RULES,
            ]
        return "index-" + _hash(self.names, self.fields.identity(), self.class_names, side)

    @property
    def scans_name(self) -> str:
        return "scans-" + _hash(self.fields.identity())


def open_index(source: Source, *, write_under: str | None, start_ray: StartRay | None = None) -> Index:
    """`find_index`, with a warning about whatever the source holds that is neither used nor known clutter."""
    if any(pattern.startswith("hf://") for pattern in files.resolve_patterns(source.shards)):
        raise UserError(
            f"{source}: training reads a few images with each request, and the hub allows only some thousand requests "
            "in five minutes. Copy the shards to a disk or a bucket first, as with "
            "`hf download --repo-type dataset ORG/NAME --local-dir FOLDER`."
        )
    index, account = find_index(source, write_under=write_under, start_ray=start_ray)
    account.warn(source)
    return index


def find_index(source: Source, *, write_under: str | None, start_ray: StartRay | None = None) -> tuple[Index, Account]:
    """The fresh index beside the shards if there is one; else one found or built under `write_under`.

    With no `write_under` it is built beside the shards. `start_ray` is called if there is enough to read to want Ray.
    """
    try:
        wanted = IndexRequest(source, shards.list_shards(source))
        for shard in {wanted.listing.shards[0], wanted.listing.shards[-1]}:  # with an index, the next read is a step's
            if shard.size and not source.skip_bad_shards:
                storage.check_readable(shard.url)
        if files.file_at(f"{wanted.listing.home}/{UNFINISHED}"):
            raise UserError(f"{source} is only partly packed. Run the same `vitrail pack` again to finish it.")
        places = [f"{wanted.listing.home}/{FOLDER}"]
        if write_under is not None:
            # Shards are named from their folder, and `train/0.tar` is not `test/0.tar`.
            places.append(storage.join(write_under, _hash(wanted.listing.home)))
        fresh = (_fresh_index(f"{place}/{wanted.index_name}", wanted, start_ray) for place in places)
        index = next(filter(None, fresh), None) or _build(wanted, places, start_ray)
        account = index.account
        loss = index.manifest.get("loss") or describe_loss(account.lost, index.samples)
        if loss and not source.allow_left_out:
            raise account.refusal(f"{source}: {loss}")
        account.add(wanted.listing.account)
        return index, account
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
            raise
        raise UserError(
            f"Cannot index {source}: {storage.redact(str(error))}. The shards must be readable, and the index needs a "
            "folder to write in. With read-only shards, `vitrail run` builds one under the job's output."
        ) from None


def _fresh_index(folder: str, wanted: IndexRequest, start_ray: StartRay | None) -> Index | None:
    if not files.file_at(f"{folder}/manifest.json"):
        return None
    try:
        index = Index(folder, wanted.listing.home, signed=wanted.listing.signed())
        if files.is_on_web(folder):  # a web server's listing, if it has one, gives no sizes
            present = {name: files.file_at(index.files.url(name)) for name in index.manifest["files"]}
        else:
            present = dict(files.list_folder(index.files.folder).files)
        index.files.expect_whole({name: file.size for name, file in present.items() if file})
        table = index.shard_table()
    except DamagedIndex as error:
        log.warning("%s It is not used.", str(error).partition(" Delete")[0])
        return None
    now = wanted.listing.shards
    if [shard.size for shard in now] != table["size"]:
        return None
    if [shard.stamp for shard in now] != table["stamp"]:
        indexed = list(map(freshness.Indexed, table["size"], table["stamp"], table["content"], table["probe"]))
        if not all(freshness.unchanged(now, indexed, start_ray)):
            return None
    _report(wanted, table["problem"], changed=[])
    return index


def _report(wanted: IndexRequest, problems: list[str | None], changed: list[str]) -> None:
    """Name every missing and bad shard at once, as an error unless the dataset says to go on without them."""
    listing = wanted.listing
    bad = [f"{url} is missing" for url in listing.missing]
    bad += [f"{shard.url} {problem}" for shard, problem in zip(listing.shards, problems, strict=True) if problem]
    notes = [f"{url} changed after it was indexed, and was read again" for url in changed]
    lines = [f"  {storage.redact(line)}" for line in (bad + notes)[:MOST_LISTED]]
    if len(bad + notes) > MOST_LISTED:
        lines.append(f"  and {len(bad + notes) - MOST_LISTED:,} more")
    listed = "\n".join(lines)
    count = f"{len(bad):,} of {len(listing.shards) + len(listing.missing):,} shards of {wanted.source}"
    if all(problems):
        raise UserError(f"No shard of {wanted.source} can be used:\n{listed}")
    if bad and not wanted.source.skip_bad_shards:
        raise UserError(
            f"{count} cannot be used:\n{listed}\n"
            "Replace them, or go on without them with the dataset key `skip_bad_shards: true` (--skip-bad-shards)."
        )
    if bad:
        log.warning("Going on without %s:\n%s", count, listed)
    elif notes:
        log.warning("The index of %s was out of date:\n%s", wanted.source, listed)


def _build(wanted: IndexRequest, places: list[str], start_ray: StartRay | None) -> Index:
    # pyarrow is imported only to build: a fresh index is opened without it.
    from vitrail.pipeline.index.assemble import IndexInputs, assemble
    from vitrail.pipeline.sources.label_files import SideLabels

    source, listing = wanted.source, wanted.listing
    side = SideLabels(source.labels, source.label, source.key, source.label_separator) if source.labels else None
    if side and not side.has_labels:
        raise UserError(f"{side.name} has splits and no labels. `label:` (--label) picks the column of the labels.")
    found, changed = _reusable_scans(wanted, places, start_ray)
    unread = [(name, shard) for name, shard in zip(wanted.names, listing.shards, strict=True) if name not in found]
    if unread:
        if found or sum(shard.size for _, shard in unread) > TASK_BYTES:  # else it is over at once
            known = f" ({len(found):,} read before)" if found else ""
            log.info("Indexing %s of %s%s", counted(len(unread), "shard"), source, known)
        found |= _read(wanted, unread, f"{places[-1]}/{wanted.scans_name}", start_ray)
    scans = [found[name] for name in wanted.names]
    _report(wanted, [scan.problem for scan in scans], changed)
    if not any(scan.rows for scan in scans):
        seen = ", ".join(sorted({field for scan in scans for field in scan.fields})) or "none"
        raise UserError(
            f"{source} holds no samples. Fields seen: {seen}. Pick the image's with the dataset key `image:` (--image)."
        )
    folder = f"{places[-1]}/{wanted.index_name}"
    names = wanted.class_names, wanted.class_names_file
    assemble(folder, IndexInputs(listing.home, scans, side, *names, wanted.labelled, source, listing.split is not None))
    return Index(folder, listing.home, signed=listing.signed())


def _reusable_scans(
    wanted: IndexRequest, places: list[str], start_ray: StartRay | None
) -> tuple[dict[str, "Scan"], list[str]]:
    """By name, the scans of shards that are as they were; and the shards that were scanned but have changed."""
    from vitrail.pipeline.index.scans import kept_scans

    now = dict(zip(wanted.names, wanted.listing.shards, strict=True))
    kept = [scan for place in places for scan in kept_scans(f"{place}/{wanted.scans_name}") if scan.name in now]
    found = {scan.name: scan for scan in kept if (scan.size, scan.stamp) == now[scan.name][1:]}
    others = [scan for scan in kept if scan.name not in found]
    indexed = [freshness.Indexed(scan.size, scan.stamp, scan.content, scan.probe) for scan in others]
    unchanged = freshness.unchanged([now[scan.name] for scan in others], indexed, start_ray)
    for scan, same in zip(others, unchanged, strict=True):
        if same:
            found[scan.name] = replace(scan, stamp=now[scan.name].stamp)
    changed = {scan.name for scan in others if scan.name not in found and not scan.problem}
    return found, [shard.url for name, shard in now.items() if name in changed]


def _read(
    wanted: IndexRequest, unread: list[tuple[str, File]], folder: str, start_ray: StartRay | None
) -> dict[str, "Scan"]:
    from vitrail.pipeline.index.scans import scan_shards

    work = partial(scan_shards, folder, wanted.fields)
    first, *rest = _batches(unread)
    large = sum(shard.size for _, shard in unread) > IN_PROCESS_BYTES
    with progress("Indexing", len(unread), "shards") as advance:
        # The first shards are read here, so that a wrong `image` or `label` is refused before all the others are.
        scans = work(first)
        if len(unread) == len(wanted.names) and large and all(scan.wrong_fields for scan in scans):
            raise UserError(f"{storage.redact(first[0][1].url)} {scans[0].problem}.")
        advance(len(scans))
        for done in run_tasks(work, rest, start_ray if large and rest else None):
            scans += done
            advance(len(done))
    return {scan.name: scan for scan in scans}


def _batches(unread: list[tuple[str, File]]) -> Iterator[list[tuple[str, File]]]:
    batch: list[tuple[str, File]] = []
    size = 0
    for name, shard in unread:
        batch.append((name, shard))
        size += shard.size
        if size >= TASK_BYTES or len(batch) == TASK_SHARDS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
