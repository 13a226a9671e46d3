"""Join a Ray cluster, or start a private one for the length of a block."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from vitrail.cluster import storage
from vitrail.cluster.ray.forkserver import ForkServer
from vitrail.errors import UserError

PATIENCE_SECONDS = 10
TOKEN_ADVICE = "Set RAY_AUTH_MODE=token, and put the cluster's token in RAY_AUTH_TOKEN or in ~/.ray/auth_token."

_ELSEWHERE = "`run --address` works on the cluster's own nodes; from anywhere else use `vitrail submit`."


@contextmanager
def connect(
    address: str | None,
    *,
    log_file: Path,
    min_cpus: int = 0,
    stall_seconds: float = 300,
    forks: ForkServer | None = None,
) -> Iterator[None]:
    """Be a Ray driver within the block. A process that is one already stays as it is.

    `address` is `auto`, the head's `host:port`, or None for an embedded Ray that offers up to `min_cpus` logical CPUs
    even on fewer cores. Linux ends an embedded Ray with the thread that started it, so that thread must outlive the
    block. Workers see the driver's `sys.path` and its storage, hub, NCCL and Vitrail variables as they are on entry.
    """
    if is_connected():
        yield
        return
    if address is not None:
        _check_form(address)

    from vitrail.cluster.ray import embedded, logging

    with ExitStack() as stack:
        log = stack.enter_context(logging.diverted(log_file))
        handler = signal.getsignal(signal.SIGTERM)
        try:
            ray = embedded.started(min_cpus, log, stall_seconds, forks) if address is None else _joined(address)
            stack.enter_context(ray)
        finally:  # `ray.init` installs a handler that exits at once, and the caller's may have a checkpoint to save
            if handler is not None and threading.current_thread() is threading.main_thread():
                signal.signal(signal.SIGTERM, handler)
        yield


def is_connected() -> bool:
    """Return whether this process has joined a Ray cluster, without importing Ray."""
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _check_form(address: str) -> None:
    shown = storage.redact_url(address)
    if storage.is_remote(address):
        raise UserError(
            f"--address {shown}: `run` joins a cluster from one of its nodes, with `auto` or host:port. "
            "From anywhere else, use `vitrail submit JOB --address http://HEAD:8265`."
        )
    host, _, port = address.rpartition(":")
    if address != "auto" and not (host and port.isdigit() and shown == address):
        raise UserError(f"--address {shown}: give `auto`, or the head's host:port, such as 10.0.0.1:6379.")


@contextmanager
def _joined(address: str) -> Iterator[None]:
    import ray
    from ray.exceptions import AuthenticationError

    from vitrail.cluster.ray import open_files, usage, worker_setup

    head = _find_head(address)
    try:
        ray.init(head, runtime_env={"worker_process_setup_hook": worker_setup.setup_hook()})
    except AuthenticationError:
        raise UserError(f"The Ray cluster at {head} did not accept the token. {TOKEN_ADVICE}") from None
    except ConnectionError as error:
        reason = str(error.__cause__ or error).partition("\n")[0]
        raise UserError(f"Cannot join the Ray cluster at {head}: {reason} {_ELSEWHERE}") from None
    else:
        open_files.raise_node_limits()
        usage.latest_reports(ray.get_runtime_context().gcs_address)  # so that all nodes are in the first sample
        yield
    finally:
        ray.shutdown()


def _find_head(address: str) -> str:
    """Return the head's host:port, once it has answered. Left to itself, Ray tries a dead address for many minutes."""
    import grpc
    from ray._private.grpc_utils import init_grpc_channel
    from ray._private.services import canonicalize_bootstrap_address, find_node_ids

    try:
        head = str(canonicalize_bootstrap_address(address))
        with init_grpc_channel(head, options=[("grpc.enable_http_proxy", 0)]) as channel:
            grpc.channel_ready_future(channel).result(PATIENCE_SECONDS)
    except (OSError, ValueError, grpc.FutureTimeoutError):
        raise UserError(
            f"--address {address}: no Ray cluster answers there. Start one with `ray start --head` (its port is 6379 "
            "by default), or leave --address out to run on this machine."
        ) from None
    if not find_node_ids():
        raise UserError(f"--address {address}: no Ray node runs on this machine. {_ELSEWHERE}")
    return head
