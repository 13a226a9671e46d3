"""What `pack` is given: a tree of images, or a list of archives or Parquet files."""

import hashlib
import logging
import posixpath
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.sources import files, shards
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import Label
from vitrail.pipeline.sources.samples import IMAGE_FIELDS

log = logging.getLogger(__name__)

MAX_DEPTH = 20
_CONTAINERS = (*shards.ARCHIVES, ".parquet")


class Entry(NamedTuple):
    """One image to pack, and where its bytes lie."""

    path: str  # its key
    extension: str
    url: str
    offset: int
    length: int
    label: Label | None  # None: the folders in `path` say


@dataclass(frozen=True)
class Container:
    """An archive or a Parquet file."""

    file: File
    name: str  # from the folder that holds them all
    split: str


@dataclass(frozen=True)
class Found:
    root: str
    containers: list[Container]  # none for a tree of images
    fingerprint: str  # of every file's name, size and stamp
    size: int


def image_entry(path: str, url: str, offset: int, length: int) -> Entry | None:
    stem, _, extension = path.removeprefix("./").rpartition(".")
    if extension.lower() not in IMAGE_FIELDS or not stem:
        return None
    if any(files.is_litter(part) for part in stem.split("/") if part not in (".", "..")) or stem.endswith("/"):
        return None
    return Entry(stem, extension.lower(), url, offset, length, None)


def walk(root: str, without: str, below: str = "") -> Iterator[tuple[str, File]]:
    """Each file under a folder with its path from there, one folder in memory at a time."""
    folder = f"{root}/{below}".rstrip("/")
    if below.count("/") > MAX_DEPTH:
        raise UserError(f"{storage.redact(folder)} is over {MAX_DEPTH} folders deep. Does a link lead in a circle?")
    if folder == without:
        return
    listed = files.list_folder(folder)
    yield from ((below + name, listed.files[name]) for name in sorted(listed.files))
    for name in listed.folders:
        yield from walk(root, without, f"{below}{name}/")


def find(source: str, dest: str) -> Found:
    """What `source` holds. In a folder with both images and archives, the kind with more bytes counts."""
    if files.file_at(source) or not storage.exists(source):
        return _containers(_matching(source))
    fingerprint, image_bytes, images, containers = hashlib.sha256(), 0, 0, []
    for path, file in walk(source, dest):
        if path.lower().endswith(_CONTAINERS):
            containers.append(file)
        elif image_entry(path, file.url, 0, file.size):
            fingerprint.update(ascii((path, file.size, file.stamp)).encode())
            image_bytes, images = image_bytes + file.size, images + 1
    # img2dataset keeps a Parquet file of metadata beside each archive.
    containers = [file for file in containers if not file.url.lower().endswith(".parquet")] or containers
    if containers and sum(file.size for file in containers) > image_bytes:
        if images:
            log.warning("%s holds archives and %d loose images. The archives are packed.", source, images)
        return _containers(containers, source)
    if not images:
        raise UserError(
            f"{storage.redact(source)} holds no images, archives or Parquet files. "
            "Expected <class>/<image>.jpg, or <split>/<class>/<image>.jpg."
        )
    return Found(source, [], fingerprint.hexdigest(), image_bytes)


def _matching(source: str) -> list[File]:
    found = []
    for pattern in files.resolve_patterns([source]):
        urls = [pattern] if files.file_at(pattern) else files.expand_braces(pattern)
        for url, file in zip(urls, files.files_at(urls), strict=True):
            matched = [file] if file else files.glob(url) if files.is_glob(url) else []
            if not matched:
                raise UserError(f"{storage.redact(url)} does not exist.")
            found += [match for match in matched if file or match.url.lower().endswith(_CONTAINERS)]
    if not found:
        raise UserError(f"{storage.redact(source)} matches no archive or Parquet file. For images, give their folder.")
    return list(dict.fromkeys(found))


def _containers(found: list[File], root: str | None = None) -> Found:
    root = root or posixpath.commonprefix([file.url for file in found]).rpartition("/")[0]
    names = [file.url[len(root) + 1 :] for file in found]
    containers = [Container(file, name, shards.split_of(name) or "") for file, name in zip(found, names, strict=True)]
    described = ascii([(container.name, *container.file[1:]) for container in containers])
    return Found(root, containers, hashlib.sha256(described.encode()).hexdigest(), sum(file.size for file in found))


def class_layout(folders: Iterable[str]) -> dict[str, tuple[str, str | None]]:
    """For each folder that holds images, its split ("" if there are none) and its class (None if it has none)."""
    paths = {folder: [part for part in folder.split("/") if part not in ("", ".", "..")] for folder in folders}
    # An archive usually wraps everything in one folder, with perhaps a picture or two beside the real content.
    start = 0
    while len({parts[start] for parts in paths.values() if parts[start:]}) == 1:
        if not any(parts[start + 1 :] for parts in paths.values()):
            break
        start += 1
    paths = {folder: parts[start:] for folder, parts in paths.items()}
    inner: dict[str, set[str]] = defaultdict(set)
    for parts in paths.values():
        if len(parts) > 1:
            inner[parts[0]].add(parts[1])
    with_images = {parts[0] for parts in paths.values() if len(parts) == 1}
    named = any(map(shards.is_split, inner)) and all(map(shards.split_of, with_images))
    alike = len(inner) > 1 and not with_images and len(set.intersection(*inner.values())) > 1
    if named or (alike and len(inner) <= 3):
        return {folder: (parts[0], parts[1]) if len(parts) > 1 else ("", None) for folder, parts in paths.items()}
    return {folder: ("", parts[0] if parts else None) for folder, parts in paths.items()}


def sibling_classes(root: str) -> set[str]:
    """The classes of the other splits when `root` is one split's folder, so that all get the same numbering."""
    above, _, name = root.rpartition("/")
    if not shards.is_split(name) or above.endswith(":/"):
        return set()
    own = _classes_in(root)
    others = (_classes_in(f"{above}/{split}") for split in files.list_folder(above).folders if shards.is_split(split))
    # A split that shares no name with this one, such as an unlabelled `test/images`, does not hold its classes.
    return set[str]().union(*(names for names in others if names & own))


def _classes_in(split: str) -> set[str]:
    folders = files.list_folder(split).folders
    return {name for name in folders if any(image_entry(path, "", 0, 0) for path, _ in walk(f"{split}/{name}", ""))}
