import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from ipaddress import ip_address

import psutil
import pytest

from tests import nodes
from tests.servers import free_port, wait_for
from vitrail.cluster.ray import connect as connecting
from vitrail.cluster.ray.connect import connect
from vitrail.cluster.ray.embedded import logical_cpus
from vitrail.errors import UserError


@pytest.mark.parametrize(
    ("cores", "wanted", "offered"), [(2, 0, 2), (2, 3, 3), (2, 64, 8), (16, 3, 16), (16, 20, 20), (16, 64, 32)]
)
def test_logical_cpus_stretch_only_so_far(cores, wanted, offered):
    assert logical_cpus(cores, wanted) == offered


@pytest.mark.parametrize(
    ("address", "advice"),
    [("http://me:hunter2@127.0.0.1:8265", "vitrail submit"), ("ray://127.0.0.1:10001", "submit"), ("x", "host:port")],
)
def test_an_address_of_the_wrong_kind_is_refused(tmp_path, address, advice):
    with pytest.raises(UserError, match=advice) as caught, connect(address, log_file=tmp_path / "ray.log"):
        pass
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("listening", [False, True])
def test_an_address_where_no_ray_answers_is_refused(tmp_path, monkeypatch, listening):
    monkeypatch.setattr(connecting, "PATIENCE_SECONDS", 0.3)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1] if listening else free_port()
        with pytest.raises(UserError, match=f"{port}: no Ray"), connect(f"127.0.0.1:{port}", log_file=tmp_path / "log"):
            pass


def test_a_machine_outside_the_cluster_is_sent_to_submit(tmp_path, monkeypatch):
    import grpc

    monkeypatch.setattr("ray._private.services.find_node_ids", set)
    head = grpc.server(ThreadPoolExecutor(1))
    address = f"127.0.0.1:{head.add_insecure_port('127.0.0.1:0')}"
    head.start()
    with pytest.raises(UserError, match=r"no Ray node runs.*submit"), connect(address, log_file=tmp_path / "log"):
        pass
    head.stop(0)


DRIVER = """
import logging, os, signal, sys
from pathlib import Path
from vitrail.cluster.cores import usable_cores
from vitrail.cluster.ray.connect import connect
from vitrail.cluster.ray.usage import node_usage

sys.path.append(sys.argv[1])
handler = lambda *_: None
signal.signal(signal.SIGINT, handler), signal.signal(signal.SIGTERM, handler)
logging.basicConfig(level="INFO")

def work():
    import mine, vitrail
    print("a worker's chatter")
    return mine.VALUE, os.environ["AWS_PROFILE"], os.environ["HOME"]

with connect(None, log_file=Path(sys.argv[1], "ray.log"), min_cpus=64):
    import ray
    with connect(None, log_file=Path(sys.argv[1], "unused.log")):
        assert ray.cluster_resources()["CPU"] == max(8, 2 * usable_cores())
    assert signal.getsignal(signal.SIGTERM) is signal.getsignal(signal.SIGINT) is handler
    assert sum(name.endswith("/cpu_utilization_percentage") for name in node_usage()) == 1
    logging.getLogger("ray.train").warning("the driver's chatter")
    for _ in range(2):
        print(*ray.get(ray.remote(work).remote()), flush=True)
        input()
"""


@pytest.fixture
def driver(tmp_path):
    """A driver that has run one task on an embedded Ray, and runs another after a line of input."""
    (tmp_path / "mine.py").write_text("VALUE = 7")
    env = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
    env |= {"AWS_PROFILE": "lab", "HOME": str(tmp_path), "RAY_ADDRESS": f"127.0.0.1:{free_port()}"}
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", DRIVER, tmp_path], env=env, text=True, process_group=0, **pipes) as it:
        try:
            assert it.stdout.readline() == f"7 lab {tmp_path}\n", it.communicate("")
            yield it
        finally:
            it.kill()


@pytest.mark.ray
def test_embedded_ray_is_private_and_quiet_survives_ctrl_c_and_leaves_nothing(driver, tmp_path):
    started = psutil.Process(driver.pid).children(recursive=True)
    sockets = [found for process in (psutil.Process(driver.pid), *started) for found in process.net_connections()]
    addresses = {ip_address(end.ip.removeprefix("::ffff:")) for s in sockets for end in (s.laddr, s.raddr) if end}
    assert addresses and all(address.is_loopback for address in addresses)
    assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)  # it asks metadata addresses

    os.killpg(driver.pid, signal.SIGINT)
    assert driver.communicate("\n\n") == (f"7 lab {tmp_path}\n", "")
    assert driver.returncode == 0
    wait_for(lambda: not any(map(nodes.is_alive, started)), "Ray to end", 5)
    log = (tmp_path / "ray.log").read_text()
    assert "a worker's chatter" in log and "the driver's chatter" in log
    assert not (tmp_path / ".ray" / "auth_token").exists() and not (tmp_path / "unused.log").exists()


@pytest.mark.ray
def test_embedded_ray_follows_a_killed_driver(driver):
    started = psutil.Process(driver.pid).children(recursive=True)
    driver.kill()
    assert len(started) > 3
    wait_for(lambda: not any(map(nodes.is_alive, started)), "Ray to end", 20)
