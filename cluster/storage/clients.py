"""The client for each kind of URL, and the way from a thread to the retry policy."""

import asyncio
import errno
import importlib.util
import os
import re
import threading
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from typing import TypeVar

import fsspec
from fsspec import asyn

from vitrail.cluster.storage import retries
from vitrail.cluster.storage.locations import AZURE, GOOGLE, HTTP, S3, check_credentials, is_remote, scheme
from vitrail.cluster.storage.redaction import redact, redact_url
from vitrail.cluster.storage.retries import Failure
from vitrail.errors import Outage, UserError

T = TypeVar("T")

_PACKAGES = dict.fromkeys(GOOGLE, "gcsfs") | dict.fromkeys(AZURE, "adlfs")


def filesystem(location: str) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system that holds a location, and the path within it. Call its methods through `retry`."""
    if not is_remote(location):
        return fsspec.filesystem("file"), location
    check_credentials(location)
    kind = scheme(location)
    if kind in S3:
        from vitrail.cluster.storage import s3

        fs = s3.filesystem()
    elif kind in HTTP:
        from vitrail.cluster.storage import web

        fs = web.filesystem()
    elif kind in _PACKAGES and not importlib.util.find_spec(_PACKAGES[kind]):
        raise UserError(f"{redact_url(location)}: {kind}:// URLs need `pip install {_PACKAGES[kind]}`, on every node.")
    else:
        try:  # other processes write while we look, so no listing is kept
            fs = fsspec.filesystem(kind, use_listings_cache=False, **_timeouts(kind), **_server_options(location))
        except (ValueError, ImportError, TypeError) as error:
            raise UserError(redact(f"{redact_url(location)}: cannot read {kind}:// URLs. {error}")) from None
    return fs, fs._strip_protocol(location)


def _server_options(location: str) -> dict[str, object]:
    """Return the client's options for the server that a URL names, such as the host and user of sftp://me@host/."""
    if scheme(location) not in AZURE:
        return dict(fsspec.get_filesystem_class(scheme(location))._get_kwargs_from_urls(location))
    # adlfs would find the account only in a host of Azure's global cloud, and else use the default one in silence.
    _, has_account, host = location.split("/")[2].partition("@")
    if not has_account:
        return {}
    account, _, domain = host.partition(".")
    connected = re.search(r"AccountName=([^;]+)", os.environ.get("AZURE_STORAGE_CONNECTION_STRING", ""), re.IGNORECASE)
    if connected and connected[1].lower() != account.lower():
        raise UserError(
            f"{redact_url(location)} is in the account {account}, and AZURE_STORAGE_CONNECTION_STRING would lead to "
            f"{connected[1]}. Unset it, and give other credentials, such as AZURE_STORAGE_ACCOUNT_KEY."
        )
    if domain in ("", "dfs.core.windows.net", "blob.core.windows.net"):
        return {"account_name": account}
    return {"account_name": account, "account_host": host.replace(".dfs.", ".blob.", 1)}


def _timeouts(kind: str) -> dict[str, object]:
    connect, silence = retries.CONNECT_SECONDS, retries.SILENCE_SECONDS
    if kind in GOOGLE:
        import aiohttp

        return {"requests_timeout": aiohttp.ClientTimeout(sock_connect=connect, sock_read=silence)}
    return {"connection_timeout": connect, "read_timeout": silence} if kind in AZURE else {}


def retry(location: str, action: Callable[[], T], size: int = 0) -> T:
    """Call `action`, a use of the location's file system that moves about `size` bytes, under the retry policy."""
    if not is_remote(location) or scheme(location) in S3 + HTTP:  # those clients apply it to each of their requests
        return action()
    return wait_for(lambda: _persist_foreign(location, action, size))


async def read_range(location: str, start: int, end: int, fs: fsspec.AbstractFileSystem) -> bytes:
    """Return bytes `start` to `end` of a remote file, without `end` itself, under the retry policy."""
    if start >= end:  # HTTP has no empty range
        return b""
    path = fs._strip_protocol(location)
    if scheme(location) in S3 + HTTP:
        return bytes(await fs._cat_file(path, start=start, end=end))
    return bytes(await _persist_foreign(location, lambda: fs.cat_file(path, start=start, end=end), end - start))


def wait_for(work: Callable[[], Awaitable[T]]) -> T:
    """Run `work` on fsspec's event loop. It sees this thread's `patience`."""
    result: T = asyn.sync(asyn.get_loop(), work)
    return result


def begin(work: Coroutine[None, None, T]) -> Future[T]:
    """Start `work` on fsspec's event loop, without waiting. To cancel the future ends the work."""
    return asyncio.run_coroutine_threadsafe(work, asyn.get_loop())


async def _persist_foreign(location: str, action: Callable[[], T], size: int) -> T:
    """Apply the retry policy to a client whose single requests we do not see.

    Each attempt has a thread, which is left behind if it hangs.
    """

    def attempt() -> Awaitable[T]:
        future: Future[T] = Future()
        future.set_running_or_notify_cancel()

        def run() -> None:
            try:
                future.set_result(action())
            except Exception as error:
                future.set_exception(error)

        threading.Thread(target=run, name="vitrail-storage", daemon=True).start()
        return asyncio.wrap_future(future)

    try:
        return await retries.persist(location, attempt, _judge, size)
    except Outage as outage:
        raise Outage(*outage.args) from None
    except UserError:
        raise
    except Exception as error:  # the client has kinds of its own, and callers should need to know only a disk's
        raise OSError(_errno(error), retries.describe(error), redact_url(location)) from None


def _status(error: BaseException) -> int:
    """Return the HTTP status behind an error of gcsfs, Azure's SDK, aiohttp or requests, or 0."""
    holders = (error, getattr(error, "response", None), error.__cause__)
    if type(error.__cause__).__module__ == "aiohttp.http_exceptions":  # its own 400, for an answer that was cut
        return 0
    candidates = (getattr(holder, name, None) for holder in holders for name in ("status_code", "status", "code"))
    return next((value for value in candidates if isinstance(value, int) and 400 <= value < 600), 0)


def _errno(error: Exception) -> int:
    kinds = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST, PermissionError: errno.EACCES}
    for kind, code in kinds.items():
        if isinstance(error, kind):
            return code
    if number := getattr(error, "errno", None):
        return int(number)
    if str(error).startswith("Forbidden") or "Authentication" in type(error).__name__:  # gcsfs; Azure
        return errno.EACCES
    return {401: errno.EACCES, 403: errno.EACCES, 404: errno.ENOENT, 416: errno.EINVAL}.get(_status(error), errno.EIO)


def _judge(error: Exception) -> Failure:
    status = _status(error)
    if status in (429, 503):
        return Failure.THROTTLED
    lasting = (errno.ENOENT, errno.EEXIST, errno.EACCES, errno.EISDIR, errno.ENOTDIR, errno.ENOSPC, errno.EINVAL)
    if _errno(error) in lasting or (400 <= status < 500 and status != 408):
        return Failure.LASTING
    if isinstance(error, UserError | ValueError | TypeError | NotImplementedError):
        return Failure.LASTING
    return Failure.PASSING if status else Failure.UNREACHED
