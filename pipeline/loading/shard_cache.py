"""The bytes of remote shards on this node's disk, shared by all its processes.

Each shard has a sparse file, with what has been read at its own offsets. Nothing records which parts are there: a hole,
a torn write and a stale byte all fail the index's checksum, and are fetched again. So there is no lock for a frozen
process to hold, and any file may be deleted at any time.
"""

import hashlib
import logging
import math
import os
import shutil
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from vitrail.cluster import storage
from vitrail.errors import UserError

DEFAULT_GB = 50
FREE_SHARE = 0.1  # of the disk, which is left to others
IDLE_SECONDS = 3600  # a shard that nobody has read for this long may give way
CLOSED_SECONDS = 60
_UNIT = 16 * 2**10  # the ledger is one byte long for each such piece of disk, since to append is atomic
_SHARED_DISKS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse")

logger = logging.getLogger(__name__)


def open_cache() -> "ShardCache | None":
    """Return this node's cache, unless it is turned off. It is too large to fall back on the temporary folder."""
    return _opened(storage.preferred_cache_folder() / "shards", os.environ.get("VITRAIL_CACHE_GB", ""))


@cache
def _opened(folder: Path, setting: str) -> "ShardCache | None":
    try:
        gigabytes = float(setting) if setting else 0 if _is_shared(folder) else DEFAULT_GB
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise UserError(f"VITRAIL_CACHE_GB is {setting!r}. Give a number of gigabytes, or 0 for no cache of shards.")
    return ShardCache(folder, int(gigabytes * 1e9)) if gigabytes else None


def _is_shared(folder: Path) -> bool:
    """Return whether a folder is on a network's file system, which has a quota and is no faster than the store."""
    import psutil  # here, since the hot path must import without it

    mounts = [mount for mount in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(mount.mountpoint)]
    return bool(mounts) and max(mounts[::-1], key=lambda mount: len(mount.mountpoint)).fstype.startswith(_SHARED_DISKS)


class ShardCache:
    """Copies of remote byte ranges. Once full it keeps what it has, since evicting within an epoch leaves no hits."""

    def __init__(self, folder: Path, limit: int) -> None:
        self._folder, self._limit, self._ledger = folder, limit, folder / "ledger"
        self._closed_until, self._has_told = -math.inf, False

    def read(self, shard: str, start: int, end: int) -> bytes:
        """Return the cached bytes of a range, which the caller must check. An image begins at `start`."""
        try:
            with open(self._file(shard), "rb", buffering=0) as file:
                if not any(os.pread(file.fileno(), 64, start)):  # a hole, which costs more to read than data
                    return b""
                data = os.pread(file.fileno(), end - start, start)
                with suppress(OSError):
                    os.utime(file.fileno())
                return data
        except OSError:
            return b""

    def keep(self, shard: str, start: int, data: bytes) -> None:
        """Store bytes, if there is room. It never fails."""
        if not data or time.monotonic() < self._closed_until:
            return
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if not (self._reserve(len(data)) or (self._make_room(len(data)) and self._reserve(len(data)))):
                self._close(f"it holds its {self._limit / 1e9:g} GB (VITRAIL_CACHE_GB), or the disk is nearly full")
                return
            with open(os.open(self._file(shard), os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0) as file:
                os.pwrite(file.fileno(), data, start)
        except OSError as error:
            self._close(str(error.strerror))

    def _file(self, shard: str) -> Path:
        return self._folder / f"{hashlib.sha256(shard.encode(errors='surrogatepass')).hexdigest()[:32]}.v1"

    def _reserve(self, size: int) -> bool:
        """Reserve room in the ledger. It counts a range that is written twice again, until `_make_room` recounts."""
        with open(self._ledger, "ab", buffering=0) as ledger:
            if not ledger.tell():  # new, or deleted
                ledger.truncate(sum(used for _, used, _ in self._files()) // _UNIT)
            ledger.write(bytes(size // _UNIT + 2))  # a range may begin and end within a block
            return ledger.tell() * _UNIT <= self._limit and size <= self._spare()

    def _spare(self) -> float:
        disk = shutil.disk_usage(self._folder)
        return disk.free - FREE_SHARE * disk.total

    def _files(self) -> list[tuple[float, int, Path]]:
        found = []
        for path in self._folder.glob("*.v*"):
            with suppress(FileNotFoundError):
                status = path.stat()
                found.append((status.st_mtime, status.st_blocks * 512, path))
        return found

    def _make_room(self, wanted: int) -> bool:
        """Count afresh and drop idle shards, oldest first. Return whether that leaves enough room to go on."""
        files = sorted(self._files())
        total = sum(used for _, used, _ in files)
        size = min(self._limit, total + self._spare())
        for read_at, used, path in files:
            if total + wanted <= 0.9 * size or time.time() - read_at < IDLE_SECONDS:
                break
            path.unlink(missing_ok=True)
            total -= used
        os.truncate(self._ledger, total // _UNIT)
        return total + wanted < 0.98 * size

    def _close(self, reason: str) -> None:
        self._closed_until = time.monotonic() + CLOSED_SECONDS
        if not self._has_told:
            self._has_told = True
            logger.info(
                "The cache %s takes no more shards: %s. The rest are read from the store.", self._folder, reason
            )
