"""A client for the Ray Jobs API.

Ray's own client takes seconds to import, has no time limits, and lets `RAY_ADDRESS` override the address it is given.
"""

import asyncio
import hashlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from vitrail.cluster import storage
from vitrail.errors import RunError, UserError

GREETING_SECONDS = 10
ANSWER_SECONDS = 120
ENDED = ("succeeded", "failed", "stopped")


@dataclass(frozen=True)
class Submission:
    """The state of one job that was submitted to a Ray cluster."""

    id: str
    status: str  # pending | running | succeeded | failed | stopped
    message: str
    exit_code: int | None
    started: float | None  # seconds since 1970
    ended: float | None
    node: str | None  # where the driver runs
    metadata: Mapping[str, str]


class _NotFound(RunError):
    pass


def normalise(address: str) -> str:
    """Return the dashboard's URL, or raise UserError. A bare host:port is taken as http."""
    url = (address if storage.is_remote(address) else f"http://{address}").rstrip("/")
    shown = storage.redact_url(url)
    try:
        parts = urlsplit(url)
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and address != "auto"
    except ValueError:
        usable = False
    if not usable:
        raise UserError(f"--address {shown}: give the URL of the cluster's dashboard, such as http://127.0.0.1:8265.")
    if shown != url:
        raise UserError(f"--address {shown}: leave credentials out of the URL. Ray's token goes in RAY_AUTH_TOKEN.")
    return url


def _find_token() -> tuple[str, str]:
    """Return the token, which may be empty, and where it was looked for: Ray's own places, in the same order."""
    if token := os.environ.get("RAY_AUTH_TOKEN", "").strip():
        source = "RAY_AUTH_TOKEN"
    else:
        named = os.environ.get("RAY_AUTH_TOKEN_PATH")
        file = Path(named or "~/.ray/auth_token").expanduser()
        source = str(file)
        try:
            token = file.read_text(encoding="utf-8-sig", errors="replace").strip()
        except OSError as error:
            if named or not isinstance(error, FileNotFoundError):
                raise UserError(f"Cannot read Ray's token from {file}: {error.strerror}.") from None
    if not (token.isascii() and token.isprintable()):
        raise UserError(f"{source} does not hold a Ray token, which is one line of ASCII.")
    return token, source


class JobsApi:
    """A client for one cluster's Jobs API. Making one checks that the cluster answers and accepts our token."""

    def __init__(self, address: str) -> None:
        self.url = normalise(address)
        token, source = _find_token()
        self._headers = {"Authorization": f"Bearer {token}"} if token else {}
        try:
            status, body = asyncio.run(self._send("GET", "/api/version", GREETING_SECONDS))
            if status == 401 and token:  # how a cluster without authentication answers a token; a wrong one gets 403
                self._headers = {}
                status, body = asyncio.run(self._send("GET", "/api/version", GREETING_SECONDS))
        except RunError as error:
            raise UserError(f"{error} Check --address: it is the dashboard's URL, on port 8265 by default.") from None
        if status in (401, 403):
            problem = f"refused the token in {source}" if token else "needs a token"
            raise UserError(
                f"The Ray cluster at {self.url} {problem}. "
                "Run `ray get-auth-token` on its head, and put the result in RAY_AUTH_TOKEN."
            )
        try:
            self.ray_version = str(json.loads(body)["ray_version"])
        except (ValueError, KeyError, TypeError):
            raise UserError(
                f"{self.url} answers (HTTP {status}), but is not a Ray dashboard. Check --address."
            ) from None

    def _session(self, seconds: float | None) -> aiohttp.ClientSession:
        limits = aiohttp.ClientTimeout(total=seconds, connect=GREETING_SECONDS)
        return aiohttp.ClientSession(headers=self._headers, timeout=limits)

    async def _send(self, method: str, path: str, seconds: float, **options: Any) -> tuple[int, bytes]:
        try:
            async with (
                self._session(seconds) as session,
                session.request(method, self.url + path, allow_redirects=False, **options) as answer,
            ):
                return answer.status, await answer.read()
        except (aiohttp.ClientError, TimeoutError) as error:
            # Not the error's repr, which holds the request's headers.
            reason = error.strerror if isinstance(error, OSError) else "no valid HTTP"
            raise RunError(f"No Ray dashboard answers at {self.url} ({reason or 'timed out'}).") from None

    def _ask(self, method: str, path: str, **options: Any) -> bytes:
        status, body = asyncio.run(self._send(method, path, ANSWER_SECONDS, **options))
        if status != 200:
            last_line = body.decode(errors="replace").strip().rpartition("\n")[2][:300]
            failure = _NotFound if status == 404 else RunError
            raise failure(f"The Ray cluster at {self.url} answered {method} {path} with HTTP {status}: {last_line}")
        return body

    def _ask_about(self, id: str, method: str = "GET", part: str = "") -> Any:
        try:
            return json.loads(self._ask(method, f"/api/jobs/{quote(id, safe='')}{part}"))
        except _NotFound:
            raise UserError(f"The Ray cluster at {self.url} has no job {id}. A new head knows no old jobs.") from None

    def head_ip(self) -> str:
        """Return the IP address of the cluster's head."""
        where = {"filter_keys": "is_head_node", "filter_predicates": "=", "filter_values": "true"}
        return str(
            json.loads(self._ask("GET", "/api/v0/nodes", params=where))["data"]["result"]["result"][0]["node_ip"]
        )

    def upload(self, archive: bytes) -> str:
        """Store a zip file in the cluster, and return its URI for a `working_dir`."""
        name = f"_ray_pkg_{hashlib.sha256(archive).hexdigest()[:40]}.zip"
        try:
            self._ask("GET", f"/api/packages/gcs/{name}")  # this also keeps the package until the job has claimed it
        except _NotFound:
            self._ask("PUT", f"/api/packages/gcs/{name}", data=archive)
        return f"gcs://{name}"

    def submit(self, id: str, entrypoint: str, runtime_env: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
        """Start a job under `id`, which runs the shell command `entrypoint`."""
        request = {"submission_id": id, "entrypoint": entrypoint, "runtime_env": runtime_env, "metadata": metadata}
        self._ask("POST", "/api/jobs/", json=request)

    def look_up(self, id: str) -> Submission:
        """Return a job's present state, or raise UserError if the cluster has no such job."""
        job = self._ask_about(id)
        started, ended = (job[key] / 1000 if job.get(key) else None for key in ("start_time", "end_time"))
        return Submission(
            id=id,
            status=job["status"].lower(),
            message=job.get("message") or "",
            exit_code=job.get("driver_exit_code"),
            started=started,
            ended=ended,
            node=job.get("driver_node_id"),
            metadata=job.get("metadata") or {},
        )

    def drivers(self) -> list[tuple[str, int]]:
        """Return the address and process ID of each running job's driver."""
        running = (job for job in json.loads(self._ask("GET", "/api/jobs/")) if job["status"] == "RUNNING")
        drivers = (job.get("driver_info") for job in running)
        return [(info["node_ip_address"], int(info["pid"])) for info in drivers if info]

    def stop(self, id: str) -> None:
        """Ask the cluster to stop a job, without waiting for it to end."""
        self._ask_about(id, "POST", "/stop")

    def log(self, id: str) -> str:
        """Return all that a job has printed so far."""
        return str(self._ask_about(id, part="/logs")["logs"])

    def last_line(self, node: str, file: str) -> str | None:
        """Return the last line of a file in a node's log folder, or None if there is no such file."""
        try:
            return self._ask(
                "GET", "/api/v0/logs/file", params={"node_id": node, "filename": file, "lines": 1}
            ).decode()
        except RunError:
            return None

    def follow(self, id: str, write: Callable[[str], object]) -> Submission:
        """Pass on a job's log from its start until the job ends. A dropped connection is picked up where it broke."""
        shown = 0

        async def tail() -> None:
            nonlocal shown
            url, seen = f"{self.url}/api/jobs/{quote(id, safe='')}/logs/tail", 0
            try:
                async with self._session(None) as session, session.ws_connect(url, heartbeat=60) as socket:
                    async for message in socket:
                        if message.type == aiohttp.WSMsgType.TEXT:
                            write(message.data[max(0, shown - seen) :])
                            seen += len(message.data)
                            shown = max(shown, seen)
            except (aiohttp.ClientError, TimeoutError):
                await asyncio.sleep(1)  # if the cluster is really gone, the look-up says so

        while (job := self.look_up(id)).status not in ENDED:
            asyncio.run(tail())
        write(self.log(id)[shown:])
        return job
