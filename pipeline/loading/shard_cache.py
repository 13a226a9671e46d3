"""The bytes of remote shards on this node's disk, shared by all its processes.

Each shard has a sparse file, with what has been read at its own offsets. Its holes are what is missing. A torn write
and a stale byte fail the index's checksum, and are fetched again, so any file may be deleted at any time.
"""

import errno
import fcntl
import hashlib
import logging
import math
import os
import shutil
import struct
import time
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path
from typing import BinaryIO

from vitrail.cluster import storage
from vitrail.errors import UserError

DEFAULT_SHARE = 0.5  # of the disk's size
FREE_SHARE = 0.1  # of the disk, which is left to others
IDLE_SECONDS = 3600  # a shard that nobody has read for this long may give way
CLOSED_SECONDS = 60
BLOCK = 4096  # a file system knows of holes in whole blocks, so only whole blocks are stored
_UNIT = 16 * 2**10  # the ledger is one byte long for each such piece of disk, since to append is atomic
_SHARED_DISKS = ("nfs", "cifs", "smb", "lustre", "gpfs", "beegfs", "ceph", "wekafs", "fuse")

logger = logging.getLogger(__name__)


def open_cache() -> "ShardCache | None":
    """Return this node's cache, unless it is turned off. It is too large to fall back on the temporary folder."""
    return _opened(storage.preferred_cache_folder() / "shards", os.environ.get("VITRAIL_CACHE_GB", ""))


@cache
def _opened(folder: Path, setting: str) -> "ShardCache | None":
    if not setting:
        return None if _is_shared(folder) else ShardCache(folder, int(DEFAULT_SHARE * _disk_bytes(folder)))
    try:
        gigabytes = float(setting)
    except ValueError:
        gigabytes = math.nan
    if not 0 <= gigabytes < math.inf:
        raise UserError(f"VITRAIL_CACHE_GB is {setting!r}. Give a number of gigabytes, or 0 for no cache of shards.")
    return ShardCache(folder, int(gigabytes * 1e9)) if gigabytes else None


def _disk_bytes(folder: Path) -> int:
    """Return the size of the disk on which a folder lies, or would be made."""
    return shutil.disk_usage(next(each for each in (folder, *folder.parents) if os.path.exists(each))).total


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

    @property
    def is_open(self) -> bool:
        """Whether it takes more bytes. After it has run out of room, it takes none for a minute."""
        return time.monotonic() >= self._closed_until

    def can_hold(self, size: int) -> bool:
        """Return whether so many bytes fit within the limit and on the disk, if all other shards give way."""
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            return size <= min(self._limit, sum(used for _, used, _ in self._files()) + self._spare())
        except OSError:
            return False

    def holes(self, shard: str, span: range) -> list[range]:
        """Return the parts of a span of bytes that are not here, in order."""
        holes, position = [], span.start
        # Seeking fails if the file is missing, or has no data further on.
        with suppress(OSError), open(self._file(shard), "rb", buffering=0) as file:
            while position < span.stop:
                data_start = min(file.seek(position, os.SEEK_DATA), span.stop)
                holes.append(range(position, data_start))
                position = data_start if data_start == span.stop else file.seek(data_start, os.SEEK_HOLE)
        return [hole for hole in (*holes, range(position, span.stop)) if hole]

    def read(self, shard: str, span: range) -> bytes:
        """Return the bytes of a span, or fewer if they are gone. The caller must check them."""
        try:
            with open(self._file(shard), "rb", buffering=0) as file:
                with suppress(OSError):
                    os.utime(file.fileno())
                return os.pread(file.fileno(), len(span), span.start)
        except OSError:
            return b""

    def claim(self, shard: str, span: range) -> ExitStack | None:
        """Tell other readers that this one is fetching a span, until the result is closed or the process ends.

        Return None if another has claimed a part of it. A claim is advice: it stops nobody from reading or writing.
        """
        claim = ExitStack()
        if not (self.is_open and hasattr(fcntl, "F_OFD_SETLK")):  # only Linux has locks that tell threads apart
            return claim
        try:
            file = claim.enter_context(self._open_to_write(shard))
            fcntl.fcntl(file, fcntl.F_OFD_SETLK, struct.pack("hhqqi", fcntl.F_WRLCK, 0, span.start, len(span), 0))
        except OSError as error:
            claim.close()
            if error.errno == errno.EAGAIN:
                return None
        return claim

    def keep(self, shard: str, start: int, data: bytes) -> None:
        """Store bytes, if there is room. It never fails."""
        if not (data and self.is_open):
            return
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
            if not (self._reserve(len(data)) or (self._make_room(len(data)) and self._reserve(len(data)))):
                self._close(f"it holds its {self._limit / 1e9:.4g} GB (VITRAIL_CACHE_GB), or the disk is nearly full")
                return
            with self._open_to_write(shard) as file:
                os.pwrite(file.fileno(), data, start)
        except OSError as error:
            self._close(str(error.strerror))

    def _open_to_write(self, shard: str) -> BinaryIO:
        self._folder.mkdir(0o700, parents=True, exist_ok=True)
        return open(os.open(self._file(shard), os.O_WRONLY | os.O_CREAT, 0o600), "wb", buffering=0)

    def _file(self, shard: str) -> Path:
        return self._folder / f"{hashlib.sha256(shard.encode(errors='surrogatepass')).hexdigest()[:32]}.v1"

    def _reserve(self, size: int) -> bool:
        """Reserve room in the ledger. It counts a range that is written twice again, until `_make_room` recounts."""
        with open(self._ledger, "ab", buffering=0) as ledger:
            if not ledger.tell():  # new, or deleted
                ledger.truncate(sum(used for _, used, _ in self._files()) // _UNIT)
            ledger.write(bytes(size // _UNIT + 2))  # rounded up, and a little for the file's own records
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
