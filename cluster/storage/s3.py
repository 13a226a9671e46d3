"""s3fs with its own retries and botocore's turned off, and each single request under ours."""

import errno
import os
from functools import lru_cache
from typing import Any

import aiohttp
import botocore
from botocore import exceptions as boto
from botocore.parsers import ResponseParserError
from s3fs import S3FileSystem

from vitrail.cluster.storage import retries
from vitrail.cluster.storage.locations import LENT
from vitrail.cluster.storage.redaction import redact
from vitrail.cluster.storage.retries import Failure
from vitrail.errors import Outage, UserError

PART_BYTES = 16 * 2**20
_KEYS = {"key": "AWS_ACCESS_KEY_ID", "secret": "AWS_SECRET_ACCESS_KEY", "token": "AWS_SESSION_TOKEN"}
_MOST_PARTS = 10_000
_THROTTLED = {"SlowDown", "Throttling", "ThrottlingException", "RequestLimitExceeded", "TooManyRequests"}
_PASSING = {
    *("RequestTimeout", "InternalError", "OperationAborted", "ConditionalRequestConflict"),
    *("BadDigest", "IncompleteBody", "XAmzContentSHA256Mismatch"),  # damaged on the way
}
_EXPIRED = {"ExpiredToken", "ExpiredTokenException", "TokenRefreshRequired", "InvalidToken", "InvalidTokenId"}
_BROKEN = (
    *(OSError, aiohttp.ClientError, ResponseParserError),
    *(boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError, boto.FlexibleChecksumError),
)
_NO_CREDENTIALS = (boto.NoCredentialsError, boto.CredentialRetrievalError, boto.MetadataRetrievalError)


class _Client(S3FileSystem):  # type: ignore[misc]
    """One set of credentials. It sends each request once."""

    retries = 1
    _s3: Any
    _prepared: Any = None

    async def send(self, method: str, *lists: Any, **arguments: Any) -> Any:
        client = await self.set_session()
        if client is not self._prepared:
            client.meta.events.register("before-parse.s3.GetObject", _drop_headers)
            self._prepared = client
        try:
            return await self._answer(method, *lists, **arguments)
        except Exception as error:
            if _needs_new_credentials(error) and self._s3 is client:
                self._s3 = self.session = None  # a client looks for credentials only when it is made
            raise

    async def _answer(self, method: str, *lists: Any, **arguments: Any) -> Any:
        try:
            response = await S3FileSystem._call_s3(self, method, *lists, **arguments)
        except OSError as error:
            status = _reply(error)[0]
            if (method == "head_object" and status in (400, 403)) or (method == "get_object" and status == 403):
                await self._explain(arguments["Bucket"], arguments["Key"])
            raise
        if method == "get_object":  # so that an answer that is cut counts as this request's failure
            try:
                response["Body"] = _Received(await (body := response["Body"]).read())
            finally:
                body.close()
        return response

    async def _explain(self, bucket: str, key: str) -> None:
        """Raise FileNotFoundError if a listing shows that a refused key does not exist.

        A refused HEAD gives no reason, and S3 may refuse a missing key to those who can list only a prefix.
        """
        for prefix in (key, key + "/"):
            try:
                listing = await S3FileSystem._call_s3(self, "list_objects_v2", Bucket=bucket, Prefix=prefix, MaxKeys=1)
            except OSError as error:
                if _reply(error)[1] != "AccessDenied":
                    raise
            else:
                if key not in [entry["Key"] for entry in listing.get("Contents", [])]:
                    raise FileNotFoundError("No such file")
                return


def _drop_headers(response_dict: dict[str, Any], **_: Any) -> None:
    """Drop a range's headers before botocore parses them, which is slow, for the date above all. None is used."""
    if response_dict["status_code"] == 206:
        response_dict["headers"] = {}


class _Received:
    def __init__(self, data: bytes) -> None:
        self._data = data

    async def read(self) -> bytes:
        return self._data

    def close(self) -> None:
        pass


class FileSystem(_Client):
    """The S3 file system, with each request under the retry policy.

    A worker goes by its node's credentials, and by the driver's temporary keys where those are absent or refused.
    """

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._clients: list[_Client] = [self]
        lent = {option: os.environ.get(LENT + name) for option, name in _KEYS.items()}
        if all(lent.values()):
            self._clients.append(_Client(**options | lent, skip_instance_cache=True))

    async def _call_s3(self, method: str, *lists: Any, **arguments: Any) -> Any:
        location = f"s3://{arguments.get('Bucket', '')}/{arguments.get('Key') or arguments.get('Prefix', '')}"
        size = len(arguments.get("Body", b""))
        try:
            return await retries.persist(location, lambda: self._send_as_any(method, lists, arguments), _judge, size)
        except Outage as outage:
            if outage.__cause__ and _needs_new_credentials(outage.__cause__):
                raise _translated(outage.__cause__, location) from None
            raise Outage(*outage.args) from None
        except Exception as error:
            raise _translated(error, location) from None

    async def _send_as_any(self, method: str, lists: tuple[Any, ...], arguments: dict[str, Any]) -> Any:
        """Send a request with each set of credentials until one is accepted, which is then tried first in future."""
        refusals = []
        clients = self._clients
        for client in clients:
            try:
                response = await client.send(method, *lists, **arguments)
            except Exception as error:
                if not (_needs_new_credentials(error) or isinstance(error, PermissionError)):
                    self._clients = clients if client is clients[0] else clients[::-1]
                    raise
                refusals.append(error)
            else:
                self._clients = clients if client is clients[0] else clients[::-1]
                return response
        # A node's own credentials may be back in a moment, which is worth more than the news that the others expired.
        raise min(refusals, key=lambda error: (_needs_new_credentials(error), not isinstance(error, _NO_CREDENTIALS)))

    async def _put_file(self, lpath: str, rpath: str, **arguments: Any) -> None:
        part = max(PART_BYTES, os.path.getsize(lpath) // _MOST_PARTS + 1)
        await super()._put_file(lpath, rpath, **{"chunksize": part} | arguments)

    async def _get_file(self, rpath: str, lpath: str, **_: Any) -> None:
        """Download a file by ranges: s3fs would open the whole object first, and here that reads it."""
        if os.path.isdir(lpath):
            return
        size = (await self._info(rpath))["size"]
        with open(lpath, "wb") as file:
            for start in range(0, size, PART_BYTES):
                file.write(await self._cat_file(rpath, start=start, end=start + PART_BYTES))


def filesystem() -> FileSystem:
    """Return the client for this process and the AWS variables as they are now."""
    variables = tuple((name, os.environ.get(name)) for name in os.environ if name.startswith(("AWS_", LENT)))
    return _filesystem(os.getpid(), variables)


@lru_cache(maxsize=4)
def _filesystem(*_: object) -> FileSystem:
    config = {
        "max_pool_connections": retries.CONNECTIONS,
        "connect_timeout": retries.CONNECT_SECONDS,
        "read_timeout": retries.SILENCE_SECONDS,
        "retries": {"total_max_attempts": 1},
        "user_agent": f"vitrail Botocore/{botocore.__version__}",  # or it is put together twice for each request
        # Over HTTPS botocore would send a body in `aws-chunked` pieces with a checksum after them, which several
        # S3-compatible stores refuse. Without that it signs the body's SHA-256, which the store checks just the same.
        "request_checksum_calculation": os.environ.get("AWS_REQUEST_CHECKSUM_CALCULATION") or "when_required",
        "response_checksum_validation": os.environ.get("AWS_RESPONSE_CHECKSUM_VALIDATION") or "when_required",
    }
    return FileSystem(use_listings_cache=False, skip_instance_cache=True, config_kwargs=config)


def _reply(error: BaseException) -> tuple[int, str]:
    """Return the HTTP status and S3's code for an error, or 0 and no code if no answer came."""
    cause = error if isinstance(error, boto.ClientError) else error.__cause__
    if not isinstance(cause, boto.ClientError):
        return 0, ""
    return cause.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0), cause.response["Error"].get("Code", "")


def _needs_new_credentials(error: BaseException) -> bool:
    # botocore reports a role's keys that it failed to renew as a bare RuntimeError.
    stale = isinstance(error, RuntimeError) and "credentials" in str(error).lower()
    return stale or isinstance(error, _NO_CREDENTIALS) or _reply(error)[1] in _EXPIRED


def _judge(error: Exception) -> Failure:
    status, code = _reply(error)
    if _needs_new_credentials(error):
        if isinstance(error, boto.NoCredentialsError):
            may_come = os.environ.get("AWS_EC2_METADATA_DISABLED", "").lower() != "true"
        else:
            may_come = not os.environ.get("AWS_ACCESS_KEY_ID")  # a role or a file can be renewed; a variable cannot
        return Failure.UNREACHED if may_come else Failure.LASTING
    if status in (429, 503) or code in _THROTTLED:
        return Failure.THROTTLED
    if status:
        return Failure.PASSING if status in (408, 500, 502, 504) or code in _PASSING else Failure.LASTING
    if retries.certificate_problem(error):
        return Failure.LASTING
    if isinstance(error, boto.EndpointConnectionError | boto.SSLError | boto.ProxyConnectionError):
        return Failure.UNREACHED
    return (
        Failure.PASSING if isinstance(error, _BROKEN) and not isinstance(error, FileNotFoundError) else Failure.LASTING
    )


def _translated(error: BaseException, location: str) -> Exception:
    location, reason = redact(location.rstrip("/")), retries.describe(error)
    if isinstance(error, boto.NoCredentialsError):
        return UserError(
            f"{location}: no AWS credentials. Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, or give "
            "the machine a role."
        )
    if _needs_new_credentials(error):
        return UserError(
            f"{location}: the AWS credentials have expired or could not be renewed ({reason}). Renew them, and run the "
            "same command again. A role or a profile is renewed while a job runs, and AWS_SESSION_TOKEN is not."
        )
    if problem := retries.certificate_problem(error):
        return UserError(
            f"{location}: the store's TLS certificate is not trusted ({problem}). Set AWS_CA_BUNDLE to the file of the "
            "authority that signed it, on every node."
        )
    if isinstance(error, UserError):
        return error
    if isinstance(error, PermissionError):
        return PermissionError(errno.EACCES, f"{reason} (check the AWS credentials and their rights)", location)
    if isinstance(error, OSError):
        number = {FileNotFoundError: errno.ENOENT, FileExistsError: errno.EEXIST}.get(type(error), error.errno)
        return OSError(number or errno.EIO, reason, location)
    return UserError(f"{location}: {reason}. Check the URL and the AWS variables.")
