"""A Ray of one node, on loopback, that belongs to this process.

`ray.init()` alone would also start an autoscaler, a log monitor and the dashboard's server, which asks the clouds'
metadata addresses where it is, even with the dashboard and usage statistics off. None is of use here and each costs
a second or more, so the node is built from Ray's parts. That is why pyproject.toml holds Ray to one minor release.
"""

import os
import secrets
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any, TextIO

import psutil

import vitrail
from vitrail.cluster.cores import usable_cores
from vitrail.cluster.patching import replaced
from vitrail.cluster.ray import health, launcher, open_files, termination
from vitrail.cluster.ray.forkserver import ForkServer
from vitrail.cluster.resources import SHORT_SPIN

_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's name for "loopback only", on any system
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_CLOUD_INSTANCE_ID": "",  # in a pod of KubeRay's, it names that pod's own node
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}
_SYSTEM_CONFIG: dict[str, Any] = {
    "enable_metrics_collection": False,
    "enable_worker_prestart": False,  # one process for each logical CPU, most of them never used
    "prestart_worker_first_driver": False,
    "gcs_pull_resource_loads_period_milliseconds": 250,  # a new group waits until the old one's room shows as free
    "worker_niceness": 0,  # at Ray's 15, anything else on the machine starves the training
    "kill_worker_timeout_milliseconds": 500,  # between a SIGTERM, which no process here gets, and SIGKILL
    "gcs_rpc_server_reconnect_timeout_s": 10**6,  # after that Ray ends the driver, which could have started another
}


def logical_cpus(cores: int, wanted: int) -> int:
    """Return the number of CPUs for an embedded Ray to offer, which may be more than the cores.

    It is enough to try a job for several workers on a laptop, but not so many that a cluster's job would start.
    """
    return max(cores, min(wanted, max(8, 2 * cores)))


def import_path() -> list[str]:
    """Return the folders from which workers can import what the driver can."""
    folders = [*sys.path, str(Path(vitrail.__file__).parents[1])]
    return list(dict.fromkeys(os.path.abspath(folder) for folder in folders))


def _python_path() -> str:
    """Return `import_path` as a PYTHONPATH, which has no way to write a folder with a colon in its name."""
    return os.pathsep.join(folder for folder in import_path() if os.pathsep not in folder)


def fork_server(modules: Sequence[str]) -> ForkServer | None:
    """Return a fork server for `started`, whose processes begin with `modules` imported. Off Linux, return None."""
    if sys.platform != "linux":
        return None
    open_files.raise_own_limit()
    threads = {"OMP_NUM_THREADS": "1"}  # Ray sets it as a task begins, which for a fork is after NumPy has read it
    defaults = {name: value for name, value in (threads | SHORT_SPIN).items() if name not in os.environ}
    return ForkServer(modules, defaults | _SETTINGS | {"PYTHONPATH": _python_path()})


@contextmanager
def started(min_cpus: int, log: TextIO, stall_seconds: float, forks: ForkServer | None = None) -> Iterator[None]:
    """Start the node and join it. At the end, stop all its processes and append the workers' output to `log`."""
    import ray
    from ray._private import ray_constants
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    with ExitStack() as stack:
        stack.callback(AuthenticationTokenLoader.instance().reset_cache)
        stack.callback(Config.initialize, "")
        stack.enter_context(_environment(_SETTINGS | {"RAY_AUTH_TOKEN": secrets.token_hex(32)}))
        stack.enter_context(replaced(ray_constants, ENABLE_RAY_CLUSTER=False))
        Config.initialize("")  # Ray reads its variables and its token once, perhaps before ours were set
        AuthenticationTokenLoader.instance().reset_cache()

        open_files.raise_own_limit()
        node = _start_node(min_cpus, forks)
        logs = Path(node.get_logs_dir_path())
        log.write(f"Embedded Ray at {node.gcs_address}. While it runs, its own logs are in {logs}\n")
        stack.callback(_remove_session, Path(node.get_session_dir_path()))
        stack.callback(_collect_output, logs, log)
        stack.callback(_stop_node, node)
        stack.enter_context(_watched(node))
        daemons = {name: node.all_processes[name][0].process for name in ("gcs_server", "raylet")}
        stack.enter_context(health.monitored(daemons, stall_seconds, forks))
        stack.callback(ray.shutdown)
        # This carries the folders that PYTHONPATH cannot. A worker puts each in turn at the front of its path.
        job = ray.job_config.JobConfig(_py_driver_sys_path=import_path()[::-1])
        ray.init(node.gcs_address, log_to_driver=False, job_config=job, _node_ip_address=node.node_ip_address)
        yield


@contextmanager
def _environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Set some variables for a while. Keep what other threads set meanwhile."""
    before = {name: os.environ[name] for name in variables if name in os.environ}
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in variables.keys() - before.keys():
            os.environ.pop(name, None)
        os.environ.update(before)


def _start_node(min_cpus: int, forks: ForkServer | None) -> Any:
    from ray._private import utils
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig

    parameters = RayParams(
        num_cpus=logical_cpus(usable_cores(), min_cpus),
        node_ip_address="127.0.0.1",
        no_monitor=True,
        include_log_monitor=False,  # type: ignore[arg-type]
        include_dashboard=False,
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
        setup_worker_path=launcher.__file__ if forks else None,
        _system_config=dict(_SYSTEM_CONFIG),
    )
    with (
        _environment({"PYTHONPATH": _python_path(), launcher.VARIABLE: forks.name if forks else ""}),
        termination.withheld_from_children(),
        replaced(Node, start_api_server=lambda *_, **__: None),
        # As on a minimal install: the node's agent then loads none of the dashboard's modules, and serves nothing.
        replaced(utils, get_dashboard_dependency_error=ImportError),
    ):
        return Node(parameters, head=True, shutdown_at_exit=False, spawn_reaper=True, ray_init_cluster=True)


def _daemons(node: Any) -> list[psutil.Process]:
    processes = (info.process for infos in node.all_processes.values() for info in infos)
    return [psutil.Process(process.pid) for process in processes if process.poll() is None]


@contextmanager
def _watched(node: Any) -> Iterator[None]:
    """Within the block, have the raylet's agents killed if this process dies.

    Its daemons and workers follow it by themselves, but the agents take a minute to give up. So a shell waits on a pipe
    that only our death closes.
    """
    agents = [str(child.pid) for daemon in _daemons(node) for child in daemon.children()]
    command = ["/bin/sh", "-c", 'read _; kill -9 "$@"', "vitrail-watch", *agents]
    pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(command, start_new_session=True, **pipes) as shell:
        try:
            yield
        finally:
            shell.kill()


def _stop_node(node: Any) -> None:
    """Kill the node's processes. It holds nothing that lasts, so there is no reason to wait for it to wind down."""
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)
    node.destroy_external_storage()


def _remove_session(folder: Path) -> None:
    """Remove the node's folder from Ray's temporary directory, with the link that names it as the latest."""
    latest = folder.with_name("session_latest")
    with suppress(OSError):
        if latest.readlink().name == folder.name:
            latest.unlink()
    shutil.rmtree(folder, ignore_errors=True)


def _collect_output(logs: Path, log: TextIO) -> None:
    for path in sorted([*logs.glob("worker-*"), logs / "raylet.err", logs / "gcs_server.err"]):
        with suppress(FileNotFoundError), path.open(encoding="utf-8", errors="replace") as lines:
            source = path.name.rpartition("-")[2]
            # Lines such as ":task_name:read" are marks for the log monitor.
            log.writelines(f"({source}) {line}" for line in lines if not line.startswith(":"))
