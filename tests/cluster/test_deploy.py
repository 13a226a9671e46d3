"""The deployment files, checked as far as they can be without Docker, Kubernetes, AWS or Slurm."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.metadata import requires, version
from pathlib import Path

import pytest
import typer
import yaml

from tests import nodes
from tests.servers import TOOLS, free_port
from vitrail.cluster.ray.entrypoint import STOP_SECONDS
from vitrail.jobs.driver.stopping import GRACE_SECONDS
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.submission import evict

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "cluster" / "deploy"

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")  # from importing the programs' parsers


def program(name):
    remedy = {"shellcheck": "sudo apt-get install shellcheck", "docker-compose": "make tools"}[name]
    found = shutil.which(name, path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    return found or pytest.skip(f"needs {name}: run `{remedy}`")


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def parsed(words):
    """The options of a `ray`, `mlflow` or `vitrail` command line, as that program's own parser reads them."""
    if words[0] == "ray":
        from ray.scripts.scripts import cli
    elif words[0] == "mlflow":
        from mlflow.cli import cli
    else:
        from vitrail.jobs.commands.main import app

        cli = typer.main.get_command(app)
    return cli.commands[words[1]].make_context(words[1], words[2:]).params


@pytest.mark.parametrize(("name", "key"), [("ray-cluster.yaml", None), ("ray-job.yaml", "rayClusterSpec")])
def test_kuberay_manifests_give_rays_autoscaler_a_valid_configuration(name, key):
    from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr

    manifest = load(name)
    spec = manifest["spec"][key] if key else manifest["spec"]
    kinds = _derive_autoscaling_config_from_ray_cr({**manifest, "spec": spec})["available_node_types"]
    assert kinds["gpu"]["resources"]["GPU"] == 8 and kinds["gpu"]["min_workers"] < kinds["gpu"]["max_workers"]
    assert kinds["headgroup"]["resources"]["CPU"] == 0
    assert key or kinds["decode"]["labels"] == {"role": "decode"}
    assert spec["authOptions"] == {"mode": "token"} and spec["headGroupSpec"]["serviceType"] == "ClusterIP"
    assert spec["rayVersion"].split(".")[:2] == version("ray").split(".")[:2]
    for group in [spec["headGroupSpec"], *spec["workerGroupSpecs"]]:
        parsed(["ray", "start", *(f"--{option}={value}" for option, value in group["rayStartParams"].items())])


@pytest.mark.parametrize(("name", "key"), [("ray-cluster.yaml", None), ("ray-job.yaml", "rayClusterSpec")])
def test_kuberay_pods_have_rdma_and_time_for_a_last_checkpoint(name, key):
    from ray._private import ray_constants

    spec = load(name)["spec"][key] if key else load(name)["spec"]
    head, gpu = (group["template"]["spec"] for group in (spec["headGroupSpec"], spec["workerGroupSpecs"][0]))
    assert head["containers"][0]["lifecycle"]["preStop"]["exec"]["command"] == ["python", "-m", evict.__name__]
    assert head["terminationGracePeriodSeconds"] > STOP_SECONDS > GRACE_SECONDS
    [drain] = gpu["containers"][0]["env"]
    assert hasattr(ray_constants, drain["name"])
    assert gpu["terminationGracePeriodSeconds"] > int(drain["value"]) > GRACE_SECONDS
    assert any(resource.startswith("rdma/") for resource in gpu["containers"][0]["resources"]["limits"])


def test_the_ray_job_keeps_its_output_and_its_runs_outside_its_cluster():
    from ray.runtime_env import RuntimeEnv

    spec = load("ray-job.yaml")["spec"]
    first, *command = shlex.split(spec["entrypoint"])
    options = parsed(command)
    assert first == "exec" and options["address"] == "auto"
    stage = {"kind": "pretrain", "model": "ViT-B/16", "train": "d", "steps": 1}
    job = load_job({"name": "j", "datasets": {"d": "s3://data"}, "stages": {"s": stage}}, options["overrides"])
    assert job.output.startswith("s3://") and not mlflow_store.is_on_this_machine(job.tracking.uri)
    assert RuntimeEnv(**yaml.safe_load(spec["runtimeEnvYAML"])).env_vars()


def test_the_aws_file_fits_rays_schema_and_opens_nothing(tmp_path, monkeypatch):
    from ray.autoscaler._private.util import prepare_config, validate_config

    config = load("aws.yaml")
    validate_config(prepare_config(config))
    for name, kind in config["available_node_types"].items():
        assert (kind["node_config"].get("InstanceMarketOptions") == {"MarketType": "spot"}) == (name != "head")
    assert config["auth_mode"] == "token" and "security_group" not in config["provider"]

    lines = [line for key, commands in config.items() if key.endswith("_commands") for line in commands]
    script = "\n".join(["#!/bin/bash", *lines])
    subprocess.run([program("shellcheck"), "--severity=warning", "-"], input=script, text=True, check=True)
    [constraints] = re.findall(r"pip install .*?-c (\S+)", script)
    assert script.count("pip install") == 1
    assert f"ray=={version('ray')}" in (ROOT / config["file_mounts"][constraints]).read_text().split()
    head, worker = (parsed(shlex.split(command)) for command in re.findall(r"ray start .*", script))
    assert head["dashboard_host"] == "127.0.0.1" and worker["address"].endswith(f":{head['port']}")
    assert parsed(shlex.split(re.search(r"mlflow server [^>]*", script)[0]))["host"] == "127.0.0.1"


def test_the_compose_file_needs_passwords_and_publishes_on_loopback():
    command = [program("docker-compose"), "-f", DEPLOY / "compose.yaml", "config", "--format", "json"]
    refused = subprocess.run(command, env={}, capture_output=True, text=True)
    assert refused.returncode and "set it in .env" in refused.stderr

    passwords = {"POSTGRES_PASSWORD": "first", "MINIO_PASSWORD": "second"}
    services = json.loads(subprocess.check_output(command, env=passwords))["services"]
    assert [port["host_ip"] for service in services.values() for port in service.get("ports", ())] == ["127.0.0.1"] * 2
    assert "image" not in services["minio"] and "minio-server=" in services["minio"]["build"]["dockerfile_inline"]
    server = parsed(services["mlflow"]["command"])
    assert server["backend_store_uri"].startswith("postgresql") and server["artifacts_destination"] == "s3://mlflow"


def test_the_dockerfile_copies_all_that_the_package_needs():
    lines = (DEPLOY / "Dockerfile").read_text().splitlines()
    copied = {source for line in lines if line.startswith("COPY") for source in line.split()[1:-1]}
    folders = {link.name for link in (ROOT / "vitrail").iterdir() if link.is_symlink()}
    assert len(folders) == 4 and copied >= folders | {"vitrail", "pyproject.toml", "README.md"}
    assert [source for source in copied if not (ROOT / source).exists()] == []
    script = "\n".join(["#!/bin/sh", *(line.removeprefix("RUN ") for line in lines if line.startswith("RUN "))])
    subprocess.run([program("shellcheck"), "-"], input=script, text=True, check=True)


def test_the_image_has_what_nccl_loads_and_asks_for_the_driver_that_torch_needs():
    text = (DEPLOY / "Dockerfile").read_text()
    assert {"libibverbs1", "ibverbs-providers"} <= set(re.search(r"apt-get install .*", text)[0].split())
    variables = dict(word.split("=", 1) for line in re.findall(r"(?m)^ENV (.*)", text) for word in shlex.split(line))
    assert "/usr/local/nvidia/lib64" in variables["LD_LIBRARY_PATH"].split(":")
    for major in re.findall(r"nvidia-nccl-cu(\d+)", " ".join(requires("torch"))):  # none in a build for CPUs
        assert variables["NVIDIA_REQUIRE_CUDA"] == f"cuda>={major}.0"


def test_the_cloud_guides_job_loads_and_its_commands_parse(tmp_path):
    guide = (ROOT / "docs" / "cloud.md").read_text()
    (tmp_path / "job.yaml").write_text(re.search(r"```yaml\n(.*?)```", guide, re.DOTALL)[1])
    assert load_job(tmp_path / "job.yaml").relative_keys == ()
    script = "\n".join(["#!/bin/bash", *re.findall(r"```sh\n(.*?)```", guide, re.DOTALL)])
    subprocess.run([program("shellcheck"), "--severity=warning", "-"], input=script, text=True, check=True)
    assert [bool(json.loads(policy)["Statement"]) for policy in re.findall(r"'({.*?}]})'", script, re.DOTALL)] == [
        True
    ] * 3
    for command in re.findall(r"\b(?:vitrail|ray) [a-z][^>)\n]*", re.sub("#.*", "", script)):
        parsed(shlex.split(command))


def test_the_slurm_script_passes_shellcheck_and_its_ray_commands_parse():
    subprocess.run([program("shellcheck"), DEPLOY / "slurm.sh"], check=True)
    script = (DEPLOY / "slurm.sh").read_text().replace('"$port"', "6379")
    head, worker = (parsed(shlex.split(command)) for command in re.findall(r"ray start [^&\n]*", script))
    assert head["head"] and not head["include_dashboard"] and worker["block"]
    assert int(re.search(r"#SBATCH --signal=B:TERM@(\d+)", script)[1]) > GRACE_SECONDS


@pytest.mark.parametrize(
    ("others_see", "chosen", "head"),
    [("192.0.2.7", "", "192.0.2.7"), ("127.0.1.1", "192.0.2.8", "192.0.2.8"), ("127.0.1.1", "", None)],
)
def test_the_slurm_script_never_sends_other_nodes_to_loopback(tmp_path, others_see, chosen, head):
    """Every program is a stand-in. On the first node, its name leads to 127.0.1.1."""
    programs = {"python": "echo 127.0.1.1", "srun": f"echo {others_see}", "ray": "", "vitrail": 'echo "$$ $*" >&2'}
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "RAY_HEAD_IP": chosen}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "first"}
    options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([DEPLOY / "slurm.sh", "job.yaml"], env=env, **options) as script:
        said = script.stderr.read()
    if head:  # and the driver is the process that Slurm signals
        assert (script.returncode, said) == (0, f"{script.pid} run job.yaml --address {head}:6379\n")
    else:
        assert script.returncode == 2 and "Set RAY_HEAD_IP" in said


def test_the_slurm_script_starts_each_node_with_more_files_and_its_own_cores(tmp_path):
    """`ray` notes its limit and its last option, and `python` says that a node has 7 cores."""
    programs = {"python": "echo 7", "srun": 'while [[ $1 = --* ]]; do shift; done; exec "$@"'}
    programs |= {"ray": f'echo "$(ulimit -Sn) ${{*: -1}}" >>{tmp_path}/started', "vitrail": ""}
    for name, body in programs.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}")
        (tmp_path / name).chmod(0o755)
    env = {"PATH": f"{tmp_path}:{os.defpath}", "RAY_HEAD_IP": "192.0.2.8"}
    env |= {"SLURM_JOB_ID": "1", "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": "first"}
    command = ["sh", "-c", 'ulimit -Sn 256 && ulimit -Hn 1000 && exec "$0"', DEPLOY / "slurm.sh"]
    subprocess.run(command, env=env, capture_output=True, check=True)  # it reads until `srun` has ended too
    assert (tmp_path / "started").read_text().splitlines() == ["1000 --num-cpus=7"] * 2


@pytest.mark.ray
@pytest.mark.chaos
def test_the_slurm_script_runs_a_job_on_two_nodes(tmp_path):
    """With a stand-in for `srun` that runs its command in a second network namespace."""
    from tests.jobs.test_submission_cluster import write_digits

    write_digits(tmp_path / "digits.tar")
    stage = {"kind": "pretrain", "train": "d", "steps": 2, "batch_size": 8, "resolution": 8, "workers": 2}
    stage["model"] = {"name": "ViT-Ti/4", "width": 16, "depth": 1, "heads": 1, "mlp": 16}
    job = tmp_path / "my job.yaml"
    job.write_text(json.dumps({"name": "j", "datasets": {"d": "digits.tar"}, "stages": {"s": stage}}))
    with nodes.cluster(isolated=True, start=False) as cluster:
        first, (_, inside) = nodes.Node(cluster, [], {}), cluster.network.join()
        cluster.stack.callback(first.kill)
        (tmp_path / "srun").write_text(
            f'#!/bin/bash\nwhile [[ $1 = --* ]]; do shift; done\nexec {shlex.join(inside)} "$@"'
        )
        (tmp_path / "srun").chmod(0o755)
        allocation = f"test{free_port()}"
        cluster.stack.callback(shutil.rmtree, f"/tmp/ray-{allocation}", ignore_errors=True)
        env = {"SLURM_JOB_ID": allocation, "SLURM_JOB_NUM_NODES": "2", "SLURMD_NODENAME": first.ip}
        env |= {"PATH": os.pathsep.join([str(tmp_path), os.path.dirname(sys.executable), os.environ["PATH"]])}
        env |= {"RAY_OVERRIDE_RESOURCES": json.dumps({"CPU": 1, "GPU": 0}), "RAY_worker_niceness": "0"}
        with (tmp_path / "slurm.out").open("w") as output:
            status = first.popen([DEPLOY / "slurm.sh", job, "seed=1"], env=env, stdout=output, stderr=output).wait(300)
    assert status == 0, (tmp_path / "slurm.out").read_text()
    assert json.loads((tmp_path / "runs/j/summary.json").read_text())["stages"]["s"]["status"] == "finished"
