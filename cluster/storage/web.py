"""Files on a web server, read-only. fsspec's client takes any error for a missing file, and trusts `Range`."""

import errno
import logging
from collections.abc import Awaitable, Callable
from functools import cache
from typing import Any, TypeVar

import aiohttp
from fsspec.asyn import sync_wrapper
from fsspec.implementations.http import HTTPFileSystem

from vitrail.cluster.storage import retries
from vitrail.cluster.storage.redaction import redact, redact_url
from vitrail.cluster.storage.retries import Failure
from vitrail.errors import Outage, UserError

T = TypeVar("T")

MOST_SKIPPED = 32 * 2**20  # of a file that a server sends from its start, whatever range is asked for

logger = logging.getLogger(__name__)


class FileSystem(HTTPFileSystem):  # type: ignore[misc]
    """The HTTP file system, with each request under the retry policy, and ranges even from a server that has none."""

    async def _info(self, url: str, **_: Any) -> dict[str, Any]:
        async def request() -> dict[str, Any]:
            async with await self._open_answer("HEAD", url) as answer:
                if _is_passing(answer.status):
                    answer.raise_for_status()
                if answer.ok and answer.content_length:
                    return _details(url, answer)
            async with await self._open_answer("GET", url) as answer:  # a signed URL is good for one method only
                answer.raise_for_status()
                return _details(url, answer)

        return await _look_for(url, request)

    async def _cat_file(self, url: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        async def request() -> bytes:
            span = {} if end is None else {"Range": f"bytes={start or 0}-{end - 1}"}
            async with await self._open_answer("GET", url, span) as answer:
                answer.raise_for_status()
                if end is None or answer.status == 206:
                    return await answer.read()
                return await _cut_out(url, answer, start or 0, end)

        return await _persist(url, request)

    async def _ls(self, url: str, detail: bool = True, **_: Any) -> Any:
        return await _look_for(url, lambda: self._ls_real(url, detail))

    ls = sync_wrapper(_ls)

    async def _open_answer(
        self, method: str, url: str, headers: dict[str, str] | None = None
    ) -> aiohttp.ClientResponse:
        session: aiohttp.ClientSession = await self.set_session()
        headers = {**self.kwargs.get("headers", {}), "Accept-Encoding": "identity", **(headers or {})}
        arguments = {**self.kwargs, "headers": headers, "allow_redirects": True}
        return await session.request(method, self.encode_url(url), **arguments)


def filesystem() -> FileSystem:
    """Return the client for HTTP and HTTPS URLs."""
    timeout = aiohttp.ClientTimeout(sock_connect=retries.CONNECT_SECONDS, sock_read=retries.SILENCE_SECONDS)
    return FileSystem(client_kwargs={"timeout": timeout})


def _details(url: str, answer: aiohttp.ClientResponse) -> dict[str, Any]:
    return {"name": url, "size": answer.content_length, "type": "file", "ETag": answer.headers.get("ETag")}


async def _cut_out(url: str, answer: aiohttp.ClientResponse, start: int, end: int) -> bytes:
    if start > MOST_SKIPPED:
        raise UserError(
            f"{redact(url)}: the server ignores `Range` and sends the whole file for every read. Use a server that "
            "serves ranges, such as nginx, or copy the files to a disk or a bucket."
        )
    if start:
        _warn_of_no_ranges("/".join(redact(url).split("/")[:3]))
    try:
        return (await answer.content.readexactly(end))[start:]
    except EOFError as short:
        return bytes(getattr(short, "partial", b"")[start:])


@cache
def _warn_of_no_ranges(server: str) -> None:
    logger.warning("%s ignores `Range`, so each read starts at the file's first byte. That is slow.", server)


def _is_passing(status: int) -> bool:
    return status in (408, 429, 500, 502, 503, 504)


def _judge(error: Exception) -> Failure:
    if isinstance(error, aiohttp.ClientResponseError) and not error.__cause__:  # else the answer could not be parsed
        if error.status in (429, 503):
            return Failure.THROTTLED
        return Failure.PASSING if _is_passing(error.status) else Failure.LASTING
    if retries.certificate_problem(error):
        return Failure.LASTING
    if isinstance(error, aiohttp.ClientConnectorError):
        return Failure.UNREACHED
    is_broken = isinstance(error, aiohttp.ClientError | TimeoutError | ConnectionError)
    return Failure.PASSING if is_broken and not isinstance(error, ValueError) else Failure.LASTING


async def _look_for(url: str, request: Callable[[], Awaitable[T]]) -> T:
    try:
        return await _persist(url, request)
    except PermissionError as error:  # how a public bucket says that it has no such file
        raise FileNotFoundError(errno.ENOENT, error.strerror, error.filename) from None


async def _persist(url: str, request: Callable[[], Awaitable[T]]) -> T:
    """Send a request under the retry policy, and replace aiohttp's errors, which quote the whole URL."""
    try:
        return await retries.persist(url, request, _judge)
    except Outage as outage:
        raise Outage(*outage.args) from None
    except FileNotFoundError:
        raise FileNotFoundError(errno.ENOENT, "HTTP 404 Not Found", redact_url(url)) from None
    except aiohttp.ClientResponseError as error:
        number = {401: errno.EACCES, 403: errno.EACCES, 416: errno.EINVAL}.get(error.status, errno.ENOENT)
        raise OSError(number, f"HTTP {error.status} {error.message}", redact_url(url)) from None
    except aiohttp.ClientConnectorCertificateError as error:
        raise UserError(
            f"{redact_url(url)}: the server's TLS certificate is not trusted ({retries.certificate_problem(error)}). "
            "Set SSL_CERT_FILE to the file of the authority that signed it, on every node."
        ) from None
    except ValueError:
        raise UserError(f"{redact_url(url)} is not a valid URL. In a password, write / as %2F and @ as %40.") from None
