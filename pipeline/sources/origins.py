"""The source path of each image in a packed shard. A key cannot hold it, since a dot would end the key."""

import re

from vitrail.cluster import storage
from vitrail.pipeline.sources.shards import ORIGINS

FORMAT = 1


def _location(shard: str) -> str:
    folder, _, name = shard.rpartition("/")
    return f"{folder}/{ORIGINS}/{name.removesuffix('.tar')}.json"


def write(shard: str, paths: dict[str, str], readers: storage.Readers) -> None:
    """Store the source path of each of a shard's images, by key."""
    storage.write_json(_location(shard), FORMAT, {"files": paths}, readers)


def is_packed(shard: str) -> bool:
    """Return whether `pack` wrote this shard."""
    return re.search(r"/shard-\d{6,}\.tar$", shard) is not None and storage.exists(_location(shard))


def read(shard: str) -> dict[str, str]:
    """Return the source path of each of a shard's images, by key. A shard that `pack` did not write has none."""
    if not is_packed(shard):
        return {}
    paths: dict[str, str] = storage.read_json(_location(shard), FORMAT)["files"]
    return paths
