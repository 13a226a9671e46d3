"""One driver owns an output: it creates `attempts/<n>` exclusively, and renews a heartbeat in it."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import psutil

from vitrail.cluster import storage
from vitrail.errors import UserError

FORMAT = 1
HEARTBEAT_SECONDS = 5.0
STALE_SECONDS = 60.0  # long enough for a slow store, and for hosts whose clocks differ a little
REQUEST_SECONDS = 10.0  # a beat that takes longer gives way to the next, which has the right time in it
WATCH_SECONDS = 15.0  # an owner beats this soon after storage is back
LONGEST_OUTAGE = 3600.0

logger = logging.getLogger(__name__)


def is_held(output: str) -> bool:
    """Return whether a live driver owns the output."""
    _, owner = _latest(output)
    return owner is not None and _is_alive(owner)


@contextmanager
def hold(output: str, on_superseded: Callable[[], None]) -> Iterator[int]:
    """Own `output`, and yield the attempt's number. If another driver takes over, `on_superseded` is called."""
    storage.check_writable(output)
    latest, owner = _latest(output)
    if owner is not None and (_is_alive(owner) or _beats_again(output, owner)):
        raise UserError(
            f"{output} is in use by another driver (process {owner['pid']} on {owner['host']}). Stop that one, or "
            f"choose another `output`. If its machine has died, the output is free {STALE_SECONDS:.0f} s later."
        )
    location, successor = (storage.join(output, "attempts", str(latest + i)) for i in (1, 2))
    me = {"host": socket.gethostname(), "pid": os.getpid(), "started": psutil.Process().create_time()}

    def state(released: bool = False) -> dict[str, Any]:
        return {"format": FORMAT, **me, "heartbeat": time.time(), "released": released}

    try:
        storage.create(location, json.dumps(state()).encode())
    except FileExistsError:
        raise UserError(f"{output} is in use by another driver, which started at the same moment.") from None
    ended = threading.Event()

    def beat() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            try:
                with storage.patience(REQUEST_SECONDS):
                    if storage.exists(successor):
                        on_superseded()
                        return
                    storage.write_json(location, FORMAT, state())
            except Exception as error:  # the store may be back by the next beat
                logger.debug("Could not renew %s: %s", location, error)

    heart = threading.Thread(target=beat, name="lease", daemon=True)
    heart.start()
    try:
        yield latest + 1
    finally:
        ended.set()
        heart.join()
        with suppress(OSError, UserError), storage.patience(REQUEST_SECONDS):  # it goes stale by itself
            storage.write_json(location, FORMAT, state(released=True))


def _latest(output: str) -> tuple[int, dict[str, Any] | None]:
    """Return the newest attempt's number and its owner's record, or (0, None) if there is none."""
    folder = storage.join(output, "attempts")
    latest = max((int(name) for name in storage.names(folder) if name.isdecimal()), default=0)
    if not latest:
        return 0, None
    location = storage.join(folder, str(latest))
    if not storage.is_remote(location) and not (status := os.stat(location)).st_size:
        # With no hard links, the file is made first and filled after.
        return latest, {"host": "an unknown host", "pid": "?", "heartbeat": status.st_mtime, "released": False}
    return latest, storage.read_json(location, FORMAT)


def _is_alive(owner: dict[str, Any]) -> bool:
    return time.time() - owner["heartbeat"] <= STALE_SECONDS and _may_be_running(owner)


def _beats_again(output: str, owner: dict[str, Any]) -> bool:
    """Wait for a new heartbeat, and return whether one came. An old one may only mean that the store was down."""
    if not (storage.is_remote(output) and _may_be_running(owner)) or time.time() - owner["heartbeat"] > LONGEST_OUTAGE:
        return False
    logger.info(
        "The last driver of %s did not end cleanly. Waiting %.0f s for a sign of it.",
        storage.redact(output),
        WATCH_SECONDS,
    )
    deadline = time.monotonic() + WATCH_SECONDS
    while time.monotonic() < deadline:
        time.sleep(HEARTBEAT_SECONDS / 5)
        if (latest_owner := _latest(output)[1]) and _is_alive(latest_owner):
            return True
    return False


def _may_be_running(owner: dict[str, Any]) -> bool:
    if owner["released"]:
        return False
    if owner["host"] != socket.gethostname():
        return True
    try:
        process = psutil.Process(owner["pid"])
        same = abs(process.create_time() - owner["started"]) < 2  # else its id has been given to another process
        return bool(same and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False
