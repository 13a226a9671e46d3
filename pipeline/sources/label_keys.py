"""The ways in which a label file's key may spell the path of its image."""

import re
from collections.abc import Iterator
from functools import cached_property
from typing import Generic, TypeVar
from urllib.parse import parse_qs, unquote

from vitrail.pipeline.sources import kinds
from vitrail.pipeline.sources.labels import plain_name

T = TypeVar("T")

_UPLOAD = re.compile(r"(?:^|.*/upload/(?:\d+/)?)[0-9a-f]{8}-(?=[^/]+$)")  # Label Studio's, before a file's name


def parted(key: str) -> tuple[str, str]:
    """Return a path without its extension, if it has an image's, and that extension."""
    path = re.sub(r"^(\.{0,2}/)+", "", plain_name(key).replace("\\", "/"))
    extension = kinds.extension(path)
    known = extension in kinds.IMAGE_FIELDS or extension in kinds.UNDECODED
    return (path[: -len(extension) - 1], extension) if known else (path, "")


def path_in_url(key: str) -> str:
    """Return the file's path in a key that may be a URL: unquoted, and with no query and no prefix of an upload."""
    path, _, query = key.partition("?")
    if path.endswith("/local-files/"):  # Label Studio gives the path as a parameter
        return parse_qs(query.replace("+", "%2B")).get("d", [key])[0]
    return _UPLOAD.sub("", unquote(path if "/" in path else key))


def loosely(stem: str) -> str:
    """Return a path in one letter case, and without the characters that an upload drops from a file's name."""
    return re.sub(r"[^-\w./]", "", stem.casefold().replace(" ", "_"))


class ByPath(Generic[T]):
    """Values under paths that have no extension, found by a path with fewer or more of the folders in front."""

    def __init__(self) -> None:
        self.exact: dict[str, list[T]] = {}

    def find(self, stem: str) -> list[T]:
        """Return the values of the path that fits best. Call it only once all have been added."""
        return next(filter(None, self._candidates(stem)), [])

    def _candidates(self, stem: str) -> Iterator[list[T] | None]:
        yield self.exact.get(stem)
        yield self._by_ending.get(stem)
        yield from map(self.exact.get, _endings(stem))
        name = stem.rpartition("/")[2]
        if name.isdecimal():  # a spreadsheet drops the zeros in front of a number, and pandas may add `.0`
            number = name.lstrip("0") or "0"
            yield from map(self.exact.get, (number, f"{number}.0"))

    @cached_property
    def _by_ending(self) -> dict[str, list[T]]:
        by_ending: dict[str, list[T]] = {}
        for stem, values in self.exact.items():
            for ending in _endings(stem):
                by_ending.setdefault(ending, []).extend(values)
        return by_ending


def _endings(path: str) -> list[str]:
    """Return `b/c` and `c` for `a/b/c`."""
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(1, len(parts))]
