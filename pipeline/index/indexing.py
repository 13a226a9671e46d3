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
from vitrail.pipeline.sources.captions import TEXT
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import read_class_names
from vitrail.pipeline.sources.samples import Fields
from vitrail.pipeline.sources.shards import FOLDER, Listing, Source
from vitrail.pipeline.tasks import StartRay, run_tasks

if TYPE_CHECKING:
    from vitrail.pipeline.index.scans import Scan
    from vitrail.pipeline.sources.label_files import SideLabels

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
        """Each shard's location, relative to the first shard's folder."""
        return self.listing.names()

    @cached_property
    def fields(self) -> Fields:
        """The members to read as each sample's image and label."""
        label = self.source.label or shards.default_label(self.listing)
        source = self.source
        return Fields.of(source.image, label, source.labels is None, source.label_separator, source.caption)

    @property
    def labelled(self) -> bool:
        """Whether labels are read, from the shards or from a label file."""
        return bool(self.source.labels or self.fields.labels)

    @cached_property
    def class_names_file(self) -> str | None:
        """The location of the `classnames.txt` that goes with the shards, if there is one."""
        return shards.class_names_file(self.listing.home) if self.labelled else None

    @cached_property
    def class_names(self) -> tuple[str, ...] | None:
        """The names in `class_names_file`."""
        return read_class_names(self.class_names_file) if self.class_names_file else None

    @cached_property
    def index_name(self) -> str:
        """The name of the index's folder: a hash of the shards' names and of all that decides their labels."""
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
                *filter(None, [source.caption]),  # that column is no label
            ]
        return "index-" + _hash(self.names, self.fields.identity(), self.class_names, side)

    @property
    def scans_name(self) -> str:
        """The name of the folder of scans, which all indexes that read the same fields share."""
        return "scans-" + _hash(self.fields.identity())

    def places(self, write_under: str | None) -> list[str]:
        """Return the folders in which its index may lie. A new one is written in the last."""
        places = [f"{self.listing.home}/{FOLDER}"]
        if write_under is not None:
            # Shards are named from their folder, and `train/0.tar` is not `test/0.tar`.
            places.append(storage.join(write_under, _hash(self.listing.home)))
        return places

    def side_file(self) -> "SideLabels | None":
        """Read the label file, if there is one."""
        from vitrail.pipeline.sources.label_files import SideLabels

        source = self.source
        if not source.labels:
            return None
        return SideLabels(source.labels, source.label, source.key, source.label_separator, caption=source.caption)


def open_index(source: Source, *, write_under: str | None, start_ray: StartRay | None = None) -> Index:
    """Return the index as `find_index` does, and warn of whatever in the source is neither used nor known clutter."""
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
    """Return a source's index, and the account of what it leaves out.

    That is the up-to-date index beside the shards if there is one, or else one found or built under `write_under`. With
    no `write_under` it is built beside the shards. `start_ray` is called if there is enough to read to want Ray.
    """
    try:
        request = IndexRequest(source, shards.list_shards(source))
        for shard in {
            request.listing.shards[0],
            request.listing.shards[-1],
        }:  # with an index, the next read is a step's
            if shard.size and not source.skip_bad_shards:
                storage.check_readable(shard.url)
        if files.file_at(f"{request.listing.home}/{UNFINISHED}"):
            raise UserError(f"{source} is only partly packed. Run the same `vitrail pack` again to finish it.")
        places = request.places(write_under)
        for place in places:
            index = _fresh_index(f"{place}/{request.index_name}", request, start_ray)
            if index is not None:
                break
        if index is None:
            index = _build(request, places, start_ray)
        account = index.account
        loss = index.manifest.get("loss") or describe_loss(account.lost, index.samples)
        if loss and not source.allow_left_out:
            raise account.refusal(f"{source}: {loss}")
        account.add(request.listing.account)
        return index, account
    except OSError as error:
        if not isinstance(error, PermissionError) and error.errno != errno.EROFS:
            raise
        raise UserError(
            f"Cannot index {source}: {storage.redact(str(error))}. The shards must be readable, and the index needs a "
            "folder to write in. With read-only shards, `vitrail run` builds one under the job's output."
        ) from None


def _fresh_index(folder: str, request: IndexRequest, start_ray: StartRay | None) -> Index | None:
    """Return the index in `folder` if it is whole and its shards have not changed, or else None."""
    if not files.file_at(f"{folder}/manifest.json"):
        return None
    try:
        index = Index(folder, request.listing.home, signed=request.listing.signed())
        if files.is_on_web(folder):  # a web server's listing, if it has one, gives no sizes
            present = {name: files.file_at(index.files.url(name)) for name in index.manifest["files"]}
        else:
            present = dict(files.list_folder(index.files.folder).files)
        index.files.expect_whole({name: file.size for name, file in present.items() if file})
        table = index.shard_table()
    except DamagedIndex as error:
        log.warning("%s It is not used.", str(error).partition(" Delete")[0])
        return None
    now = request.listing.shards
    if [shard.size for shard in now] != table["size"]:
        return None
    if [shard.stamp for shard in now] != table["stamp"]:
        indexed = list(map(freshness.Indexed, table["size"], table["stamp"], table["content"], table["probe"]))
        if not all(freshness.unchanged(now, indexed, start_ray)):
            return None
    _report(request, table["problem"], changed=[])
    return index


def _report(request: IndexRequest, problems: list[str | None], changed: list[str]) -> None:
    """Name every missing and bad shard at once, as an error unless the dataset says to go on without them."""
    listing = request.listing
    bad = [f"{url} is missing" for url in listing.missing]
    bad += [f"{shard.url} {problem}" for shard, problem in zip(listing.shards, problems, strict=True) if problem]
    notes = [f"{url} changed after it was indexed, and was read again" for url in changed]
    lines = [f"  {storage.redact(line)}" for line in (bad + notes)[:MOST_LISTED]]
    if len(bad + notes) > MOST_LISTED:
        lines.append(f"  and {len(bad + notes) - MOST_LISTED:,} more")
    listed = "\n".join(lines)
    count = f"{len(bad):,} of {len(listing.shards) + len(listing.missing):,} shards of {request.source}"
    if all(problems):
        raise UserError(f"No shard of {request.source} can be used:\n{listed}")
    if bad and not request.source.skip_bad_shards:
        raise UserError(
            f"{count} cannot be used:\n{listed}\n"
            "Replace them, or go on without them with the dataset key `skip_bad_shards: true` (--skip-bad-shards)."
        )
    if bad:
        log.warning("Going on without %s:\n%s", count, listed)
    elif notes:
        log.warning("The index of %s was out of date:\n%s", request.source, listed)


def _build(request: IndexRequest, places: list[str], start_ray: StartRay | None) -> Index:
    # pyarrow is imported only to build: a fresh index is opened without it.
    from vitrail.pipeline.index.assemble import IndexInputs, assemble

    source, listing, side = request.source, request.listing, request.side_file()
    if side and not (side.has_labels or side.has_captions):
        raise UserError(f"{side.name} has splits and no labels. `label:` (--label) picks the column of the labels.")
    scans = scans_of(request, places, start_ray)
    if not any(scan.rows for scan in scans):
        seen = ", ".join(sorted({field for scan in scans for field in scan.fields})) or "none"
        raise UserError(
            f"{source} holds no samples. Fields seen: {seen}. Pick the image's with the dataset key `image:` (--image)."
        )
    folder = f"{places[-1]}/{request.index_name}"
    names = request.class_names, request.class_names_file
    labelled = side.has_labels if side else request.labelled and not _are_captioned_only(scans, source)
    assemble(folder, IndexInputs(listing.home, scans, side, *names, labelled, source, listing.split is not None))
    return Index(folder, listing.home, signed=listing.signed())


def _are_captioned_only(scans: list["Scan"], source: Source) -> bool:
    """Return whether the shards have captions in place of labels. They must all be alike."""
    without = [scan.name for scan in scans if scan.is_captioned_only]
    with_labels = [scan.name for scan in scans if scan.rows and not scan.is_captioned_only]
    if without and with_labels:
        raise UserError(
            f"In {source}, {with_labels[0]} has labels and {without[0]} has only captions. Give `label: none` "
            "(--label none) to use the captions alone, or list only the shards that have labels."
        )
    return bool(without)


def scans_of(
    request: IndexRequest, places: list[str], start_ray: StartRay | None, with_captions: bool = False
) -> list["Scan"]:
    """Return each shard's scan, after reading the shards that have none. `with_captions` wants their addresses."""
    by_name, changed = _reusable_scans(request, places, start_ray, with_captions)
    pairs = zip(request.names, request.listing.shards, strict=True)
    unread = [(name, shard) for name, shard in pairs if name not in by_name]
    if unread:
        if by_name or sum(shard.size for _, shard in unread) > TASK_BYTES:  # else it is over at once
            known = f" ({len(by_name):,} read before)" if by_name else ""
            log.info("Indexing %s of %s%s", counted(len(unread), "shard"), request.source, known)
        by_name |= _read(request, unread, f"{places[-1]}/{request.scans_name}", start_ray)
    scans = [by_name[name] for name in request.names]
    _report(request, [scan.problem for scan in scans], changed)
    return scans


def _reusable_scans(
    request: IndexRequest, places: list[str], start_ray: StartRay | None, with_captions: bool
) -> tuple[dict[str, "Scan"], list[str]]:
    """Return the scans of unchanged shards by name, and the URLs of the shards that have changed since their scans."""
    from vitrail.pipeline.index.scans import kept_scans

    now = dict(zip(request.names, request.listing.shards, strict=True))
    stored = [scan for place in places for scan in kept_scans(f"{place}/{request.scans_name}") if scan.name in now]
    wanted = request.fields.caption or TEXT
    # Where the captions are also decides whether a shard needs labels.
    stored = [scan for scan in stored if scan.caption == wanted or not (with_captions or scan.problem)]
    reusable = {scan.name: scan for scan in stored if (scan.size, scan.stamp) == now[scan.name][1:]}
    others = [scan for scan in stored if scan.name not in reusable]
    indexed = [freshness.Indexed(scan.size, scan.stamp, scan.content, scan.probe) for scan in others]
    unchanged = freshness.unchanged([now[scan.name] for scan in others], indexed, start_ray)
    for scan, same in zip(others, unchanged, strict=True):
        if same:
            reusable[scan.name] = replace(scan, stamp=now[scan.name].stamp)
    changed = {scan.name for scan in others if scan.name not in reusable and not scan.problem}
    return reusable, [shard.url for name, shard in now.items() if name in changed]


def _read(
    request: IndexRequest, unread: list[tuple[str, File]], folder: str, start_ray: StartRay | None
) -> dict[str, "Scan"]:
    from vitrail.pipeline.index.scans import scan_shards

    work = partial(scan_shards, folder, request.fields)
    first, *rest = _batches(unread)
    large = sum(shard.size for _, shard in unread) > IN_PROCESS_BYTES
    with progress("Indexing", len(unread), "shards") as advance:
        # The first shards are read here, so that a wrong `image` or `label` is refused before all the others are.
        scans = work(first)
        if len(unread) == len(request.names) and large and all(scan.wrong_fields for scan in scans):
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
