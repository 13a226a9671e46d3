"""Files on a local disk or on S3, behind one set of functions.

A location is an absolute path or a URL. S3 is set up by the usual AWS variables and files.
"""

import errno
import hashlib
import json
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import fsspec
import tenacity

from vitrail.cluster.errors import UserError

T = TypeVar("T")

CONNECTIONS = 64
ATTEMPTS = 8
_SCHEME = re.compile(r"[A-Za-z][A-Za-z0-9+.-]*://")


def is_remote(location: str) -> bool:
    return _SCHEME.match(location) is not None


def resolve(location: str, base: str | Path = ".") -> str:
    """An absolute location. `~` is the home folder, and a relative path starts at `base`."""
    if location.startswith("pipe:"):
        raise UserError(
            f"{redact(location)}: pipe: URLs run a shell, so they are not read. Give a path or an s3:// URL."
        )
    location = location.removeprefix("file://")
    if is_remote(location):
        return location.rstrip("/")
    return os.path.abspath(os.path.join(base, os.path.expanduser(location)))


def join(location: str, *parts: str) -> str:
    return "/".join([location.rstrip("/"), *parts])


def redact(text: str) -> str:
    """`text` without the user names, passwords and queries of the URLs in it."""
    text = re.sub(r"(?<=://)[^/\s]*@", "", text)
    return re.sub(r"(\bhttps?://[^\s?'\"]*)\?[^\s'\"]*", r"\1", text)


def options(location: str) -> dict[str, Any]:
    """The fsspec options for a location."""
    if not location.startswith("s3://"):
        return {}
    return {
        "use_listings_cache": False,  # other processes write while we look
        "config_kwargs": {"max_pool_connections": CONNECTIONS, "connect_timeout": 5, "read_timeout": 30},
    }


def filesystem(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """The file system that holds a location, and the path within it."""
    if not is_remote(location):
        return fsspec.filesystem("file"), location
    protocol = location.partition("://")[0]
    try:
        fs = fsspec.filesystem(protocol, **options(location))
    except (ValueError, ImportError) as error:
        raise UserError(f"{redact(location)}: cannot read {protocol}:// URLs. {error}") from None
    return fs, fs._strip_protocol(location)


def _is_transient(error: BaseException) -> bool:
    lasting = (FileNotFoundError, FileExistsError, PermissionError, IsADirectoryError, NotADirectoryError, UserError)
    if not isinstance(error, Exception) or isinstance(error, lasting):
        return False
    no_credentials = type(error).__name__ in ("NoCredentialsError", "ParamValidationError")
    return not no_credentials and getattr(error, "errno", None) not in (errno.ENOSPC, errno.EINVAL)


def retry(location: str, action: Callable[[], T]) -> T:
    """Call `action`; for a remote location, again with back-off while it fails in a way that may pass."""
    if not is_remote(location):
        return action()
    retrying = tenacity.Retrying(
        retry=tenacity.retry_if_exception(_is_transient),
        wait=tenacity.wait_random_exponential(multiplier=0.1, max=5),
        stop=tenacity.stop_after_attempt(ATTEMPTS) | tenacity.stop_after_delay(120),
        reraise=True,
    )
    try:
        return retrying(action)
    except PermissionError as error:
        raise PermissionError(
            errno.EACCES, f"{error} (check the AWS credentials and their rights)", redact(location)
        ) from error
    except (OSError, UserError):
        raise
    except Exception as error:  # the client has kinds of its own, and callers should need to know only a disk's
        if type(error).__name__ == "NoCredentialsError":
            raise UserError(
                f"{location}: no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
            ) from None
        raise OSError(errno.EIO, redact(f"{type(error).__name__}: {error}"), redact(location)) from error


def exists(location: str) -> bool:
    fs, path = filesystem(location)
    return bool(retry(location, lambda: fs.exists(path)))


def names(folder: str) -> list[str]:
    """The sorted names of what lies directly in a folder, hidden files aside; none if there is no such folder."""
    fs, path = filesystem(folder)
    try:
        entries = retry(folder, lambda: fs.ls(path, detail=False))
    except FileNotFoundError:
        return []
    found = (entry.rstrip("/").rpartition("/")[2] for entry in entries if entry.rstrip("/") != path)
    return sorted(name for name in found if not name.startswith("."))


def read(location: str) -> bytes:
    fs, path = filesystem(location)
    return bytes(retry(location, lambda: fs.cat_file(path)))


def read_ranges(ranges: Sequence[tuple[str, int, int]]) -> list[bytes]:
    """The bytes of each (location, start, end). Remote ranges are fetched side by side, and only failed ones again."""
    found: list[bytes] = [b""] * len(ranges)
    remote: dict[str, list[int]] = {}
    for i, (location, start, end) in enumerate(ranges):
        if is_remote(location):
            remote.setdefault(location.partition("://")[0], []).append(i)
        else:
            with open(location, "rb", buffering=0) as file:
                found[i] = os.pread(file.fileno(), end - start, start)
    for waiting in remote.values():
        _fetch(ranges, waiting, found)
    return found


def _fetch(ranges: Sequence[tuple[str, int, int]], waiting: list[int], found: list[bytes]) -> None:
    first = ranges[waiting[0]][0]
    fs, _ = filesystem(first)

    def attempt() -> None:
        locations, starts, ends = (list(column) for column in zip(*(ranges[i] for i in waiting), strict=True))
        results = fs.cat_ranges(locations, starts, ends, on_error="return", batch_size=CONNECTIONS)
        errors = {}
        for i, result in zip(waiting, results, strict=True):
            if isinstance(result, Exception):
                result.add_note(f"while reading {redact(ranges[i][0])}")
                errors[i] = result
            else:
                found[i] = result
        waiting[:] = errors
        if errors:
            raise min(errors.values(), key=_is_transient)

    retry(first, attempt)


@contextmanager
def staged(location: str) -> Iterator[Path]:
    """A local path to write to. The file appears at `location`, whole, when the block ends without an error."""
    if is_remote(location):
        fs, path = filesystem(location)
        with tempfile.TemporaryDirectory() as folder:
            draft = Path(folder, "draft")
            yield draft
            retry(location, lambda: fs.put_file(str(draft), path))
        return
    with _draft(location) as draft:
        yield draft
        _flush(draft)
        os.replace(draft, location)


@contextmanager
def _draft(location: str) -> Iterator[Path]:
    final = Path(location)
    final.parent.mkdir(parents=True, exist_ok=True)
    draft = final.with_name(f".{uuid.uuid4().hex}.part")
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


def write(location: str, data: bytes) -> None:
    """Write a file atomically: a reader sees the old content or the new."""
    if is_remote(location):
        fs, path = filesystem(location)
        retry(location, lambda: fs.pipe_file(path, data))
    else:
        with staged(location) as draft:
            draft.write_bytes(data)


def create(location: str, data: bytes) -> None:
    """Write a file that must not exist yet. Of several callers at once, all but one get `FileExistsError`."""
    if is_remote(location):
        fs, path = filesystem(location)
        try:
            retry(location, lambda: fs.pipe_file(path, data, mode="create"))
        except OSError as error:  # stores word their refusal differently, so go by what is there
            if not exists(location):
                raise
            if read(location) != data:  # else an earlier try of ours arrived, and its answer was lost
                raise FileExistsError(errno.EEXIST, "File exists", location) from error
    else:
        with _draft(location) as draft:
            draft.write_bytes(data)
            _flush(draft)
            os.link(draft, location)


def copy(source: str, location: str) -> None:
    """Copy a file within one file system, atomically. A store does it without sending the bytes here."""
    if is_remote(location):
        (fs, path), (_, source_path) = filesystem(location), filesystem(source)
        retry(location, lambda: fs.cp_file(source_path, path))
    else:
        with staged(location) as draft:
            shutil.copyfile(source, draft)


def remove(location: str) -> None:
    """Remove a file or a whole folder, if it is there."""
    fs, path = filesystem(location)
    if is_remote(location):
        # `rm` would read brackets in a name as a pattern.
        for file in retry(location, lambda: fs.find(path)):
            retry(location, lambda file=file: fs.rm_file(file))  # type: ignore[misc]
    elif os.path.isdir(path):
        shutil.rmtree(path, ignore_errors=True)
    else:
        Path(path).unlink(missing_ok=True)


def write_json(location: str, version: int, content: dict[str, Any]) -> None:
    """Write one of Vitrail's stored formats."""
    write(location, json.dumps({"format": version, **content}, indent=1).encode() + b"\n")


def read_json(location: str, version: int) -> dict[str, Any]:
    """Read one of Vitrail's stored formats, of which `version` is the newest that this release knows."""
    try:
        content: dict[str, Any] = json.loads(read(location))
        newer = content["format"] > version
    except (ValueError, KeyError, TypeError) as error:
        raise UserError(f"{location} is damaged, or was not written by Vitrail: {error!r}") from None
    if newer:
        raise UserError(f"{location} has format {content['format']}, and this Vitrail reads up to {version}. Upgrade.")
    return content


def cache_folder() -> Path:
    """This node's own cache: `VITRAIL_CACHE`, else `~/.cache/vitrail`."""
    return Path(os.environ.get("VITRAIL_CACHE") or Path.home() / ".cache" / "vitrail")


def local_copy(location: str, version: str) -> Path:
    """A path on this node with a file's content. A remote file is fetched once for each `version`."""
    if not is_remote(location):
        return Path(location)
    copy = cache_folder() / hashlib.sha256(f"{location}\n{version}".encode()).hexdigest()[:32]
    if not copy.exists():
        fs, path = filesystem(location)
        with staged(str(copy)) as draft:
            retry(location, lambda: fs.get_file(path, str(draft)))
    return copy
