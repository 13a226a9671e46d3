"""The names of an index's images. They are no part of its digest, but outputs that quote them must follow them."""

import functools
import hashlib
import json

import numpy as np

from vitrail.pipeline.index.reader import Index

_MOST_READ = 2**18


def names_digest(index: Index) -> str:
    """Return a hash that changes when an image or a shard is renamed, and not when the folder is moved."""
    if index.samples > _MOST_READ:  # the salt follows the shards' names and bytes, and so their members' names
        return str(index.manifest["salt"])
    return _hash_names(index, index.manifest["check"])


@functools.lru_cache(maxsize=64)
def _hash_names(index: Index, version: str) -> str:
    """Hash every shard's and image's name. `version` keeps two indexes of one folder apart in the cache."""
    names = index.names(np.arange(index.samples))
    shards = index.shard_table()
    columns = shards["name"], shards["samples"], names["key"].to_pylist(), names["file"].to_pylist()
    return hashlib.sha256(json.dumps(columns).encode()).hexdigest()
