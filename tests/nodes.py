"""Real Ray clusters on this machine, started with `ray start`.

    with nodes.cluster(cpus=1, isolated=True) as cluster:
        second = cluster.add_node(cpus=1)
        cluster.head.run([sys.executable, "-m", "vitrail.jobs", "run", job, "--address", cluster.address])
        second.kill()
        second.start()

With `isolated`, each node has its own network namespace, on a bridge with no route to anywhere else. This process is
on the bridge too, at `cluster.host`: servers that the nodes use must listen there. Without it, all share loopback.
Nodes inherit this process's environment as it is when they start.
"""

import contextlib
import functools
import itertools
import json
import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import urllib.request
from pathlib import Path

import psutil
import pytest

from tests.servers import free_port, wait_for

RAY = [sys.executable, "-m", "ray.scripts.scripts"]
# In its loopback-only mode `ray start` refuses to add a node, and outside it takes 127.0.0.1 for the public address.
RAY_ON_LOOPBACK = [
    sys.executable,
    "-c",
    "from ray.scripts import scripts; scripts.ray_constants.ENABLE_RAY_CLUSTER = True; "
    "scripts.services.node_ip_address_from_perspective = lambda *_, **__: '127.0.0.1'; scripts.main()",
]
NEEDS_ROOT = "needs root, for network namespaces and mounts: run `sudo .ci/run`"
MARK = "TEST_NODE_ID"  # in the environment of all that a node starts, orphans included

SYSTEM_CONFIG = {
    # A dead node is noticed in about 5 s. A live one that is starved of CPU has 50 s.
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 1000,
    "health_check_timeout_ms": 10_000,
    "health_check_failure_threshold": 5,
    "enable_worker_prestart": False,
    "prestart_worker_first_driver": False,
    "enable_metrics_collection": False,
    "worker_niceness": 0,
}


def _ip(arguments, inside=()):
    subprocess.run([*inside, "ip", *arguments.split()], check=True)


@functools.cache
def can_isolate():
    tools = all(map(shutil.which, ["ip", "unshare", "nsenter"]))
    probe = ["unshare", "--net", "ip", "link", "add", "probe", "type", "bridge"]
    return tools and subprocess.run(probe, capture_output=True).returncode == 0


class Network:
    """A bridge on a range that is reserved for tests (RFC 2544), and the namespaces joined to it."""

    def __init__(self, stack):
        self.stack, self.name, self.numbers = stack, f"vt{secrets.token_hex(3)}", itertools.count(2)
        self.subnet = f"198.18.{secrets.randbelow(256)}"
        self.host = f"{self.subnet}.1"
        _ip(f"link add {self.name} type bridge")
        stack.callback(_ip, f"link delete {self.name}")
        _ip(f"address add {self.host}/24 dev {self.name}")
        _ip(f"link set {self.name} up")

    def join(self):
        """A new namespace's address, and the prefix that runs a command in it."""
        number = next(self.numbers)
        # `cat` holds the namespace, and ends by itself if this process dies.
        command = ["unshare", "--net", "sh", "-c", "echo; exec cat"]
        holder = self.stack.enter_context(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        holder.stdout.readline()
        inside, address = ["nsenter", f"--net=/proc/{holder.pid}/ns/net"], f"{self.subnet}.{number}"
        _ip(f"link add {self.name}n{number} type veth peer name eth0 netns {holder.pid}")
        _ip(f"link set {self.name}n{number} master {self.name} up")
        for step in ("link set lo up", f"address add {address}/24 dev eth0", "link set eth0 up"):
            _ip(step, inside)
        return address, inside


class Node:
    def __init__(self, cluster, options, variables):
        self.cluster, self.options = cluster, options
        self.ip, self.inside = cluster.network.join() if cluster.network else ("127.0.0.1", [])
        self.folder = Path(tempfile.mkdtemp(prefix="", dir=cluster.folder))
        self.log = self.folder / "start.log"
        # With this file in its home, Ray does not ask the clouds' metadata addresses where it is.
        (self.folder / "ray_bootstrap_config.yaml").write_text("{}")
        self.variables = {
            MARK: cluster.mark + secrets.token_hex(8),
            "HOME": str(self.folder),
            "RAY_TMPDIR": str(self.folder),
            "VITRAIL_CACHE": str(self.folder / "cache"),
            "GLOO_SOCKET_IFNAME": "eth0" if self.inside else "lo",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1" if self.inside else "0",  # 0 is "loopback only"
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "none://",  # no client can open this, so the one report goes nowhere
            "AWS_EC2_METADATA_DISABLED": "true",
            **variables,
        }
        self.children = []

    @property
    def env(self):
        return os.environ | self.cluster.env | self.variables

    def popen(self, command, *, env=None, **options):
        """Start a command on this node. It is one of the node's processes, so `kill` ends it too."""
        self.children.append(
            subprocess.Popen([*self.inside, *map(str, command)], env=self.env | (env or {}), **options)
        )
        return self.children[-1]

    def run(self, command, *, env=None, timeout=600, **options):
        """Run a command on this node to its end, and capture its output as text."""
        options |= {"env": self.env | (env or {}), "timeout": timeout}
        return subprocess.run([*self.inside, *map(str, command)], capture_output=True, text=True, **options)

    def start(self, *, wait=True):
        """Start Ray here, also after `kill`. A head that starts again is a new, empty cluster at the same address."""
        role = self.cluster.head_options if self is self.cluster.head else [f"--address={self.cluster.address}"]
        command = [
            *(RAY if self.inside else RAY_ON_LOOPBACK),
            "start",
            f"--node-ip-address={self.ip}",
            "--min-worker-port=0",
            "--max-worker-port=0",
        ]
        command += ["--dashboard-agent-listen-port=0", f"--object-store-memory={2**30}", *role, *self.options]
        command += [f"--temp-dir={self.folder / 'ray'}"]
        with self.log.open("w") as log:
            self.starting = self.popen(command, cwd=self.folder, stdin=subprocess.DEVNULL, stdout=log, stderr=log)
        if wait:
            self.wait_until_up()

    def wait_until_up(self):
        assert self.starting.wait(300) == 0, self.log.read_text()

    def processes(self):
        return marked(self.variables[MARK])

    def kill(self):
        """SIGKILL all of this node's processes, as a power cut would."""
        kill_marked(self.variables[MARK])
        for child in self.children:
            child.wait()


def marked(mark):
    """The live processes of a node, or of a whole cluster, whose mark begins those of its nodes."""
    found = set()
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error):
            if process.environ().get(MARK, "").startswith(mark):
                # Ray's workers write their titles over their environment, so they are found through the raylet.
                found |= {process, *process.children(recursive=True)}
    return found


def kill_marked(mark):
    frozen = set()
    while fresh := marked(mark) - frozen:  # frozen first, so that none starts another or says goodbye
        for process in fresh:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()
        frozen |= fresh
    for process in frozen:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.kill()
    wait_for(lambda: not any(map(is_alive, frozen)), "the node's processes to end")


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class Cluster:
    def __init__(self, stack, isolated, dashboard, system_config):
        self.stack, self.head, self.mark = stack, None, secrets.token_hex(8)
        # Ray's daemons would outlive a test run that is killed.
        script = f"import sys; sys.stdin.read(); from tests.nodes import kill_marked; kill_marked('{self.mark}')"
        options = {"stdin": subprocess.PIPE, "cwd": Path(__file__).parents[1], "start_new_session": True}
        stack.callback(stack.enter_context(subprocess.Popen([sys.executable, "-c", script], **options)).kill)
        # Short, since a socket's path has 107 bytes.
        self.folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="", dir="/tmp", ignore_cleanup_errors=True)
        )
        self.network = Network(stack) if isolated else None
        self.host = self.network.host if isolated else "127.0.0.1"
        self.token = secrets.token_hex(16)
        self.env = {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": self.token}  # what a client needs
        self.port, self.dashboard_port = free_port(), free_port()
        self.dashboard, self.system_config = dashboard, SYSTEM_CONFIG | system_config

    @property
    def address(self):
        """For `run --address`."""
        return f"{self.head.ip}:{self.port}"

    @property
    def url(self):
        """For `submit --address`."""
        return f"http://{self.head.ip}:{self.dashboard_port}"

    @property
    def head_options(self):
        return [
            "--head",
            f"--port={self.port}",
            f"--include-dashboard={self.dashboard}",
            f"--dashboard-host={self.head.ip}",
            f"--dashboard-port={self.dashboard_port}",
            f"--ray-client-server-port={free_port()}",
            f"--system-config={json.dumps(self.system_config)}",
        ]

    def add_node(self, cpus=1, *, options=(), env=None, wait=True):
        """`options` go to `ray start`, such as `--num-gpus=2` or `--labels=role=decode`."""
        node = Node(self, [f"--num-cpus={cpus}", "--num-gpus=0", *options], env or {})
        self.head = self.head or node
        self.stack.callback(node.kill)
        node.start(wait=wait)
        return node

    def get(self, path):
        """A JSON answer of the dashboard."""
        request = urllib.request.Request(self.url + path, headers={"Authorization": f"Bearer {self.token}"})
        with urllib.request.urlopen(request, timeout=60) as answer:
            return json.load(answer)


@contextlib.contextmanager
def cluster(cpus=1, *, isolated=False, dashboard=False, start=True, options=(), env=None, system_config=None):
    """A cluster with its head up. `dashboard` is needed for the Jobs API, and costs several processes.

    With `start=False` there is no node yet, and the first `add_node` is the head. That leaves time to start servers
    on `cluster.host` and to set the variables that the nodes inherit.
    """
    if isolated and not can_isolate():
        pytest.skip(NEEDS_ROOT)
    with contextlib.ExitStack() as stack:
        made = Cluster(stack, isolated, dashboard, system_config or {})
        if start:
            made.add_node(cpus, options=options, env=env)
        yield made
