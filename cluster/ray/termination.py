"""SIGTERM, which Slurm, systemd and a pre-empted machine send to every process at once. A checkpoint comes first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_received = threading.Event()


@contextmanager
def withheld_from_children() -> Iterator[None]:
    """Processes started in the block, and theirs, never get SIGTERM. Ray replaces a handler, but leaves a mask."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def defer() -> None:
    """In a worker's main thread, in the place of Ray's handler, which exits."""
    signal.signal(signal.SIGTERM, lambda *_: _received.set())


def is_requested() -> bool:
    return _received.is_set() or signal.SIGTERM in signal.sigpending()
