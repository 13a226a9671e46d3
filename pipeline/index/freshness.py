"""Whether a shard is still the one that was indexed.

The same size and stamp mean yes, and another size means no. A new stamp alone is what copying does, but also what
rewriting a label does, so then the content decides.
"""

import hashlib
import logging
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.pipeline.sources.files import File

log = logging.getLogger(__name__)

CHUNK_BYTES = 1 << 20
REMOTE_CHUNK_BYTES = 16 << 20
COMPARED_WHOLE_BYTES = 2 << 30  # past this much with new stamps, only the probes are compared
_PROBE_BYTES = 16 << 10
_PROBES_AT_ONCE = 256


class Indexed(NamedTuple):
    size: int
    stamp: int
    content: int  # CRC-32 of the whole shard; -1 for one that could not be read to its end
    probe: int


def chunks(file: File) -> Iterator[bytes]:
    step = REMOTE_CHUNK_BYTES if storage.is_remote(file.url) else CHUNK_BYTES
    for start in range(0, file.size, step):
        yield from storage.read_ranges([(file.url, start, min(start + step, file.size))])


def probes(shards: Sequence[File]) -> list[int]:
    """For each shard, the CRC-32 of its start, its middle and its end."""
    found = []
    for first in range(0, len(shards), _PROBES_AT_ONCE):
        ranges = [
            (url, start, min(start + _PROBE_BYTES, size))
            for url, size, _ in shards[first : first + _PROBES_AT_ONCE]
            for start in (0, size // 2, max(0, size - _PROBE_BYTES))
        ]
        pieces = storage.read_ranges(ranges)
        found += [zlib.crc32(b"".join(pieces[i : i + 3])) for i in range(0, len(pieces), 3)]
    return found


def _content(shard: File) -> int:
    checksum = 0
    for chunk in chunks(shard):
        checksum = zlib.crc32(chunk, checksum)
    return checksum


def unchanged(shards: Sequence[File], indexed: Sequence[Indexed]) -> list[bool]:
    pairs = list(zip(shards, indexed, strict=True))
    same = [now.size == then.size and (now.stamp == then.stamp or then.content >= 0) for now, then in pairs]
    unsure = [i for i, (now, then) in enumerate(pairs) if same[i] and now.stamp != then.stamp]
    if not unsure:
        return same
    # This node remembers a copy that it found equal, since the index itself may be read-only.
    compared = hashlib.sha256(repr([pairs[i] for i in unsure]).encode()).hexdigest()[:32]
    memo = storage.cache_folder() / f"unchanged-{compared}"
    if memo.exists():
        return same
    if sum(shards[i].size for i in unsure) <= COMPARED_WHOLE_BYTES:
        equal = [_content(shards[i]) == indexed[i].content for i in unsure]
    else:
        log.info("%d shards have new times, as copies do. Comparing three pieces of each with the index.", len(unsure))
        equal = [
            probe == indexed[i].probe for i, probe in zip(unsure, probes([shards[i] for i in unsure]), strict=True)
        ]
    for i, is_equal in zip(unsure, equal, strict=True):
        same[i] = is_equal
    if all(equal):
        with suppress(OSError):
            storage.write(str(memo), b"")
    return same
