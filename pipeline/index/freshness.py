"""Whether a shard is still the one that was indexed.

The same size and stamp mean yes, and another size means no. A new stamp alone is what copying does, but also what
rewriting a label does, so then the whole content decides. Each node remembers what it has read, since the index may be
read-only.
"""

import hashlib
import zlib
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.pipeline.progress import progress
from vitrail.pipeline.sources.files import File
from vitrail.pipeline.tasks import StartRay, run_tasks

CHUNK_BYTES = 1 << 20
REMOTE_CHUNK_BYTES = 16 << 20
IN_PROCESS_BYTES = 4 << 30  # less is read sooner than Ray starts
_PROBE_BYTES = 16 << 10
_PROBES_AT_ONCE = 256


class Indexed(NamedTuple):
    """A shard as it was when it was indexed."""

    size: int
    stamp: int
    content: int  # CRC-32 of the whole shard; -1 for one that could not be read to its end
    probe: int


def chunks(file: File) -> Iterator[bytes]:
    """Yield a file's bytes in order, some megabytes at a time."""
    step = REMOTE_CHUNK_BYTES if storage.is_remote(file.url) else CHUNK_BYTES
    for start in range(0, file.size, step):
        yield from storage.read_ranges([(file.url, start, min(start + step, file.size))])


def probes(shards: Sequence[File]) -> list[int]:
    """Return, for each shard, one CRC-32 of its start, its middle and its end."""
    checksums = []
    for first in range(0, len(shards), _PROBES_AT_ONCE):
        ranges = [
            (url, start, min(start + _PROBE_BYTES, size))
            for url, size, _ in shards[first : first + _PROBES_AT_ONCE]
            for start in (0, size // 2, max(0, size - _PROBE_BYTES))
        ]
        pieces = storage.read_ranges(ranges)
        checksums += [zlib.crc32(b"".join(pieces[i : i + 3])) for i in range(0, len(pieces), 3)]
    return checksums


def sha256(file: File) -> str:
    """Return a hash of a file's content."""
    content = hashlib.sha256()
    for chunk in chunks(file):
        content.update(chunk)
    return content.hexdigest()


def unchanged(shards: Sequence[File], indexed: Sequence[Indexed], start_ray: StartRay | None = None) -> list[bool]:
    """Return whether each shard has the content that was indexed."""
    pairs = list(zip(shards, indexed, strict=True))
    same = [shard.size == record.size and shard.stamp == record.stamp for shard, record in pairs]
    unsure = [
        i
        for i, (shard, record) in enumerate(pairs)
        if not same[i] and shard.size == record.size and record.content >= 0
    ]
    contents = {shards[i]: _remembered(shards[i]) for i in unsure}
    unread = [i for i in unsure if contents[shards[i]] is None]
    # Three small pieces show most changes, and spare reading the rest.
    probed = zip(unread, probes([shards[i] for i in unread]), strict=True)
    contents |= _read_contents([shards[i] for i, probe in probed if probe == indexed[i].probe], start_ray)
    for i in unsure:
        same[i] = contents[shards[i]] == indexed[i].content
    return same


def _read_contents(shards: list[File], start_ray: StartRay | None) -> dict[File, int]:
    if not shards:
        return {}
    contents, large = {}, sum(shard.size for shard in shards) > IN_PROCESS_BYTES
    with progress("Comparing with the index", len(shards), "shards") as advance:
        for shard, content in run_tasks(_content, shards, start_ray if large else None):
            contents[shard] = content
            with suppress(OSError):
                storage.write(str(_memo(shard)), b"%d" % content)
            advance(1)
    return contents


def _content(shard: File) -> tuple[File, int]:
    checksum = 0
    for chunk in chunks(shard):
        checksum = zlib.crc32(chunk, checksum)
    return shard, checksum


def _memo(shard: File) -> Path:
    return storage.cache_folder() / "checksums" / hashlib.sha256(ascii(tuple(shard)).encode()).hexdigest()[:32]


def _remembered(shard: File) -> int | None:
    """Return the CRC-32 that this node has cached for a shard, or None."""
    try:
        return int(_memo(shard).read_bytes())
    except (OSError, ValueError):
        return None
