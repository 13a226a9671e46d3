"""Finding files by brace pattern and glob, with the size and stamp that tell whether one has changed."""

import fnmatch
import itertools
import math
import os
import re
import stat
import zlib
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.sources.kinds import is_litter

MAX_EXPANSION = 2_000_000
MAX_BRACES = 16
_DIGITS = re.compile(r"[0-9]+")
_ZEROED = bytes.maketrans(b"123456789", b"000000000")
_RANGE = re.compile(r"(-?\d{1,30})\.\.(-?\d{1,30})(?:\.\.-?(\d{1,30}))?")


class File(NamedTuple):
    """A file's location, with the size and stamp that tell whether it has changed."""

    url: str
    size: int
    stamp: int  # a hash of the file's times, or of its ETag


class Folder(NamedTuple):
    """The direct contents of a folder. `litter` are the hidden files, and those that an operating system leaves."""

    files: dict[str, File]
    folders: list[str]
    litter: list[str]
    unreadable: list[str]  # broken links, pipes and the like


def split_patterns(text: str) -> list[str]:
    """Split a text into patterns as `webdataset` does: `::` joins them, and `${NAME}` is the variable `WDS_NAME`."""
    parts = []
    for piece in re.split(r"::(?=[a-z][a-z0-9]*://)", text):
        is_one = storage.is_remote(piece) and "::" not in storage.redact_url(piece)  # any `::` is in a password
        remaining = [piece]
        while remaining:
            folder, pattern = _split_existing_folder(remaining[0])
            first, *remaining = [pattern] if is_one else re.split(r"::(?![^/]*\])", pattern, maxsplit=1)
            parts.append(folder + re.sub(r"\$\{(\w+)\}", _variable, first))
    return parts


def _split_existing_folder(pattern: str) -> tuple[str, str]:
    """Return the leading folders of an absolute path that exist as written, and so are no pattern, and the rest."""
    end = 0
    if pattern.startswith("/"):
        for boundary in re.finditer(r"/|\Z", pattern):
            if not os.path.isdir(pattern[: boundary.start()] or "/"):
                break
            end = boundary.start()
    return pattern[:end], pattern[end:]


def resolve_patterns(patterns: Iterable[str], base: str | Path = ".") -> tuple[str, ...]:
    """Return the patterns split at `::`, with relative paths made absolute from `base`."""
    return tuple(storage.resolve(part, base) for pattern in patterns for part in split_patterns(pattern))


def _variable(match: re.Match[str]) -> str:
    if (value := os.environ.get(f"WDS_{match[1]}")) is None:
        raise UserError(f"{storage.redact(match.string)}: {match[0]} stands for WDS_{match[1]}, which is not set.")
    return value


def shape(name: str) -> bytes:
    """Return a name with each digit as 0. A folder of many shards has few such shapes."""
    return name.encode("utf-8", "replace").translate(_ZEROED)


def numeric_order(names: Iterable[str]) -> list[str]:
    """Return the names sorted so that 2.tar comes before 10.tar."""
    ordered = sorted(names)
    if len(set(map(shape, ordered))) > 1:  # else the numbers are padded alike
        ordered.sort(key=lambda name: _DIGITS.sub(lambda digits: digits[0].zfill(20), name))
    return ordered


def _stamp(value: object) -> int:
    return zlib.crc32(str(value).encode())


def _local_file(path: str, status: os.stat_result) -> File:
    """Return a local file, stamped with both its modification time and its change time.

    `cp -p`, `rsync` and `touch` can keep or set the modification time. Nothing can set the change time.
    """
    return File(path, status.st_size, _stamp((status.st_mtime_ns, status.st_ctime_ns)))


def _remote_file(url: str, info: dict[str, Any]) -> File:
    return File(url, int(info["size"] or 0), _stamp(info.get("ETag") or info.get("etag") or info.get("mtime")))


def file_at(url: str) -> File | None:
    """Return the file at a location, or None if there is nothing or a folder."""
    try:
        if storage.is_remote(url):
            fs, path = storage.filesystem(url)
            info = storage.retry(url, lambda: fs.info(path))
            return _remote_file(url, info) if info["type"] == "file" else None
        status = os.stat(url)
    except (FileNotFoundError, NotADirectoryError):
        return None
    return _local_file(url, status) if stat.S_ISREG(status.st_mode) else None


def list_folder(url: str) -> Folder:
    """Return what lies directly in a folder, which is nothing if there is no such folder."""
    folder = Folder({}, [], [], [])
    try:
        if storage.is_remote(url):
            fs, path = storage.filesystem(url)
            for info in storage.retry(url, lambda: fs.ls(path, detail=True)):
                name = info["name"].rstrip("/").rpartition("/")[2]
                if info["name"].rstrip("/") == path:
                    continue
                if is_litter(name):
                    folder.litter.append(name)
                elif info["type"] == "file":
                    folder.files[name] = _remote_file(f"{url}/{name}", info)
                else:
                    folder.folders.append(name)
        else:
            with os.scandir(url or "/") as entries:
                for entry in entries:
                    if is_litter(entry.name):
                        folder.litter.append(entry.name)
                    elif entry.is_file():
                        folder.files[entry.name] = _local_file(entry.path, entry.stat())
                    elif entry.is_dir():
                        folder.folders.append(entry.name)
                    else:
                        folder.unreadable.append(entry.name)
    except (FileNotFoundError, NotADirectoryError):
        pass
    folder.folders[:] = numeric_order(folder.folders)
    return folder


def files_at(urls: list[str]) -> Iterator[File | None]:
    """Yield `file_at` of each URL, with one listing in place of many requests to a folder."""
    for folder, group in itertools.groupby(urls, key=lambda url: url.rpartition("/")[0]):
        members = list(group)
        if len(members) > 8 and storage.is_remote(folder) and not is_on_web(folder):
            listed = list_folder(folder).files
            yield from (listed.get(url.rpartition("/")[2]) for url in members)
        else:
            yield from map(file_at, members)


def expand_braces(pattern: str) -> list[str]:
    """Return the names that a pattern such as `train-{000..127}.tar` stands for."""
    if "{" not in pattern:
        return [pattern]
    folder, rest = _split_existing_folder(pattern)
    if "{" not in rest:
        return [pattern]
    from braceexpand import braceexpand

    refusal = UserError(
        f"{storage.redact(pattern)[:200]}: a pattern may have {MAX_BRACES} pairs of braces "
        f"and stand for {MAX_EXPANSION:,} shards at most."
    )
    # The expander builds each range whole, so the ranges are measured before it starts.
    spans = (abs(int(last) - int(first)) // max(int(by or 1), 1) + 1 for first, last, by in _RANGE.findall(rest))
    if rest.count("{") > MAX_BRACES or sum(spans) > MAX_EXPANSION or _expansions(rest) > MAX_EXPANSION:
        raise refusal
    try:
        return [folder + name for name in braceexpand(rest, escape=False)]
    except ValueError:
        raise UserError(f"{storage.redact(pattern)}: the braces do not match.") from None


def _expansions(pattern: str) -> int:
    """Count the names that a pattern stands for: alternatives add, and groups side by side multiply."""
    levels = [[1]]
    for token in re.findall(r"\{[^{},]*\.\.[^{},]*\}|[{},]", pattern):
        if token == "{":
            levels.append([1])
        elif token == "," and len(levels) > 1:
            levels[-1].append(1)
        elif token == "}" and len(levels) > 1:
            alternatives = sum(levels.pop())
            levels[-1][-1] *= alternatives
        elif span := _RANGE.fullmatch(token[1:-1]):
            levels[-1][-1] *= abs(int(span[2]) - int(span[1])) // max(int(span[3] or 1), 1) + 1
        elif re.fullmatch(r"\{[A-Za-z]\.\.[A-Za-z].*", token):
            levels[-1][-1] *= abs(ord(token[1]) - ord(token[4])) + 1
        elif re.fullmatch(r"\{-?\d+\.\.-?\d+(\.\.-?\d+)?\}", token):
            return MAX_EXPANSION + 1  # numbers too long for `_RANGE`
    return math.prod(sum(level) for level in levels)


def is_on_web(url: str) -> bool:
    """Return whether a location is an HTTP or HTTPS URL, whose folder cannot be listed."""
    return url.startswith(("http://", "https://"))


def is_glob(pattern: str) -> bool:
    """Return whether a pattern has wildcards. A web URL never has, since its `?` starts a query."""
    return not is_on_web(pattern) and any(mark in pattern for mark in "*?[")


def glob(pattern: str) -> list[File]:
    """Return the files that match, in numeric order. A folder that is really named `a[1]` is taken as written."""
    parts = pattern.split("/")
    first = next(i for i, part in enumerate(parts) if is_glob(part))
    by_url = {file.url: file for file in _matches("/".join(parts[:first]), parts[first:])}
    return [by_url[url] for url in numeric_order(by_url)]


def _matches(folder: str, parts: list[str]) -> Iterator[File]:
    part, *rest = parts
    if rest and not is_glob(part):
        yield from _matches(f"{folder}/{part}", rest)
        return
    listed = list_folder(folder)
    if part == "**":
        yield from _matches(folder, rest or ["*"])
        for name in listed.folders:
            yield from _matches(f"{folder}/{name}", parts)
    elif rest:
        subfolders = [part] if part in listed.folders else fnmatch.filter(listed.folders, part)
        for name in subfolders:
            yield from _matches(f"{folder}/{name}", rest)
    else:
        yield from (listed.files[name] for name in fnmatch.filter(listed.files, part))


def read_text(url: str, data: bytes | None = None) -> str:
    """Return the text of a UTF-8 file that a user wrote. `data` is its content, where that has been read."""
    try:
        return (storage.read(url) if data is None else data).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{storage.redact(url)} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
