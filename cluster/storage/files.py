"""Read, write, list and remove files, wherever they lie."""

import asyncio
import errno
import hashlib
import io
import json
import math
import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from vitrail.cluster.storage.cache import cache_folder
from vitrail.cluster.storage.clients import begin, filesystem, read_range, retry, wait_for
from vitrail.cluster.storage.locations import is_remote
from vitrail.cluster.storage.permissions import EVERYONE, Readers, make_empty_file, readers_of, restrict
from vitrail.cluster.storage.redaction import redact_url
from vitrail.cluster.storage.retries import CONNECTIONS
from vitrail.errors import Outage, UserError

BLOCK_BYTES = 8 * 2**20
# What a bucket that is mounted as a folder says to a hard link or a rename.
_UNSUPPORTED = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP, errno.EMLINK, errno.EXDEV)


def exists(location: str) -> bool:
    """Return whether there is a file or a folder at a location."""
    if not is_remote(location):
        return os.path.exists(location)
    try:
        _size(location)  # fsspec's `exists` takes any error for a no
    except FileNotFoundError:
        return False
    return True


def _size(location: str) -> int | None:
    fs, path = filesystem(location)
    size: int | None = retry(location, lambda: fs.info(path))["size"]
    return size


def names(folder: str) -> list[str]:
    """Return the sorted names of what lies directly in a folder, hidden files aside; none if it does not exist."""
    fs, path = filesystem(folder)
    try:
        entries = retry(folder, lambda: fs.ls(path, detail=False))
    except FileNotFoundError:
        return []
    children = (entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != path)
    return sorted(name for name in children if not name.startswith("."))


def files_below(folder: str) -> dict[str, tuple[int, float]]:
    """Return the size and the time of change of every file in or below a folder, by its path from there.

    Links to folders are not followed.
    """
    if not is_remote(folder):
        found = {}
        for file in (os.path.join(parent, name) for parent, _, files in os.walk(folder) for name in files):
            with suppress(FileNotFoundError):  # a running job may have just removed it
                status = os.lstat(file)
                found[os.path.relpath(file, folder)] = status.st_size, status.st_mtime
        return found
    fs, path = filesystem(folder)
    listed = retry(folder, lambda: fs.find(path, detail=True))
    changed = {file: info.get("LastModified") for file, info in listed.items()}
    return {
        file.removeprefix(path.rstrip("/") + "/"): (info["size"], changed[file].timestamp() if changed[file] else 0.0)
        for file, info in listed.items()
    }


def read(location: str) -> bytes:
    """Return a file's whole content."""
    fs, path = filesystem(location)
    return bytes(retry(location, lambda: fs.cat_file(path)))


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """Return the bytes of each (location, start, end). Remote ranges are fetched side by side."""
    pieces: list[bytes] = [b""] * len(ranges)
    remote, clients, client_of = [], {}, {}
    for i, (location, start, end) in enumerate(ranges):
        if not is_remote(location):
            with open(location, "rb", buffering=0) as file:
                pieces[i] = os.pread(file.fileno(), end - start, start)
        else:
            remote.append(i)
            root = "/".join(location.split("/", 3)[:3])  # two Azure URLs may name different accounts
            if root not in clients:
                clients[root] = filesystem(location)[0]
            client_of[i] = clients[root]
    waiting = iter(remote)

    async def fetch() -> None:
        for i in waiting:
            pieces[i] = await read_range(*ranges[i], client_of[i])

    async def fetch_all() -> None:
        tasks = [asyncio.ensure_future(fetch()) for _ in remote[:CONNECTIONS]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()

    if remote:
        wait_for(fetch_all if len(remote) > 1 else fetch)
    return pieces


def begin_read(location: str, start: int, end: int) -> Future[bytes]:
    """Start fetching a range from a store, and return a future of its bytes."""
    return begin(read_range(location, start, end, filesystem(location)[0]))


def open_file(location: str, block: int = BLOCK_BYTES) -> IO[bytes]:
    """Open a file to read and seek in. From a store, at least `block` bytes are fetched at a time."""
    if not is_remote(location):
        return open(location, "rb")
    size = _size(location)
    return io.BytesIO(read(location)) if size is None else io.BufferedReader(_RemoteFile(location, size), block)


class _RemoteFile(io.RawIOBase):
    def __init__(self, location: str, size: int) -> None:
        self._location, self._size, self._position = location, size, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origins = (0, self._position, self._size)  # for SEEK_SET, SEEK_CUR and SEEK_END
        position = origins[whence] + offset
        if position < 0:
            raise OSError("a seek before the file's start")
        self._position = position
        return position

    def readinto(self, buffer: Any, /) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def readall(self) -> bytes:
        return self._next(self._size)

    def _next(self, count: int) -> bytes:
        (data,) = read_ranges([(self._location, self._position, min(self._position + count, self._size))])
        self._position += len(data)
        return data


def download(location: str, path: str | Path) -> None:
    """Copy a file to a path on this machine, some blocks at a time."""
    size = _size(location)
    with open(path, "wb") as target:
        if size is None:  # a web server need not say
            target.write(read(location))
            return
        blocks = [(location, start, min(start + BLOCK_BYTES, size)) for start in range(0, size, BLOCK_BYTES)]
        for first in range(0, len(blocks), 8):
            target.writelines(read_ranges(blocks[first : first + 8]))


@contextmanager
def staged(location: str, readers: Readers = EVERYONE) -> Iterator[Path]:
    """Yield a local path to write to. The file appears at `location`, whole, when the block ends without an error.

    On a disk, only `readers` may read it, and only as far as the umask allows.
    """
    if is_remote(location):
        fs, path = filesystem(location)
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft")
            yield draft
            retry(location, lambda: fs.put_file(str(draft), path), draft.stat().st_size)
        return
    with _draft(location) as draft:
        if not readers.everyone:
            make_empty_file(draft, readers)
        yield draft
        restrict(draft, readers)  # the block may have made the file anew
        _flush(draft)
        try:
            os.replace(draft, location)
        except OSError as error:
            if error.errno not in (errno.ENOSYS, errno.EOPNOTSUPP):
                raise
            shutil.copyfile(draft, location)  # a mount with no rename shows an object only once it is closed
            restrict(location, readers)


@contextmanager
def _draft(location: str) -> Iterator[Path]:
    final = Path(location)
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{final.name[:40]}.{uuid.uuid4().hex}.part")
    try:
        yield draft
    except OSError as error:
        if error.errno is not None and error.filename is None:
            error.filename = location
        raise
    finally:
        draft.unlink(missing_ok=True)


def _flush(path: Path) -> None:
    with path.open("rb") as file:
        os.fsync(file.fileno())


def write(location: str, data: bytes, readers: Readers = EVERYONE) -> None:
    """Write a file atomically: a reader sees the old content or the new."""
    if is_remote(location):
        fs, path = filesystem(location)
        retry(location, lambda: fs.pipe_file(path, data), len(data))
    else:
        with staged(location, readers) as draft:
            draft.write_bytes(data)


def create(location: str, data: bytes) -> None:
    """Write a file that must not exist yet. Of several callers at once, all but one get `FileExistsError`."""
    if is_remote(location):
        fs, path = filesystem(location)
        try:
            retry(location, lambda: fs.pipe_file(path, data, mode="create"), len(data))
        except Outage:
            raise
        except OSError as error:  # stores word their refusal differently, so go by what is there
            if not exists(location):
                raise
            if read(location) != data:  # else an earlier try of ours arrived, and its answer was lost
                raise FileExistsError(errno.EEXIST, "File exists", redact_url(location)) from error
    else:
        with _draft(location) as draft:
            draft.write_bytes(data)
            _flush(draft)
            try:
                os.link(draft, location)
            except OSError as error:
                if error.errno not in _UNSUPPORTED:
                    raise
                with open(location, "xb") as file:  # for a moment, a reader may find it empty
                    file.write(data)


def copy(source: str, location: str) -> None:
    """Copy a file within one file system, atomically and for no more readers. A store does it by itself."""
    if is_remote(location):
        (fs, path), (_, source_path) = filesystem(location), filesystem(source)
        retry(location, lambda: fs.cp_file(source_path, path))
    else:
        with staged(location, readers_of([source], location)) as draft:
            shutil.copyfile(source, draft)


def remove(location: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    fs, path = filesystem(location)
    if is_remote(location):
        # `rm` would read brackets in a name as a pattern.
        for file in retry(location, lambda: fs.find(path)):
            remove_file(location.rstrip("/") + file.removeprefix(path.rstrip("/")))
    elif os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def remove_file(location: str) -> None:
    """Remove one file, if it is there."""
    fs, path = filesystem(location)
    with suppress(FileNotFoundError):  # an earlier try of ours may have arrived
        retry(location, lambda: fs.rm_file(path))


def to_json(content: Any, indent: int | None = None) -> str:
    """Return standard JSON. It has no NaN or infinity, so such a number becomes null."""
    return json.dumps(_finite(content), indent=indent, allow_nan=False)


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def write_json(location: str, version: int, content: dict[str, Any], readers: Readers = EVERYONE) -> None:
    """Write one of Vitrail's stored formats."""
    write(location, to_json({"format": version, **content}, indent=1).encode() + b"\n", readers)


def read_json(location: str, version: int) -> dict[str, Any]:
    """Read one of Vitrail's stored formats, of which `version` is the newest that this release knows."""
    try:
        content: dict[str, Any] = json.loads(read(location))
        newer = content["format"] > version
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{redact_url(location)} is damaged, or was not written by Vitrail: {error!r}") from None
    if newer:
        raise UserError(
            f"{redact_url(location)} has format {content['format']}, and this Vitrail reads up to {version}. Upgrade."
        )
    return content


def local_copy(location: str, version: str) -> Path:
    """Return a path on this node with a file's content. A remote file is fetched once for each `version`."""
    if not is_remote(location):
        return Path(location)
    copy = cache_folder() / hashlib.sha256(f"{location}\n{version}".encode()).hexdigest()[:32]
    if not copy.exists():
        with staged(str(copy)) as draft:
            download(location, draft)
    return copy
