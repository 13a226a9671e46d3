"""Each node's use of its CPUs, memory and GPUs, under the names of MLflow's system metrics.

A probe of our own would cost each node a process and keep the autoscaler from ever finding it idle. Ray's agents
publish these figures every few seconds anyway, so the driver listens. An embedded Ray has no such agent, and one node.
"""

import asyncio
import functools
import json
import logging
import re
import threading
from collections.abc import Iterable, Mapping
from typing import Any

import psutil

from vitrail.cluster.ray import health

log = logging.getLogger(__name__)

_MEGABYTE = 1e6  # as MLflow counts; the GPUs' memory is reported in MiB
_first_names: dict[str, str] = {}  # a node keeps its name when a namesake comes or goes, so its chart goes on


def node_usage() -> dict[str, float]:
    """Return the metrics `system/<node>/<metric>` for this node, and for every other live one that has reported."""
    import ray
    from ray.experimental.internal_kv import internal_kv_get_gcs_client

    health.check()
    context = ray.get_runtime_context()
    nodes = {  # as `ray.nodes` has them, which would wait for ever for a frozen head
        node.hex(): {"NodeManagerHostname": info.node_manager_hostname, "NodeManagerAddress": info.node_manager_address}
        for node, info in internal_kv_get_gcs_client().get_all_node_info(timeout=2).items()
        if info.state == info.ALIVE
    }
    reports = dict(latest_reports(context.gcs_address)) if len(nodes) > 1 else {}
    if context.get_node_id() not in reports:
        reports[context.get_node_id()] = _measure_here()
    names = {node: _first_names.setdefault(node, name) for node, name in node_names(nodes).items()}
    return {
        f"system/{names[node]}/{metric}": value
        for node, report in reports.items()
        if node in nodes
        for metric, value in report.items()
    }


def node_names(nodes: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Return each node's host name, which lasts over restarts, with its address or id added where two share one."""
    names = {node: str(entry["NodeManagerHostname"]) for node, entry in nodes.items()}
    addresses = {node: entry["NodeManagerAddress"] for node, entry in nodes.items()}
    short_ids = {node: node[:6] for node in nodes}
    for detail in (addresses, short_ids):
        taken = list(names.values())
        names = {node: f"{name}-{detail[node]}" if taken.count(name) > 1 else name for node, name in names.items()}
    return {node: re.sub(r"[^\w.-]", "_", name) for node, name in names.items()}


def as_metrics(cpu: float, memory: int, available: int, gpus: Iterable[Mapping[str, Any]]) -> dict[str, float]:
    """Return one node's readings under MLflow's names. `cpu` is a percentage; `memory` and `available` are bytes."""
    metrics = {
        "cpu_utilization_percentage": cpu,
        "system_memory_usage_megabytes": (memory - available) / _MEGABYTE,
        "system_memory_usage_percentage": 100 * (memory - available) / memory,
    }
    for gpu in gpus:
        prefix = f"gpu_{gpu['index']}"
        if gpu["utilizationGpu"] is not None:  # a MIG slice has none
            metrics[f"{prefix}_utilization_percentage"] = gpu["utilizationGpu"]
        if gpu["memoryTotal"]:
            metrics[f"{prefix}_memory_usage_megabytes"] = gpu["memoryUsed"] * 2**20 / _MEGABYTE
            metrics[f"{prefix}_memory_usage_percentage"] = 100 * gpu["memoryUsed"] / gpu["memoryTotal"]
    return {name: round(float(value), 1) for name, value in metrics.items()}


def _measure_here() -> dict[str, float]:
    from ray.dashboard.utils import to_google_style

    memory = psutil.virtual_memory()
    gpus = [to_google_style(gpu) for gpu in _gpu_reader().get_gpu_usage()]
    return as_metrics(psutil.cpu_percent(), memory.total, memory.available, gpus)


@functools.cache
def _gpu_reader() -> Any:
    from ray.dashboard.modules.reporter.gpu_providers import GpuMetricProvider

    psutil.cpu_percent(0.1)  # each later reading covers the time since the one before
    reader = GpuMetricProvider()
    reader.initialize()
    return reader


@functools.cache
def latest_reports(address: str) -> dict[str, dict[str, float]]:
    """Return a dictionary of each node's latest report, which a thread keeps up to date."""
    reports: dict[str, dict[str, float]] = {}
    threading.Thread(target=lambda: asyncio.run(_listen(address, reports)), name="node-usage", daemon=True).start()
    return reports


async def _listen(address: str, reports: dict[str, dict[str, float]]) -> None:
    import ray
    from ray._private.gcs_pubsub import GcsAioResourceUsageSubscriber

    try:
        subscriber = GcsAioResourceUsageSubscriber(address=address)
        await subscriber.subscribe()
        while ray.is_initialized():
            key, text = await subscriber.poll()
            if not key:  # the head is not answering
                await asyncio.sleep(1)
                continue
            report = json.loads(text)
            node = str(key).rpartition(":")[2]
            reports[node] = as_metrics(report["cpu"], report["mem"][0], report["mem"][1], report["gpus"])
        await subscriber.close()
    except Exception:
        log.debug("Stopped listening to the nodes' reports.", exc_info=True)
    finally:
        latest_reports.cache_clear()  # so that the next call listens afresh
