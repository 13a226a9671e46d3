"""Which outside weights have passed the comparison with their library, remembered in this machine's cache."""

import functools
import hashlib
import json
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError

FORMAT = 1
_LIBRARIES = ("numpy", "pillow", "timm", "torch", "torchvision", "transformers")


def cache_key(digest: str, *settings: Any) -> str:
    """Return a hash of all that decides a verdict: the tensors, their settings, our code and the libraries."""
    return hashlib.sha256(json.dumps([digest, settings, _software()], sort_keys=True).encode()).hexdigest()


def recall(key: str) -> bool | None:
    """Return whether the weights matched in the library's own model (True) or in ours. None if they are new."""
    try:
        return bool(storage.read_json(_file(key), FORMAT)["in_library_model"])
    except (OSError, KeyError, UserError):
        return None


def remember(key: str, in_library_model: bool) -> None:
    """Record that the weights matched their library, and in whose model."""
    with suppress(OSError):  # the comparison is then made again
        storage.write_json(_file(key), FORMAT, {"in_library_model": in_library_model})


def _file(key: str) -> str:
    return str(storage.cache_folder() / "verified-weights" / f"{key}.json")


@functools.cache
def _software() -> list[str]:
    """Return a hash of Vitrail's model code, and the versions of the libraries that a verdict depends on."""
    sources = sorted(Path(__file__).parents[1].rglob("*.py"))
    versions = [hashlib.sha256(b"".join(file.read_bytes() for file in sources)).hexdigest()]
    for library in _LIBRARIES:
        with suppress(metadata.PackageNotFoundError):
            versions.append(f"{library} {metadata.version(library)}")
    return versions
