"""The real command on real Ray: embedded, and on two nodes with a network between them."""

import json
import shutil
import subprocess

import pytest

from tests import nodes
from tests.jobs.driver import COMMAND, environment, vitrail
from tests.jobs.samples import digits_job, save
from tests.mlflow_server import mlflow_server
from tests.servers import free_port

pytestmark = pytest.mark.chaos


def outcome(done):
    print(done.stdout, done.stderr)
    checks = {check["name"]: check for check in json.loads(done.stdout)["checks"]}
    failed = sorted(name for name, check in checks.items() if check["status"] == "failed")
    assert done.returncode == (2 if failed else 0)
    return failed, {name: check["detail"] for name, check in checks.items()}


def test_this_machine_with_a_live_mlflow(digits, tmp_path):
    with mlflow_server(tmp_path / "mlflow") as url:
        job = save(digits_job(digits, tmp_path / "out") | {"tracking": {"uri": url}}, tmp_path / "job.yaml")
        failed, details = outcome(vitrail("doctor", job, "--json"))
    assert not failed and details["mlflow"] == f"{url} answers." and not (tmp_path / "out").exists()


def test_a_read_only_mount_and_a_dead_mlflow(digits, tmp_path):
    if not nodes.can_isolate():
        pytest.skip("needs root, to mount a folder")
    (tmp_path / "out").mkdir()
    job = digits_job(digits, tmp_path / "out") | {"tracking": {"uri": f"http://127.0.0.1:{free_port()}"}}
    mounted = ["unshare", "--mount", "sh", "-c", 'mount -t tmpfs -o ro none "$0" && exec "$@"', tmp_path / "out"]
    command = [*mounted, *COMMAND, "doctor", save(job, tmp_path / "job.yaml"), "--json"]
    failed, details = outcome(subprocess.run(command, env=environment(), capture_output=True, text=True))
    assert failed == ["mlflow", "output"] and "Read-only file system" in details["output"]


def test_two_nodes_of_which_one_has_another_numpy(digits, tmp_path):
    other = tmp_path / "other" / "numpy-2.0.0.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: numpy\nVersion: 2.0.0\n")
    job = save(digits_job(digits, tmp_path / "out", steps=1) | {"workers": 2}, tmp_path / "job.yaml")
    with nodes.cluster(isolated=True, dashboard=True) as cluster:
        second = cluster.add_node(env={"PYTHONPATH": str(other.parent)})
        joined = cluster.head.run([*COMMAND, "doctor", job, "--json", "--address", cluster.address], env=environment())
        sent = vitrail("doctor", job, "--json", "--address", cluster.url, **cluster.env)
        run = cluster.head.run([*COMMAND, "run", job, "workers=1", "--address", cluster.address], env=environment())
    for failed, details in map(outcome, (joined, sent)):
        assert failed == ["versions"] and f"({second.ip}): numpy 2.0.0" in details["versions"]
        assert "2 processes on 2 nodes" in details["all-reduce"] and "2 nodes" in details["output"]
    assert run.returncode == 0 and f"({second.ip}): numpy 2.0.0" in run.stderr


def test_the_node_behind_a_narrow_link_is_named():
    if not shutil.which("tc"):
        pytest.skip("needs iproute2's tc")
    with nodes.cluster(isolated=True) as cluster:
        narrow, _ = cluster.add_node(), cluster.add_node()
        shaping = "tc qdisc add dev eth0 root tbf rate 200mbit burst 256kb latency 100ms"
        narrow.run(shaping.split()).check_returncode()
        done = cluster.head.run([*COMMAND, "doctor", "--json", "--address", cluster.address], env=environment())
    failed, details = outcome(done)
    assert not failed and f"({narrow.ip}) is slower" in details["all-reduce"]


def test_gpus_that_ray_counts_and_torch_cannot_open(digits, tmp_path):
    """No machine has the GPUs 98 and 99."""
    job = save(digits_job(digits, tmp_path / "out"), tmp_path / "job.yaml")
    with nodes.cluster(2, options=["--num-gpus=2"], env={"CUDA_VISIBLE_DEVICES": "98,99"}) as cluster:
        done = cluster.head.run([*COMMAND, "doctor", job, "--json", "--address", cluster.address], env=environment())
        run = cluster.head.run([*COMMAND, "run", job, "--address", cluster.address], env=environment())
    failed, details = outcome(done)
    assert "gpu-rate" in failed and "GPU 98" in details["gpu-rate"] and "GPU 99" in details["gpu-rate"]
    assert "driver" not in failed or (run.returncode == 2 and details["driver"] in run.stderr)
