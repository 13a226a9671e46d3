"""The one policy for requests to a store: back off, send fewer at once when throttled, and at last give up.

All of it runs on fsspec's event loop, so nothing here needs a lock, and any wait can be cut short.
"""

import asyncio
import logging
import math
import os
import random
import ssl
import time
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from typing import TypeVar

from vitrail.cluster.storage.redaction import redact
from vitrail.errors import Outage, UserError

T = TypeVar("T")

CONNECTIONS = 64
PATIENCE_SECONDS = 600.0
FIRST_CONTACT_SECONDS = 30.0
CONNECT_SECONDS = 5.0
SILENCE_SECONDS = 30.0  # after which a request is dropped, and sent again
SLOWEST_TRANSFER = 250e3  # bytes a second
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 8.0
WARN_FAILING, WARN_SILENT, WARN_EVERY = 3.0, 8.0, 30.0

logger = logging.getLogger(__name__)
_patience: ContextVar[float | None] = ContextVar("patience", default=None)
_jitter = random.SystemRandom()  # processes that were seeded alike must not retry in step


class Failure(Enum):
    """The kinds of failed request, which decide whether and how it is tried again."""

    LASTING = auto()  # an answer, such as "no such file"
    PASSING = auto()
    THROTTLED = auto()
    UNREACHED = auto()  # no server or no credentials: a mistake in the set-up, unless they have worked before


@contextmanager
def patience(seconds: float) -> Iterator[None]:
    """Within the block, and in this thread, each request to a store ends within `seconds`, retries included."""
    token = _patience.set(seconds)
    try:
        yield
    finally:
        _patience.reset(token)


def default_patience() -> float:
    """Return how many seconds a failing request is tried for: `VITRAIL_STORAGE_SECONDS`, or ten minutes."""
    text = os.environ.get("VITRAIL_STORAGE_SECONDS") or str(PATIENCE_SECONDS)
    try:
        if 0 < (seconds := float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise UserError(f"VITRAIL_STORAGE_SECONDS is {text!r}. Give a number of seconds above 0, such as 600.")


class _Store:
    """This process's dealings with one bucket or host. `limit` halves when it throttles, and grows with each answer."""

    def __init__(self) -> None:
        self.limit, self.has_answered = float(CONNECTIONS), False
        self._active, self._waiting = 0, deque[asyncio.Future[None]]()
        self._lowered_at = self._warned_at = -math.inf
        self._owes_good_news = False

    async def enter(self) -> None:
        self._waiting.append(turn := asyncio.get_running_loop().create_future())
        self._admit()
        try:
            await turn
        except asyncio.CancelledError:
            if not turn.cancelled():
                self.leave()
            raise

    def leave(self) -> None:
        self._active -= 1
        self._admit()

    def _admit(self) -> None:
        while self._waiting and self._active + 1 <= self.limit:
            if not (turn := self._waiting.popleft()).done():
                self._active += 1
                turn.set_result(None)

    def answered(self, location: str) -> None:
        self.limit, self.has_answered = min(self.limit + 0.1, CONNECTIONS), True
        if self._owes_good_news:
            self._owes_good_news = False
            logger.info("%s answers again.", _root(redact(location)))

    def throttled(self, sent_at: float) -> None:
        if sent_at > self._lowered_at:  # else it was sent at the old limit, and is no news
            self.limit, self._lowered_at = max(self.limit / 2, 1), time.monotonic()

    def warn(self, location: str, problem: str, began: float, seconds: float) -> None:
        if (now := time.monotonic()) - self._warned_at >= WARN_EVERY:
            self._warned_at, self._owes_good_news = now, True
            fewer = f", {int(self.limit)} at a time" if self.limit < CONNECTIONS else ""
            message = f"{location}: storage has failed for {now - began:.0f} s ({problem})."
            # A caller in a hurry gives up sooner than the job does, so its limit would mislead.
            trying = f"Trying for up to {seconds:.0f} s" if _patience.get() is None else "Still trying"
            logger.warning("%s %s%s.", redact(message), trying, fewer)


_stores: dict[str, _Store] = {}
os.register_at_fork(after_in_child=_stores.clear)


def _root(location: str) -> str:
    return "/".join(location.split("/", 3)[:3])


async def persist(
    location: str, request: Callable[[], Awaitable[T]], judge: Callable[[Exception], Failure], size: int = 0
) -> T:
    """Send one request until it is answered. An `Outage` has the last failure as its cause.

    A client notices by itself when an answer stops coming, but not when an upload stops going. So give the `size` of
    what is sent, and an attempt gets the time that this takes on the slowest of links.
    """
    root = _root(location)
    if root not in _stores:
        _stores[root] = _Store()
    store = _stores[root]
    transfer, began = size / SLOWEST_TRANSFER, time.monotonic()
    asked = _patience.get()
    seconds = default_patience() + transfer if asked is None else asked
    last: Exception | None = None
    pause, loop = FIRST_PAUSE, asyncio.get_running_loop()
    try:
        async with asyncio.timeout(seconds):
            while True:
                await store.enter()
                sent_at = time.monotonic()
                alarm = loop.call_later(WARN_SILENT + transfer / 4, store.warn, location, "no answer", began, seconds)
                try:
                    async with asyncio.timeout(SILENCE_SECONDS + transfer if size else None):
                        result = await request()
                    store.answered(location)
                    return result
                except Exception as error:
                    alarm.cancel()
                    failure, last, spent = judge(error), error, time.monotonic() - began
                    if failure is Failure.LASTING:
                        store.answered(location)
                        break
                    if failure is Failure.THROTTLED:
                        store.throttled(sent_at)
                    is_new = failure is Failure.UNREACHED and not store.has_answered
                    allowed = min(seconds, FIRST_CONTACT_SECONDS) if is_new else seconds
                    if spent >= allowed:
                        raise TimeoutError from None
                    if spent >= WARN_FAILING:
                        store.warn(location, describe(error), began, allowed)
                    # It keeps its place while it waits, so that a lower limit also means fewer retries.
                    await asyncio.sleep(min(pause * _jitter.uniform(0.5, 1), allowed - spent))
                    pause = min(2 * pause, LONGEST_PAUSE)
                finally:
                    alarm.cancel()
                    store.leave()
    except TimeoutError:
        problem = describe(last) if last else "no answer"
        outage = Outage(redact(f"{location}: storage failed for {time.monotonic() - began:.0f} s ({problem})."))
        raise outage from last
    assert last is not None
    raise last


def certificate_problem(error: BaseException | None) -> str | None:
    """Return why a server's TLS certificate was refused, if that lies behind `error`. No retry mends it."""
    while error is not None:
        if isinstance(error, ssl.SSLCertVerificationError) and hasattr(error, "verify_message"):
            return error.verify_message.rstrip(".")
        error = error.__cause__ or error.__context__
    return None


def describe(error: BaseException) -> str:
    """Return an error as one short line, without secrets."""
    if isinstance(error, TimeoutError) or "Timeout" in type(error).__name__:
        return "no answer"
    text = getattr(error, "strerror", None) or str(error) or type(error).__name__
    return " ".join(redact(str(text)).split())[:200].rstrip(".")
