"""Making the images in an archive or a Parquet file readable by offset, and cataloguing them.

A plain tar file is read where it lies. Anything else is first copied to one uncompressed file, the spool. No member is
ever written under its own name.
"""

import bz2
import gzip
import json
import lzma
import stat
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import IO, Any

import pyarrow as pa
import pyarrow.parquet as pq

from vitrail.cluster import storage
from vitrail.pipeline.index import freshness
from vitrail.pipeline.pack.inputs import Entry, image_entry
from vitrail.pipeline.sources import files, tar
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import Labels, from_value
from vitrail.pipeline.sources.samples import Fields, key_and_field, samples_of

_DECOMPRESSORS: dict[bytes, Any] = {
    b"\x1f\x8b": gzip.open,
    b"BZh": bz2.open,
    b"\xfd7zXZ": lzma.open,
    b"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
}
_DAMAGE = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException, NotImplementedError)
_EXTENSIONS = {b"\x89PNG": "png", b"RIFF": "webp", b"GIF8": "gif", b"BM": "bmp", b"II*": "tiff", b"MM\0": "tiff"}
_LABEL_COLUMNS = ("label", "labels", "fine_label", "cls", "class", "target")


class _HasLabels(Exception):
    """The archive is a WebDataset shard, not class folders."""


def catalogue(image: str | None, label: str | None, job: tuple[File, str]) -> str | None:
    """Write a container's catalogue at `<stem>.jsonl`, unless it is there. Returns its fault, if any."""
    file, stem = job
    if files.file_at(f"{stem}.jsonl"):
        return None
    try:
        if file.url.lower().endswith(".parquet"):
            with _opened(file) as source:
                _catalogue_parquet(pq.ParquetFile(source, buffer_size=1 << 20), stem, image, label)
        else:
            _catalogue_tar(_plain_tar(file, f"{stem}.spool"), stem, image, label)
    except tar.BadShard as error:
        return f"{storage.redact(file.url)} {error}"
    return None


def read_catalogue(stem: str) -> tuple[list[str] | None, Iterator[Entry]]:
    """The class names that the container came with, and its entries."""

    def lines() -> Iterator[Any]:
        fs, path = storage.filesystem(f"{stem}.jsonl")
        with fs.open(path, "rb") as file:
            yield from map(json.loads, file)

    def entry(row: list[Any]) -> Entry:
        label = Labels(tuple(row[5][0]), row[5][1]) if isinstance(row[5], list) else row[5]
        return Entry(*row)._replace(label=label)

    rows = lines()
    return next(rows)["class_names"], map(entry, rows)


@contextmanager
def _catalogue_file(stem: str, class_names: list[str] | None) -> Iterator[IO[str]]:
    with storage.staged(f"{stem}.jsonl") as draft, draft.open("w") as file:
        print(json.dumps({"format": 1, "class_names": class_names}), file=file)
        yield file


@contextmanager
def _opened(file: File) -> Iterator[IO[bytes]]:
    fs, path = storage.filesystem(file.url)
    try:
        with fs.open(path, "rb") as source:
            yield source
    except (*_DAMAGE, OSError) as error:
        if getattr(error, "errno", None) or isinstance(error, PermissionError):  # the disk's fault, not the file's
            raise
        raise tar.BadShard(f"is damaged or cut: {error}") from None


def _plain_tar(file: File, spool: str) -> File:
    with _opened(file) as source:
        start = source.read(8)
        source.seek(0)
        decompress = next((its for magic, its in _DECOMPRESSORS.items() if start.startswith(magic)), None)
        members: Iterator[tuple[str, bytes]]
        if decompress:
            stream = decompress(source)
            members = ((name, data) for name, _, data in tar.members(iter(lambda: stream.read(1 << 20), b"")))
        elif start.startswith(b"PK\x03\x04"):
            members = _zip_members(source)
        else:
            return file
        with storage.staged(spool) as draft, draft.open("wb") as copy:
            copy.writelines(tar.member(name, data) for name, data in members)
            copy.write(tar.END)
            return File(spool, copy.tell(), 0)


def _zip_members(source: IO[bytes]) -> Iterator[tuple[str, bytes]]:
    with zipfile.ZipFile(source) as archive:
        for info in archive.infolist():
            if info.is_dir() or stat.S_ISLNK(info.external_attr >> 16):
                continue
            if info.flag_bits & 1:
                raise tar.BadShard("is encrypted. Unpack it first")
            if info.file_size > tar.MAX_MEMBER_BYTES:
                raise tar.past_limit(info.filename, tar.MAX_MEMBER_BYTES)
            with archive.open(info) as member:
                yield info.filename.replace("\\", "/"), member.read(info.file_size + 1)


def _catalogue_tar(archive: File, stem: str, image: str | None, label: str | None) -> None:
    fields = Fields.of(image, label)
    try:
        if image or label:
            raise _HasLabels
        with _catalogue_file(stem, None) as file:
            _write(file, _class_folder_entries(archive, fields))
    except _HasLabels:
        samples = samples_of(tar.members(freshness.chunks(archive)), fields, Counter())
        with _catalogue_file(stem, None) as file:
            _write(
                file,
                (Entry(s.key, s.field.rpartition(".")[2], archive.url, s.offset, s.length, s.label) for s in samples),
            )


def _write(file: IO[str], entries: Iterable[Entry]) -> None:
    file.writelines(json.dumps(entry) + "\n" for entry in entries)


def _class_folder_entries(archive: File, fields: Fields) -> Iterator[Entry]:
    for name, offset, data in tar.members(freshness.chunks(archive), nested=True):
        if entry := image_entry(name, archive.url, offset, len(data)):
            yield entry
        elif (parts := key_and_field(name)) and parts[1] == "tar":  # ImageNet's archive holds a tar file a class
            inside = (
                image_entry(f"{parts[0]}/{path.removeprefix('./')}", archive.url, offset + start, len(content))
                for path, start, content in tar.members([data])
            )
            yield from filter(None, inside)
        elif parts and any(field.member == parts[1] and field.can_parse(data) for field in fields.labels):
            raise _HasLabels


def _catalogue_parquet(parquet: pq.ParquetFile, stem: str, image: str | None, label: str | None) -> None:
    schema = parquet.schema_arrow
    with_bytes = [field.name for field in schema if _holds_bytes(field.type)]
    image = image or next(iter(with_bytes), None)
    label = label or next((name for name in _LABEL_COLUMNS if name in schema.names), None)
    for what, column, fitting in (("image", image, with_bytes), ("label", label, schema.names)):
        if column not in fitting:
            raise tar.BadShard(f"has no {what} column. Pick one of {', '.join(schema.names)} with --{what}")
    spool = f"{stem}.spool"
    # The catalogue is the outer block: it says that the spool is whole, so it appears last.
    with (
        _catalogue_file(stem, _class_names(schema, label)) as file,
        storage.staged(spool) as draft,
        draft.open("wb") as copy,
    ):
        batches = parquet.iter_batches(batch_size=64, columns=[image, label], use_threads=False)
        for number, row in enumerate(row for batch in batches for row in batch.to_pylist()):
            cell = row[image] if isinstance(row[image], dict) else {"bytes": row[image]}
            if (data := cell["bytes"]) is None:
                raise tar.BadShard(f"has no image bytes in row {number}")
            if len(data) > tar.MAX_MEMBER_BYTES:
                raise tar.past_limit(f"row {number}", tar.MAX_MEMBER_BYTES)
            try:
                value = from_value(row[label])
            except ValueError as error:
                raise tar.BadShard(f"has no label in row {number}: {error}") from None
            name = (cell.get("path") or "").rpartition("/")[2].rpartition(".")[0]
            key = name or f"{stem.rpartition('/')[2]}-{number:07}"
            extension = next((its for magic, its in _EXTENSIONS.items() if data.startswith(magic)), "jpg")
            _write(file, [Entry(key, extension, spool, copy.tell(), len(data), value)])
            copy.write(data)


def _holds_bytes(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return bool(kind.get_field_index("bytes") >= 0)
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind))


def _class_names(schema: pa.Schema, label: str | None) -> list[str] | None:
    """The names of a Hugging Face `ClassLabel` column, or of a list of them."""
    try:
        feature = json.loads(schema.metadata[b"huggingface"])["info"]["features"][label]
        feature = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        return list(map(str, feature["names"]))
    except (TypeError, KeyError, ValueError):
        return None
