"""An index's files on this node: each is fetched when it is first needed, and checked against the manifest."""

import hashlib
import json
import mmap
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.layout import FORMAT, manifest_check


class DamagedIndex(UserError):
    """An index's files are not as they were written."""


class IndexFiles:
    """The files of one index, each fetched to this node when it is first read and checked against the manifest."""

    def __init__(self, top: str, home: str, expected: str | None) -> None:
        """`top` holds the manifest, and `home` the shards. `expected` is the digest, if that is known already."""
        self._top, self._home, self._expected = top, home, expected
        self._maps: dict[str, mmap.mmap] = {}

    def damaged(self, what: str) -> DamagedIndex:
        """Return the error for a damaged index, with its remedy. `what` says what is wrong."""
        cached = f" (and this node's copies in {storage.cache_folder()})" if storage.is_remote(self._top) else ""
        return DamagedIndex(
            f"The index {storage.redact(self._top)} is damaged: {what}. "
            f"Delete that folder{cached}, and it will be built again."
        )

    @cached_property
    def manifest(self) -> dict[str, Any]:
        """The contents of `manifest.json`, once they have passed their checksum."""
        try:
            manifest = storage.read_json(f"{self._top}/manifest.json", FORMAT)
        except FileNotFoundError:
            raise self.damaged("manifest.json is missing") from None
        except UserError as error:
            if isinstance(error.__context__, (ValueError, KeyError, TypeError)):  # else it is from a newer release
                raise self.damaged("manifest.json cannot be read") from None
            raise
        if manifest.get("check") != manifest_check(manifest):
            raise self.damaged("manifest.json does not match its checksum")
        if self._expected not in (None, manifest["digest"]):
            raise UserError(
                f"The shards in {storage.redact(self._home)} changed, and were indexed again, while in use."
            )
        return manifest

    def expect_whole(self, sizes: dict[str, int]) -> None:
        """Raise unless `sizes`, a listing of `folder`, shows every file at its full size."""
        for name, size in self.manifest["files"].items():
            if sizes.get(name) != size:
                raise self.damaged(f"{name} is {'cut' if name in sizes else 'missing'}")

    @property
    def folder(self) -> str:
        """The folder of all the files but the manifest."""
        return f"{self._top}/{self.manifest['salt']:016x}"

    def url(self, name: str) -> str:
        """Return the location of one of the index's files."""
        return f"{self.folder}/{name}"

    def array(self, name: str, dtype: DTypeLike, advice: int) -> NDArray[Any]:
        """Return a binary file as a flat, memory-mapped array. `advice` is for `madvise`."""
        if name not in self._maps:
            try:
                path = storage.local_copy(self.url(name), self.manifest["check"])
                if path.stat().st_size != self.manifest["files"][name]:
                    raise self.damaged(f"{name} is cut")
                with path.open("rb") as file:
                    self._maps[name] = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            except FileNotFoundError:
                raise self.damaged(f"{name} is missing") from None
        self._maps[name].madvise(advice)
        return np.frombuffer(self._maps[name], dtype)

    def json(self, name: str) -> dict[str, Any]:
        """Return the contents of a JSON file, once they have passed their checksum."""
        try:
            data = storage.local_copy(self.url(name), self.manifest["check"]).read_bytes()
        except FileNotFoundError:
            raise self.damaged(f"{name} is missing") from None
        if hashlib.sha256(data).hexdigest() != self.manifest["hashes"][name]:
            raise self.damaged(f"{name} does not match its checksum")
        content: dict[str, Any] = json.loads(data)
        return content
