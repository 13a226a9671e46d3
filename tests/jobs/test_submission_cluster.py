"""`submit`, `status`, `logs` and `stop`, against a real `ray start --head` with a second node."""

import contextlib
import io
import json
import os
import re
import resource
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests import nodes
from tests.jobs.driver import environment, saved_step
from tests.jobs.samples import assert_same_curve, curve
from tests.servers import free_port, wait_for
from vitrail.cluster.jobs_api import JobsApi
from vitrail.jobs.submission import send

pytestmark = [pytest.mark.ray, pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")]

STEPS = 300
SECRET = "only-the-head-knows-this"
BUILT_IN = "stages.learn.model=ViT-Ti/4"  # a driver imports torch only for a network of the user's

MODEL = """
import os, time
from pathlib import Path
import ray, torch, vitrail
from sizes import WIDTH

class Net(torch.nn.Module):
    def __init__(self, classes, resolution, notes, remark):
        super().__init__()
        self.notes, self.remark = Path(notes), remark
        self.body, self.head = torch.nn.Linear(3 * resolution**2, WIDTH), torch.nn.Linear(WIDTH, classes)

    def forward(self, images):
        on_a_worker = ray.is_initialized() and torch.distributed.is_initialized()
        if self.training and on_a_worker and len(images) > 2:  # a trial pass is no step
            assert os.environ["VITRAIL_TEST_SECRET"]
            with open(self.notes / f"{os.getpid()}.steps", "a") as file:
                print(ray.get_runtime_context().get_node_id(), vitrail.__file__, self.remark, sep="\\t", file=file)
            time.sleep(0.5 * (self.notes / "slow").exists())
        return self.head(self.body(images.flatten(1)).relu())
"""


def write_digits(shard):
    from sklearn.datasets import load_digits

    digits = load_digits()
    with tarfile.open(shard, "w") as archive:
        for i, (pixels, label) in enumerate(zip(digits.images[:512], digits.target, strict=False)):
            Image.fromarray(np.uint8(pixels * 15)).save(png := io.BytesIO(), "png")
            for field, data in (("png", png.getvalue()), ("cls", b"%d" % label)):
                member = tarfile.TarInfo(f"{i:04}.{field}")
                member.size = len(data)
                archive.addfile(member, io.BytesIO(data))


def daemons(cluster):
    return [process for process in nodes.marked(cluster.mark) if name_of(process) in ("raylet", "gcs_server")]


def name_of(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.name()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with nodes.cluster(dashboard=True, start=False) as cluster:
        bare = {"PATH": os.defpath}  # as when `ray start` is run by its full path, with no environment active
        # KubeRay names each pod, in a fixed cluster too. A job there must not wait for a GPU.
        cluster.add_node(env=bare | {"VITRAIL_TEST_SECRET": SECRET, "RAY_CLOUD_INSTANCE_ID": "pod-0"})
        cluster.mlflow = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"  # the head is this machine
        cluster.second = cluster.add_node(env=bare | {"RAY_CLOUD_INSTANCE_ID": "pod-1"})
        for daemon in daemons(cluster):  # as `ray start` leaves them after a login
            daemon.rlimit(resource.RLIMIT_NOFILE, (1024, daemon.rlimit(resource.RLIMIT_NOFILE)[1]))
        yield cluster


@pytest.fixture(scope="module")
def laptop(cluster, tmp_path_factory):
    """Runs `vitrail` in a folder that holds a job, its code and 200 MB of clutter."""
    folder, shared = tmp_path_factory.mktemp("my $(laptop)"), tmp_path_factory.mktemp("shared")
    write_digits(shared / "digits.tar")
    (folder / "model.py").write_text(MODEL)
    (folder / "sizes.py").write_text("WIDTH = 32")
    (folder / "scratch.py").write_text("")
    with (folder / "old.ckpt").open("wb") as file:
        file.truncate(200 * 10**6)
    stage = {"kind": "pretrain", "train": "digits", "eval": ["digits"], "resolution": 8, "batch_size": 32}
    stage |= {
        "steps": STEPS,
        "log_every": 5,
        "checkpoint_every": 20,
        "optimizer": {"lr": 0.01},
        "augment": {"crop": "none", "flip": False},
    }
    stage["model"] = {"factory": "model:Net", "args": {"notes": str(shared), "remark": ""}}
    job = {"name": "digits", "output": str(shared / "run"), "workers": 2, "tracking": {"uri": cluster.mlflow}}
    job["resources"] = {"readers": 1}
    job |= {"datasets": {"digits": str(shared / "digits.tar")}, "stages": {"learn": stage}}
    (folder / "job.yaml").write_text(json.dumps(job))

    def vitrail(*words, expect=0, **variables):
        # A RAY_ADDRESS left over from other work must not redirect anything.
        env = os.environ | cluster.env | {"RAY_ADDRESS": f"http://127.0.0.1:{free_port()}"} | variables
        command = [sys.executable, "-m", "vitrail.jobs", *words]
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, timeout=400)
        assert done.returncode == expect, done.stdout + done.stderr
        return done

    vitrail.shared, vitrail.folder = shared, folder
    return vitrail


def cause(done):
    lines = done.stderr.splitlines()
    assert len(lines) == 1, done.stderr
    return lines[0]


def test_a_wrong_address_token_or_id(cluster, laptop, tmp_path):
    assert "Check --address" in cause(laptop("submit", "job.yaml", "--address", cluster.address, expect=2))
    refusal = cause(laptop("submit", "job.yaml", "--address", cluster.url, expect=2, RAY_AUTH_TOKEN="hunter2"))
    assert "refused the token in RAY_AUTH_TOKEN" in refusal and "hunter2" not in refusal
    refusal = laptop(
        "run", "job.yaml", BUILT_IN, f"output={tmp_path}", "--address", cluster.address, expect=2, RAY_AUTH_TOKEN="x"
    )
    assert "did not accept the token" in refusal.stderr
    assert "has no job nothing" in cause(laptop("status", "nothing", "--address", cluster.url, expect=2))


@pytest.mark.parametrize(
    ("override", "parts"),
    [
        pytest.param("datasets.digits=/nowhere/gone.tar", ["/nowhere/gone.tar"], marks=pytest.mark.chaos),
        ("workers=9", ["needs 9 workers", "2 nodes x (1 CPU)", "workers=2"]),
    ],
)
def test_what_only_the_cluster_can_know_comes_back_as_one_line(cluster, laptop, tmp_path, override, parts):
    done = laptop("submit", "job.yaml", BUILT_IN, override, f"output={tmp_path}", "--address", cluster.url, expect=2)
    assert [part for part in parts if part not in cause(done)] == []
    assert parts[0] in laptop("status", done.stdout.strip()).stdout


def steps_by_worker(shared):
    """For each worker that there has been, a row for each step that it began: its node, its Vitrail and the remark."""
    return [[line.split("\t") for line in file.read_text().splitlines()] for file in shared.glob("*.steps")]


@pytest.mark.timeout(1800)
def test_a_job_on_two_nodes_is_stopped_resumes_and_outlives_a_node(cluster, laptop, monkeypatch, tmp_path):
    """It comes last, since it leaves the cluster with one node."""
    from mlflow import MlflowClient

    shared = laptop.shared
    remark = f"a'b;$(touch {shared}/injected)`false`"
    submit = ["submit", "job.yaml", f"stages.learn.model.args.remark={remark}", "--address", cluster.url]
    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
    api = JobsApi(cluster.url)

    def wait_until(id, condition, what):
        wait_for(lambda: condition() or api.look_up(id).ended, what, 600, pause=1)
        assert not api.look_up(id).ended, laptop("logs", id).stdout

    # It trains on both nodes.
    (shared / "slow").touch()
    first = laptop(*submit).stdout.strip()
    wait_until(first, lambda: len(steps_by_worker(shared)) == 2, "a step")
    steps = rf"\d+/{STEPS} +[\d.]+/[\d.]+ +[\d.e-]+"  # with the epoch and the learning rate
    row = rf"learn +running +{steps} +[\d,]+ +\d:\d\d:\d\d +(model|data) \(waits \d+%\)"
    wait_until(first, lambda: re.search(row, laptop("status", first).stdout), "its progress to show")
    [(host, driver)] = api.drivers()  # whom an evicted head signals
    assert send.is_this_machine(host) and send.DRIVER in psutil.Process(driver).cmdline()
    upload = Path(psutil.Process(driver).cwd())
    beside = {path.name for path in upload.iterdir()} - {"__pycache__"}
    assert beside == {"job.yaml", "submission.json", "model.py", "sizes.py", "vitrail"}
    limits = [daemon.rlimit(resource.RLIMIT_NOFILE) for daemon in daemons(cluster)]
    assert len(limits) == 3 and all(soft == min(hard, 65_536) for soft, hard in limits)

    # A stop saves the last step that was begun.
    assert laptop("stop", first).stdout == f"{first}: stopped\n"
    assert re.search(r"learn +stopped", laptop("status", first).stdout)
    stopped_at, workers = saved_step(shared / "run", "learn"), steps_by_worker(shared)
    assert [len(steps) for steps in workers] == [stopped_at] * 2
    places, sources, remarks = (set(column) for column in zip(*(steps[0] for steps in workers), strict=True))
    assert len(places) == 2 and all("working_dir_files" in source for source in sources)
    assert remarks == {remark} and not (shared / "injected").exists()
    client = MlflowClient(cluster.mlflow)
    runs = client.search_runs([client.get_experiment_by_name("vitrail").experiment_id])
    assert [run.info.status for run in runs if run.info.run_name in ("digits", "learn")].count("KILLED") == 2

    # It is submitted again. Ctrl-C ends the wait for it, and not the job.
    command = [sys.executable, "-m", "vitrail.jobs", *submit, "workers={min: 1, max: 2}", "--wait"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    pipes["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it
    with subprocess.Popen(command, cwd=laptop.folder, env=os.environ | cluster.env, **pipes) as waiting:
        try:
            second = waiting.stdout.readline().strip()
            wait_until(second, lambda: len(steps_by_worker(shared)) >= 4, "the resume on both nodes")
        finally:
            waiting.send_signal(signal.SIGINT)
        assert "Traceback" not in (streamed := waiting.communicate()[1]) and "working_dir_files" in streamed

    # A node is lost, and the other finishes the job.
    cluster.second.kill()
    (shared / "slow").unlink()
    log = laptop("logs", second, "--follow").stdout
    assert f"Resuming after step {stopped_at}." in log and "Restart 1 of 3" in log
    assert log.rpartition("Starting")[2].startswith(" 1 CPU worker")
    assert re.search(rf"learn +finished +{STEPS}", laptop("status", second, "--address", cluster.url).stdout)

    stage = json.loads((shared / "run" / "summary.json").read_text())["stages"]["learn"]
    # In another process, since the job's `model` would take the place of any other here.
    alone = "import sys; from tests.jobs.executor import LocalRun; LocalRun()(*sys.argv[1:], 'workers=1')"
    subprocess.run(
        [sys.executable, "-c", alone, laptop.folder / "job.yaml", f"output={tmp_path}"], env=environment(), check=True
    )
    assert_same_curve(stage["folder"], curve(tmp_path / "stages/learn/1"))
    assert stage["metrics"]["digits/top1"] > 0.9
    run = client.get_run(stage["mlflow_run_id"])
    assert run.info.status == "FINISHED"
    losses = client.get_metric_history(run.info.run_id, "train/loss")
    assert sorted(loss.step for loss in losses) == list(range(5, STEPS + 1, 5))
    assert sum(name.endswith("/cpu_utilization_percentage") for name in run.data.metrics) == 2

    kept = [path for top in (cluster.folder, shared, os.environ["VITRAIL_HOME"]) for path in Path(top).rglob("*")]
    texts = {path: path.read_bytes() for path in kept if path.is_file()}
    texts["the list of jobs"] = json.dumps(cluster.get("/api/jobs/")).encode()
    assert [where for where, text in texts.items() if SECRET.encode() in text or cluster.token.encode() in text] == []
