"""Requests to stop a job: Ctrl-C, SIGTERM, a failure in another trial or a newer driver."""

import logging
import math
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from vitrail.errors import RunError

GRACE_SECONDS = 300  # for a last checkpoint

logger = logging.getLogger(__name__)


class Stopped(RunError):
    """The job was asked to stop. The same command resumes it."""


class Stop:
    """A request to stop, which the driver's threads share, with a deadline for a last checkpoint."""

    def __init__(self) -> None:
        self._message: str | None = None
        self._deadline = math.inf
        self.superseded = False

    def request(self, message: str = "Stopped. Run the same command to resume.", grace: float = GRACE_SECONDS) -> None:
        """Ask the job to stop within `grace` seconds. The first message and the earliest deadline hold."""
        self._message = self._message or message
        self._deadline = min(self._deadline, time.monotonic() + grace)

    def supersede(self) -> None:
        """Stop at once, because another driver has taken over the output."""
        self.superseded = True
        self.request("Another driver has taken over this output, so this one has stopped.", grace=0)

    def is_set(self) -> bool:
        """Return whether a stop has been asked for."""
        return self._message is not None

    def is_urgent(self) -> bool:
        """Return whether the time for a last checkpoint has run out."""
        return time.monotonic() >= self._deadline

    def check(self) -> None:
        """Raise if a stop has been asked for."""
        if self._message:
            raise Stopped(self._message)

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        """In the block, SIGINT or SIGTERM asks for a checkpoint, and a second Ctrl-C does not wait for it."""

        def handle(number: int, _: FrameType | None) -> None:
            if not self.is_set():
                hint = " Press Ctrl-C again to stop at once." if number == signal.SIGINT else ""
                logger.info("Stopping after a checkpoint.%s", hint)
                self.request()
            elif number == signal.SIGINT:
                self.request(grace=0)

        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        previous_handlers = {number: signal.signal(number, handle) for number in numbers}
        try:
            yield
        finally:
            for number, handler in previous_handlers.items():
                signal.signal(number, handler)
