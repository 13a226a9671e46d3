"""The limit on open files. A login's is often 1,024, and Ray raises it only for a driver.

A raylet holds files open for each process on its node, and dies when it runs out. Ray's head holds a connection for
each process of the whole cluster.
"""

import resource
import sys
from contextlib import suppress

WANTED = 65_536
RAYLET_FILES_PER_PROCESS = 5


def raise_own_limit() -> None:
    """Raise the limit of this process, and so of those that it starts from now on."""
    with suppress(ValueError):  # macOS has a ceiling of its own, which it does not report
        resource.setrlimit(resource.RLIMIT_NOFILE, _raised(*resource.getrlimit(resource.RLIMIT_NOFILE)))


def raise_node_limits() -> None:
    """Raise the limit of the joined cluster's raylet and head, if they run on this machine and are this user's.

    `ray start` leaves them the limit of the shell that it ran in. Other nodes see to their own in `worker_setup`.
    """
    import psutil
    import ray

    if sys.platform != "linux":
        return
    session = ray.get_runtime_context().get_session_name()
    for process in psutil.process_iter(["name"]):
        if process.info["name"] in ("raylet", "gcs_server"):
            with suppress(psutil.Error):
                if any(session in argument for argument in process.cmdline()):
                    process.rlimit(psutil.RLIMIT_NOFILE, _raised(*process.rlimit(psutil.RLIMIT_NOFILE)))


def most_processes() -> int:
    """Return how many processes a raylet can serve, if its limit is the same as this process's."""
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    return (WANTED if limit == resource.RLIM_INFINITY else limit) // RAYLET_FILES_PER_PROCESS


def _raised(soft: int, hard: int) -> tuple[int, int]:
    """Return the limits with the soft one as near to `WANTED` as the hard one allows. It is never lowered."""
    if soft == resource.RLIM_INFINITY:
        return soft, hard
    return max(soft, WANTED if hard == resource.RLIM_INFINITY else min(hard, WANTED)), hard
