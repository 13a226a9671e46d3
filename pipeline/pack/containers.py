"""Making the images in an archive or a Parquet file readable by offset, and cataloguing them.

A plain tar file is read where it lies. The content of anything else is copied to one uncompressed file, the spool. No
member is ever written under its own name.
"""

import bz2
import gzip
import json
import lzma
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import IO, Any

import pyarrow as pa

from vitrail.cluster import storage
from vitrail.errors import Outage
from vitrail.pipeline.index import freshness
from vitrail.pipeline.pack import parquet, texts
from vitrail.pipeline.pack.inputs import Entry, image_entry, is_label_file, stems_of
from vitrail.pipeline.pack.options import PackOptions
from vitrail.pipeline.pack.unusable import account_for_unusable, is_unusable
from vitrail.pipeline.sources import files, kinds, origins, tar
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.captions import MAX_CAPTION_BYTES
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import LabelField, Labels, is_none, label_fields
from vitrail.pipeline.sources.samples import Fields, key_and_field, samples_of

FORMAT = 3
_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException, NotImplementedError)

Member = tuple[str, int, bytes]  # name, offset and content
Keep = Callable[[bytes], int]  # adds bytes to the spool, and returns their offset


class _HasLabels(Exception):
    """The archive is a WebDataset shard, not folders of images."""


@dataclass
class Catalogue:
    """A record of what a container holds beside its images, which are the lines of `<stem>.jsonl`."""

    in_folders: bool = False  # else its images are samples or rows
    class_names: list[str] | None = None
    label_files: dict[str, str] = field(default_factory=dict)  # by path, the bytes as Latin-1
    account: Account = field(default_factory=Account)  # of all but the images and the label files
    unusable: dict[str, int] = field(default_factory=dict)  # by folder, how many images cannot be packed
    texts: dict[str, str] = field(default_factory=dict)  # the captions and fields in folders, as `label_files`
    is_captioned_only: bool = False  # whether its samples or rows have captions in place of labels


def catalogue(options: PackOptions, spools: storage.Readers | None, job: tuple[File, str]) -> str | None:
    """Write a container's catalogue at `stem`, unless it is there. Returns its fault, if any.

    `spools` says who may read the spool. With None, none is written.
    """
    file, stem = job
    if files.file_at(f"{stem}.json"):
        return None
    try:
        if file.url.lower().endswith(".parquet"):
            result = Catalogue()
            with _opened(file) as source, _spool(stem, spools) as keep:
                rows = parquet.ParquetImages(source, options, result.account)
                result.class_names, result.is_captioned_only = rows.class_names, rows.is_captioned_only
                _write(stem, rows.entries(f"{stem}.spool", keep))
        else:
            try:
                result = _catalogue_archive(file, stem, spools, options, in_folders=not options.image)
            except _HasLabels:
                result = _catalogue_archive(file, stem, spools, options, in_folders=False)
    except tar.BadShard as error:
        return f"{storage.redact(file.url)} {error}"
    # This file says that the others are whole, so it appears last.
    storage.write_json(f"{stem}.json", FORMAT, {**vars(result), "account": result.account.to_json()})
    return None


def read_catalogue(stem: str) -> Catalogue:
    """Return the catalogue that `catalogue` wrote at `stem`."""
    stored = storage.read_json(f"{stem}.json", FORMAT)
    del stored["format"]
    stored["account"] = Account.from_json(stored["account"])
    return Catalogue(**stored)


def read_entries(stem: str, held: Catalogue, options: PackOptions) -> Iterator[Entry]:
    """Yield the images of the container that was catalogued at `stem`."""
    with storage.open_file(f"{stem}.jsonl") as file:
        for row in map(json.loads, file):
            if isinstance(row[5], list):  # `Entry.label`: JSON has turned a `Labels` into a list
                row[5] = Labels(tuple(row[5][0]), *row[5][1:])
            entry = Entry(*row)
            if held.texts:
                paths = texts.paths_beside(entry, held.texts, options)
                members = {member: held.texts[path].encode("latin-1") for member, path in paths.items()}
                entry = texts.with_members(entry, members, options)
            yield entry


def _write(stem: str, entries: Iterable[Entry]) -> None:
    with storage.staged(f"{stem}.jsonl") as draft, draft.open("w") as file:
        file.writelines(json.dumps(entry) + "\n" for entry in entries)


@contextmanager
def _spool(stem: str, spools: storage.Readers | None) -> Iterator[Keep]:
    """Yield a function that appends bytes to the spool and returns their offset.

    With `spools` None it stores nothing: a survey needs no image's bytes, and so no room for them.
    """
    if spools is None:
        yield lambda data: 0
        return
    with storage.staged(f"{stem}.spool", spools) as draft, draft.open("wb") as copy:

        def append(data: bytes) -> int:
            offset = copy.tell()
            copy.write(data)
            return offset

        yield append


@contextmanager
def _opened(file: File) -> Iterator[IO[bytes]]:
    """Open a container, and turn the errors that mean it is damaged into `BadShard`."""
    try:
        with storage.open_file(file.url) as source:
            yield source
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, Outage):  # the disk's fault, not the file's
            raise
        raise tar.BadShard(f"is damaged or cut: {error}") from None


def _catalogue_archive(
    file: File, stem: str, spools: storage.Readers | None, options: PackOptions, in_folders: bool
) -> Catalogue:
    result = Catalogue(in_folders)
    with ExitStack() as stack:
        source, url = stack.enter_context(_opened(file)), file.url
        if (unpacked := _unpacked(source, result.account)) is None:
            members = tar.members(freshness.chunks(file), in_folders, result.account)
        else:
            keep, url = stack.enter_context(_spool(stem, spools)), f"{stem}.spool"
            members = ((name, keep(data), data) for name, data in unpacked)
        if in_folders:
            _write(stem, _folder_entries(members, url, options, result))
        else:
            _write(stem, _sample_entries(members, url, options, result, origins.read(file.url)))
    return result


def _unpacked(source: IO[bytes], account: Account) -> Iterator[tuple[str, bytes]] | None:
    """Return the (name, bytes) of each member of a compressed archive, or None for a plain tar file."""
    start = source.read(8)
    source.seek(0)
    for magic, decompress in _DECOMPRESSORS.items():
        if start.startswith(magic):
            stream = decompress(source)
            chunks = iter(partial(stream.read, 1 << 20), b"")
            return ((name, data) for name, _, data in tar.members(chunks, account=account))
    return _zip_members(source, account) if start.startswith(b"PK\x03\x04") else None


def _zip_members(source: IO[bytes], account: Account) -> Iterator[tuple[str, bytes]]:
    try:
        archive = zipfile.ZipFile(source, metadata_encoding="utf-8")  # macOS and Linux write it and do not say so
    except UnicodeDecodeError:
        archive = zipfile.ZipFile(source)
        account.doubt("A zip file's names are not UTF-8, and are read as code page 437. If they look wrong, unpack it.")
    with archive:
        for info in archive.infolist():
            name = info.filename.replace("\\", "/")
            if name.endswith("/"):
                continue
            if stat.S_ISLNK(info.external_attr >> 16):
                account.pass_over(name, tar.LINKS)
                continue
            if info.flag_bits & 1:
                raise tar.BadShard("is encrypted. Unpack it first")
            if info.file_size > tar.MAX_MEMBER_BYTES:
                raise tar.past_limit(info.filename, tar.MAX_MEMBER_BYTES)
            with archive.open(info) as member:
                yield name, member.read(info.file_size + 1)


def _sample_entries(
    members: Iterable[Member], url: str, options: PackOptions, result: Catalogue, paths: dict[str, str]
) -> Iterator[Entry]:
    fields = Fields.of(options.image, options.label, options.labels is None, options.label_separator, options.caption)
    for sample in samples_of(members, fields, Counter(), result.account, drops_fields=True):
        result.account.used -= 1  # an image counts once it is known to be packed
        result.is_captioned_only = bool(fields.labels) and sample.label is None
        file = paths.get(sample.key) or f"{sample.key}.{sample.field}".removeprefix("./")
        entry = Entry(
            sample.key, sample.field.rpartition(".")[2], url, sample.offset, sample.length, sample.label, file
        )
        yield texts.with_members(entry, {name: content.data for name, content in sample.texts.items()}, options)


def _folder_entries(members: Iterable[Member], url: str, options: PackOptions, result: Catalogue) -> Iterator[Entry]:
    """Yield the images of an archive of folders, and note its other members in `result`.

    Raises `_HasLabels` at a member that is a sample's label, since the archive is then a WebDataset shard.
    """
    label_is_named = isinstance(options.label, str) and not options.labels and not is_none(options.label)
    fields: tuple[LabelField, ...] = label_fields(options.label if label_is_named else None)
    suffixes = tuple(f".{member}" for member in texts.text_members(options))
    stems, unusable, found_texts = set(), [], {}
    for name, offset, data in members:
        parts = key_and_field(name)
        if entry := image_entry(name, url, offset, len(data)):
            stems.add(entry.path)
            yield entry
        elif is_unusable(name, data[:12]):
            unusable.append(name.removeprefix("./"))
        elif is_label_file(name):
            result.label_files[name.removeprefix("./")] = data.decode("latin-1")
        elif parts and parts[1] == "tar":  # ImageNet's archive holds a tar file a class
            inside = tar.members([data], account=result.account)
            moved = (
                (f"{parts[0]}/{path.removeprefix('./')}", offset + start, content) for path, start, content in inside
            )
            yield from _folder_entries(moved, url, options, result)
        elif (
            parts
            and not kinds.is_clutter(name)
            and any(
                candidate.member in (parts[1], kinds.extension(name))
                and (label_is_named or candidate.can_parse(data, options.label_separator))
                for candidate in fields
            )
        ):
            raise _HasLabels
        elif name.lower().endswith(suffixes) and len(data) <= MAX_CAPTION_BYTES:
            found_texts[name.removeprefix("./")] = data.decode("latin-1")
        else:
            result.account.pass_over(name)
    for name, text in found_texts.items():
        if stems.isdisjoint(stems_of(name)):
            result.account.pass_over(name)
        else:
            result.texts[name] = text
            result.account.used += 1
    account_for_unusable(unusable, stems, result.account, result.unusable)
