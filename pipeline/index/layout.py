"""An index's records and checks, for its writer and its reader. docs/index-format.md describes the files."""

import hashlib
import json
from typing import Any

import numpy as np
from numpy.typing import NDArray

from vitrail.pipeline.rng import scramble

FORMAT = 1
RECORD = np.dtype([("offset", "<u8"), ("length", "<u4"), ("checksum", "<u4"), ("label", "<i4"), ("seal", "<u4")])
KEYS_A_GROUP = 8192
_ODD = np.array([0x9E3779B97F4A7C15, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x27D4EB2F165667C5], np.uint64)


def seals(records: NDArray[np.void], ids: NDArray[np.int64], salt: int) -> NDArray[np.uint32]:
    """Return a hash that ties each record to its place in this index, so that reads notice damage at no extra I/O."""
    words = records.view(np.uint64).reshape(-1, 3)
    mixed = scramble(words[:, 0] + (ids.astype(np.uint64) + np.uint64(salt)) * _ODD[0])
    mixed += words[:, 1] * _ODD[1]
    mixed += (words[:, 2] & np.uint64(0xFFFFFFFF)) * _ODD[2]
    return scramble(mixed).astype(np.uint32)


def label_seals(padded: NDArray[np.int32], ids: NDArray[np.int64], salt: int) -> NDArray[np.int32]:
    """Return a hash that ties each row of labels to its place in this index, whatever its padding."""
    terms = scramble((padded + 1).astype(np.uint64) * _ODD[3]).sum(axis=1, dtype=np.uint64)
    return scramble(terms + (ids.astype(np.uint64) + np.uint64(salt)) * _ODD[0]).astype(np.int32)


def manifest_check(manifest: dict[str, Any]) -> str:
    """Return the checksum of a manifest, which covers all but `format` and the checksum itself."""
    content = {name: value for name, value in manifest.items() if name not in ("format", "check")}
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()
