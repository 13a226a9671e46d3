"""SIGTERM, which Slurm, systemd and a pre-empted machine send to every process at once. A checkpoint comes first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_received = threading.Event()


@contextmanager
def withheld_from_children() -> Iterator[None]:
    """Block SIGTERM, so that processes started in the block, and theirs, never get it.

    Ray replaces a signal's handler, but leaves the mask.
    """
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def defer() -> None:
    """Make SIGTERM only set a flag, in place of Ray's handler, which exits. Call it in a worker's main thread."""
    signal.signal(signal.SIGTERM, lambda *_: _received.set())


def is_requested() -> bool:
    """Return whether this process has been sent SIGTERM, be it handled or still blocked."""
    return _received.is_set() or signal.SIGTERM in signal.sigpending()
