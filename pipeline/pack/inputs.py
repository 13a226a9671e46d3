"""What `pack` is given: a tree of images, or a list of archives or Parquet files."""

import hashlib
import posixpath
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index import freshness
from vitrail.pipeline.sources import files, kinds, series, shards
from vitrail.pipeline.sources.account import Account, some
from vitrail.pipeline.sources.class_names import spelling_key
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.sources.labels import Label, plain_name
from vitrail.pipeline.sources.splits import is_split_name, split_of

MAX_DEPTH = 20
_CONTAINERS = (*kinds.ARCHIVES, ".parquet")
_LABEL_FILE = re.compile(
    r"(?:.*/)?(?:(?:labels?|metadata|_classes)\.(?:csv|tsv|jsonl|json|parquet|xlsx|xls|ods)|val_annotations\.txt)",
    re.IGNORECASE,
)


class Entry(NamedTuple):
    """One image to pack, and where its bytes lie."""

    path: str  # its key
    extension: str
    url: str
    offset: int
    length: int
    label: Label | None  # None: its folder or a label file says
    file: str | None  # its path within the source, if it has one
    split: str = ""  # as a column of its Parquet file gives it
    caption: str | None = None  # a line for each; empty where its source has one that is blank or no text
    fields: str | None = None  # a JSON object


@dataclass(frozen=True)
class Container:
    """An archive or a Parquet file."""

    file: File
    name: str  # from the folder that holds them all
    split: str

    @property
    def stem(self) -> str:
        """The name without its archive or Parquet extension."""
        return next((self.name[: -len(end)] for end in _CONTAINERS if self.name.lower().endswith(end)), self.name)


@dataclass(frozen=True)
class Found:
    """The listing of a source: its containers or its loose images, with fingerprints that show when it changes."""

    root: str
    containers: list[Container]  # none for a tree of images
    fingerprint: str  # of the name, size and stamp of every image, or of every container
    size: int
    label_files: dict[str, File]  # by path: those named as label files are
    readers: storage.Readers  # who may read all of its images
    class_names_file: str | None
    labels_fingerprint: str  # of all else that decides the labels
    strays: str = ""  # a fingerprint of the names of all else
    without: Collection[str] = ()
    siblings: dict[str, set[str]] = field(default_factory=dict)  # the class folders of the splits beside it

    @property
    def is_folder(self) -> bool:
        """Whether the source is a folder, and not a file or a pattern."""
        return bool(self.strays)


def is_label_file(path: str) -> bool:
    """Return whether a file has a usual name for a label file, such as `labels.csv` or `metadata.jsonl`."""
    return _LABEL_FILE.fullmatch(path) is not None and not kinds.is_clutter(path)


def image_entry(path: str, url: str, offset: int, length: int, label: Label | None = None) -> Entry | None:
    """Return the entry for a file, or None if its name is not an image's."""
    if not kinds.is_image(path):
        return None
    path = path.removeprefix("./")
    stem, _, extension = path.rpartition(".")
    return Entry(stem, extension.lower(), url, offset, length, label, path)


def stems_of(path: str) -> list[str]:
    """Return the images that a file may belong to: `a.en.txt` is for `a.en` or for `a`."""
    folder, slash, name = path.rpartition("/")
    parts = name.split(".")
    return [folder + slash + ".".join(parts[:end]) for end in range(len(parts) - 1, 0, -1)]


def walk(root: str, account: Account, without: Collection[str] = (), below: str = "") -> Iterator[dict[str, File]]:
    """Yield the files of each folder, by their paths from `root`. Broken links and empty folders go into `account`."""
    folder = f"{root}/{below}".rstrip("/")
    if below.count("/") > MAX_DEPTH:
        raise UserError(f"{storage.redact(folder)} is over {MAX_DEPTH} folders deep. Does a link lead in a circle?")
    if below and (folder in without or below.rstrip("/").rpartition("/")[2] in (shards.FOLDER, shards.ORIGINS)):
        return
    listed = files.list_folder(folder)
    account.clutter += len(listed.litter)
    for name in sorted(listed.unreadable):
        account.pass_over(below + name, "a broken link, or no plain file")
    if below and not (listed.files or listed.folders or listed.unreadable):
        account.leave_out("folder", "empty", below.rstrip("/"))
    yield {below + name: listed.files[name] for name in sorted(listed.files)}
    for name in listed.folders:
        yield from walk(root, account, without, f"{below}{name}/")


def images_in(folder: str, account: Account) -> Iterator[File]:
    """Yield every image at any depth, in a fixed order. All else goes into `account`."""
    for listed in walk(folder, account):
        for path, file in listed.items():
            if kinds.is_image(path):
                account.used += 1
                yield file
            else:
                account.pass_over(path)


def find(source: str, without: Collection[str] = (), suffixes: tuple[str, ...] = (), dest: str | None = None) -> Found:
    """Return what `source` holds. In a folder with both images and archives, the kind with more bytes counts.

    `without` are folders to stay out of. Files that end in `suffixes` hold an image's label or captions. `dest` is
    where copies will go.
    """

    def readers_of(urls: Iterable[str]) -> storage.Readers:
        return storage.readers_of(urls, dest) if dest else storage.OWNER

    if files.file_at(source) or not storage.exists(source):
        matched = _matching(source)
        root = posixpath.commonprefix([file.url for file in matched]).rpartition("/")[0]
        names_file = shards.class_names_file(matched[0].url.rpartition("/")[0])
        readers = readers_of(file.url for file in matched)
        return Found(root, *_described(matched, root), {}, readers, names_file, _hash_of([_content_of(names_file)]))
    fingerprint, sidecars, strays = hashlib.sha256(), hashlib.sha256(), hashlib.sha256()
    image_bytes, folders, containers, label_files = 0, set(), [], {}
    account, readers = Account(), readers_of([source])
    for listed in walk(source, account, without):
        if readers != storage.OWNER:
            readers &= readers_of(file.url for path, file in listed.items() if kinds.is_image(path))
        stems = {path.rpartition(".")[0] for path in listed if kinds.is_image(path)}
        for path, file in listed.items():
            if kinds.is_image(path):
                fingerprint.update(ascii((path, file.size, file.stamp)).encode())
                image_bytes += file.size
                folders.add(file.url.rpartition("/")[0])
                continue
            account.pass_over(path)
            strays.update(ascii(path).encode())
            if is_label_file(path):
                label_files[path] = file
            elif path.lower().endswith(_CONTAINERS):
                containers.append(file)
            elif path.lower().endswith(suffixes) and not stems.isdisjoint(stems_of(path)):
                readers &= readers_of([file.url])
                sidecars.update(ascii((path, file.size, file.stamp)).encode())
    strays.update(ascii(account.warnings).encode())  # broken links and empty folders
    # img2dataset keeps a Parquet file of metadata beside each archive, or beside each folder of images.
    containers = [file for file in containers if file.url.removesuffix(".parquet") not in folders]
    containers = [file for file in containers if not file.url.lower().endswith(".parquet")] or containers
    if not folders and not containers:  # then a metadata.parquet must hold the images itself
        containers = [label_files.pop(path) for path in list(label_files) if path.lower().endswith(".parquet")]
    siblings: dict[str, set[str]] = {}
    if containers and sum(file.size for file in containers) > image_bytes:
        _expect_one_version(containers, source)
        described, digest, size = _described(containers, source)
        readers = readers_of([source, *(file.url for file in containers)])
        names_file = shards.class_names_file(containers[0].url.rpartition("/")[0])
    elif folders:
        described, digest, size = [], fingerprint.hexdigest(), image_bytes
        names_file, siblings = shards.class_names_file(source), sibling_classes(source)
    else:
        raise UserError(
            f"{storage.redact(source)} holds no images, archives or Parquet files. "
            + " ".join(["Expected <class>/<image>.jpg, or <split>/<class>/<image>.jpg.", *account.warnings])
        )
    labels_fingerprint = _hash_of(
        [
            sidecars.hexdigest(),
            _content_of(names_file),
            [(path, freshness.sha256(file)) for path, file in label_files.items()],
            [(split, sorted(names)) for split, names in siblings.items()],
        ]
    )
    return Found(
        source,
        described,
        digest,
        size,
        label_files,
        readers,
        names_file,
        labels_fingerprint,
        strays.hexdigest(),
        without,
        siblings,
    )


def _content_of(url: str | None) -> bytes | None:
    return storage.read(url) if url else None


def _hash_of(parts: list[object]) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()


def account_for_others(found: Found, source: str, account: Account, labels: str | None) -> list[str]:
    """Put into `account` what lies beside the containers, label files aside. Return those that are missing."""
    urls, globs = {container.file.url for container in found.containers}, []
    if found.is_folder:
        listings = (item for listed in walk(source, account, found.without) for item in listed.items())
        others = {path: file for path, file in listings if file.url not in urls and path not in found.label_files}
        gaps = series.gaps(urls)
    else:
        patterns = (url for pattern in files.resolve_patterns([source]) for url in files.expand_braces(pattern))
        globs = [] if files.file_at(source) else list(filter(files.is_glob, patterns))
        matched = (file for pattern in globs for file in files.glob(pattern))
        others = {file.url.rpartition("/")[2]: file for file in matched if file.url not in urls}
        gaps = series.gaps_in_glob(list(urls))
    for path, file in others.items():
        if file.url == labels:
            account.used += 1
        elif file.url.removesuffix(".parquet") + ".tar" in urls:
            account.clutter += 1
        else:
            account.pass_over(path, "beside archives or Parquet files, which hold more and are packed in their place")
    if not (found.is_folder or globs):  # the files were named one by one
        return []
    missing, perhaps = shards.missing_shards(sorted(urls), gaps)
    account.doubt(*series.describe(missing + perhaps))
    return missing


def _matching(source: str) -> list[File]:
    """Return the files that a path or pattern names. A glob matches only archives and Parquet files."""
    archives = []
    for pattern in files.resolve_patterns([source]):
        urls = [pattern] if files.file_at(pattern) else files.expand_braces(pattern)
        for url, file in zip(urls, files.files_at(urls), strict=True):
            if file:
                archives.append(file)
                continue
            matched = files.glob(url) if files.is_glob(url) else []
            if not matched:
                raise UserError(f"{storage.redact(url)} does not exist.")
            archives += [match for match in matched if match.url.lower().endswith(_CONTAINERS)]
    if not archives:
        raise UserError(f"{storage.redact(source)} matches no archive or Parquet file. For images, give their folder.")
    return list(dict.fromkeys(archives))


def _described(archives: list[File], root: str) -> tuple[list[Container], str, int]:
    """Return the files as containers, with their fingerprint and their total size."""
    names = [file.url[len(root) + 1 :] for file in archives]
    containers = [Container(file, name, split_of(name) or "") for file, name in zip(archives, names, strict=True)]
    described = ascii([(container.name, *container.file[1:]) for container in containers])
    return containers, hashlib.sha256(described.encode()).hexdigest(), sum(file.size for file in archives)


def _expect_one_version(containers: list[File], root: str) -> None:
    """Raise UserError if a split's Parquet files lie in several folders.

    A hub dataset keeps each configuration in a folder, and they often hold the same images.
    """
    homes = defaultdict(set)
    for file in containers:
        name = file.url[len(root) + 1 :]
        if name.lower().endswith(".parquet") and (split := split_of(name)):
            *above, _ = name.split("/")
            plain = [part for part in above if not (split_of(part) or "=" in part or part.isdecimal())]
            homes[split].add("/".join(plain))
    for split, folders in homes.items():
        if len(folders) > 1:
            where, versions = storage.redact(root), sorted(folder or "." for folder in folders)
            raise UserError(
                f"{where} has a split {split} in each of {some(versions)}, as a dataset with several configurations "
                f"does. Give the one to pack, such as {where}/{versions[-1]}. '{where}/**/*.parquet' joins them all."
            )


def sibling_splits(root: str) -> list[str]:
    """Return the folders of the splits beside `root`, and itself, if it is one split's folder."""
    above, _, name = root.rpartition("/")
    if not is_split_name(name) or above.endswith(":/"):
        return []
    try:
        return [f"{above}/{split}" for split in files.list_folder(above).folders if is_split_name(split)]
    except PermissionError:
        return []


def sibling_classes(root: str) -> dict[str, set[str]]:
    """Return the class folders of each split beside `root`, so that all get the same numbering."""
    by_split = {split.rpartition("/")[2]: _classes_in(split) for split in sibling_splits(root)}
    own = set(map(spelling_key, by_split.get(root.rpartition("/")[2], ())))
    # A split that shares no name with this one, such as an unlabelled `test/images`, does not hold its classes.
    return {split: names for split, names in by_split.items() if own.intersection(map(spelling_key, names))}


def _classes_in(split: str) -> set[str]:
    names = files.list_folder(split).folders
    return {plain_name(name) for name in names if any(images_in(f"{split}/{name}", Account()))}
