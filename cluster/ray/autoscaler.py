"""The nodes as Ray's autoscaler sees them, and how to ask it for more.

`request_resources` is one slot for the whole cluster, which Ray Train and Ray Data overwrite and which outlives a
killed driver. Work that is waiting for a place says the same, belongs to this job alone, and ends with it.
"""

import functools
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import psutil

from vitrail.cluster.nodes import Node
from vitrail.cluster.ray import health
from vitrail.errors import WorkersLost

STALE_SECONDS = 1.5  # the head asks the nodes what they have free once a second
ANSWER_SECONDS = 2
SIDECAR_SECONDS = 30  # for an autoscaler that starts beside the head to make itself known

_DEAD, _DRAINING = 2, 4  # of the enum NodeStatus
_wishes: list[Any] = []


class NoAnswer(WorkersLost):
    """The cluster's head does not answer."""


def _status(patience: float = 60) -> Any:
    """Return the cluster's status as the autoscaler gets it, trying for `patience` seconds.

    No public call tells what each node has free, which are being drained, or what an autoscaler has refused.
    """
    from ray.core.generated.autoscaler_pb2 import GetClusterStatusReply  # type: ignore[attr-defined]
    from ray.exceptions import RayError
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    deadline = time.monotonic() + patience
    while True:
        health.check()
        try:
            return GetClusterStatusReply.FromString(internal_kv_get_gcs_client().get_cluster_status(ANSWER_SECONDS))
        except RayError:
            if time.monotonic() >= deadline:
                raise NoAnswer("Ray's head does not answer") from None
            time.sleep(0.1)


def nodes(patience: float = 60) -> list[Node]:
    """Return the cluster's live nodes, or raise `NoAnswer` if the head is silent for `patience` seconds."""
    state = _status(patience).cluster_resource_state
    live = [
        Node(
            dict(node.total_resources),
            dict(node.labels),
            node.node_id.hex(),
            busy={name: total - node.available_resources.get(name, 0) for name, total in node.total_resources.items()},
            draining=node.status == _DRAINING,
            launched=bool(node.instance_id) and _can_add_nodes(state.cluster_session_name),
        )
        for node in state.node_states
        if node.status != _DEAD
    ]
    if not live:
        health.note_no_node()
    return live


@functools.cache
def _can_add_nodes(session: str) -> bool:
    """Return whether the cluster named `session` has an autoscaler that starts nodes. Only a driver finds out.

    KubeRay gives every pod an instance ID, in a fixed cluster too, whose head runs an autoscaler that only watches.
    Nothing that the head reports tells the two apart, so this looks at how the autoscaler was started.
    """
    import ray
    from ray._private.worker import global_worker
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    if global_worker.mode != ray.SCRIPT_MODE:
        return False
    on_head = ray.remote(num_cpus=0, resources={"node:__internal_head__": 0.001})(_autoscaler_arguments)
    try:
        if arguments := ray.get(on_head.remote(session), timeout=60):
            return any(argument.startswith("--autoscaling-config") for argument in arguments)
        # KubeRay runs a real one in another container, and `ray start --no-monitor` alone runs none.
        deadline = time.monotonic() + SIDECAR_SECONDS
        while not internal_kv_get_gcs_client().internal_kv_get(b"AutoscalerMetricsAddress", None, ANSWER_SECONDS):
            if time.monotonic() >= deadline:
                return False
            time.sleep(0.5)
    except ray.exceptions.RayError:
        pass  # to wait for a GPU in vain costs less than to train on CPUs by mistake
    return True


def _autoscaler_arguments(session: str) -> list[str]:
    """Return the command line of the autoscaler that `ray start --head` began on this machine, or an empty list."""
    for process in psutil.process_iter(["cmdline"]):
        arguments = process.info["cmdline"] or []
        is_autoscaler = any("autoscaler" in argument and argument.endswith("/monitor.py") for argument in arguments)
        if is_autoscaler and any(session in argument for argument in arguments):
            return list(arguments)
    return []


def wait_until_fresh() -> None:
    """Wait, briefly, until `nodes` shows the CPUs that have just been freed as free."""
    deadline = time.monotonic() + STALE_SECONDS
    while time.monotonic() < deadline and any(node.busy.get("CPU") for node in nodes(0)):
        time.sleep(0.05)


@contextmanager
def demand(
    bundle: dict[str, float], workers: int, decode_nodes: Mapping[str, str] | None
) -> Iterator[Callable[[], bool]]:
    """Ask for all these workers at once, and for a decoding node. Yields a test of whether that was refused."""
    from ray.util import placement_group, remove_placement_group

    bundles, selectors = [bundle] * workers, [dict[str, str]()] * workers
    if decode_nodes:
        bundles, selectors = [*bundles, {"CPU": 1}], [*selectors, dict(decode_nodes)]
    group = placement_group(bundles, bundle_label_selector=selectors)
    try:
        yield lambda: any(
            group.id.hex() in gang.details for gang in _status().autoscaling_state.infeasible_gang_resource_requests
        )
    finally:
        remove_placement_group(group)


def withdraw_wishes() -> bool:
    """Ask for no more workers. Return whether any had been asked for, and so may be holding a place."""
    import ray

    had_wishes = bool(_wishes)
    while _wishes:
        ray.cancel(_wishes.pop())
    return had_wishes


def wish_for(bundle: Mapping[str, float], workers: int) -> None:
    """Ask for up to this many more workers, any number of which is welcome. Earlier wishes count towards them."""
    import ray

    if _wishes:
        _wishes[:] = ray.wait(_wishes, num_returns=len(_wishes), timeout=0)[1]
    while len(_wishes) > workers:
        ray.cancel(_wishes.pop())
    other = {name: amount for name, amount in bundle.items() if name not in ("CPU", "GPU")}
    placeholder = ray.remote(num_cpus=bundle["CPU"], num_gpus=bundle.get("GPU", 0), resources=other)(lambda: None)
    _wishes.extend(placeholder.remote() for _ in range(workers - len(_wishes)))
