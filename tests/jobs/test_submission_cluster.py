"""`submit`, `status`, `logs` and `stop`, against a real `ray start --head` with a second node."""

import io
import json
import os
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import psutil
import pytest
from PIL import Image

from tests import nodes
from tests.servers import free_port, wait_for
from vitrail.cluster.jobs_api import JobsApi
from vitrail.jobs.submission import send

pytestmark = pytest.mark.ray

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
        if self.training and torch.distributed.is_initialized() and len(images) > 2:  # a trial pass is no step
            assert os.environ["VITRAIL_TEST_SECRET"]
            with open(self.notes / f"{os.getpid()}.steps", "a") as file:
                print(ray.get_runtime_context().get_node_id(), vitrail.__file__, self.remark, sep="\\t", file=file)
            time.sleep(0.3 * (self.notes / "slow").exists())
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


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with nodes.cluster(dashboard=True, start=False) as cluster:
        bare = {"PATH": os.defpath}  # as when `ray start` is run by its full path, with no environment active
        cluster.add_node(env=bare | {"VITRAIL_TEST_SECRET": SECRET})
        cluster.mlflow = f"sqlite:///{tmp_path_factory.mktemp('mlflow')}/runs.db"  # the head is this machine
        cluster.add_node(env=bare)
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
    stage |= {"steps": STEPS, "log_every": 5, "optimizer": {"lr": 0.01}, "augment": {"crop": "none", "flip": False}}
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

    vitrail.shared = shared
    return vitrail


@pytest.mark.chaos
def test_a_job_trains_on_both_nodes_is_stopped_and_resumes(cluster, laptop, monkeypatch):
    from mlflow import MlflowClient

    shared = laptop.shared
    remark = f"a'b;$(touch {shared}/injected)`false`"
    submit = ["submit", "job.yaml", f"stages.learn.model.args.remark={remark}", "--address", cluster.url]
    (shared / "slow").touch()
    first = laptop(*submit).stdout.strip()

    def is_training():
        shown = laptop("status", first).stdout
        assert shown.startswith(f"{first}: running"), shown + laptop("logs", first).stdout
        steps = rf"\d+/{STEPS} +[\d.]+/[\d.]+ +[\d.e-]+"  # with the epoch and the learning rate
        return re.search(rf"learn +running +{steps} +[\d,]+ +\d:\d\d:\d\d +(model|data) \(waits \d+%\)", shown)

    monkeypatch.setenv("RAY_AUTH_TOKEN", cluster.token)
    api = JobsApi(cluster.url)
    wait_for(lambda: any(shared.glob("*.steps")) or api.look_up(first).ended, "a step", 300, pause=1)
    wait_for(is_training, "training", 300, pause=2)
    [(host, driver)] = api.drivers()  # whom an evicted head signals
    assert send.is_this_machine(host) and send.DRIVER in psutil.Process(driver).cmdline()
    upload = next(cluster.head.folder.glob("ray/session_latest/runtime_resources/working_dir_files/*/job.yaml")).parent
    beside = {path.name for path in upload.iterdir()} - {"__pycache__"}
    assert beside == {"job.yaml", "submission.json", "model.py", "sizes.py", "vitrail"}
    assert laptop("stop", first).stdout == f"{first}: stopped\n"
    assert re.search(r"learn +stopped", laptop("status", first).stdout)
    client = MlflowClient(cluster.mlflow)
    once_stopped = [
        run.info.status for run in client.search_runs([client.get_experiment_by_name("vitrail").experiment_id])
    ]

    (shared / "slow").unlink()
    resumed = laptop(*submit, "--wait")
    second = resumed.stdout.strip()
    assert resumed.stderr.endswith(log := laptop("logs", second, "--follow").stdout) and "working_dir_files" in log
    assert re.search(rf"learn +finished +{STEPS}", laptop("status", second, "--address", cluster.url).stdout)

    # Two workers, twice. Between them they took each step once, so the stop lost nothing.
    workers = [[line.split("\t") for line in file.read_text().splitlines()] for file in shared.glob("*.steps")]
    assert len(workers) == 4 and sum(map(len, workers)) == 2 * STEPS
    places, sources, remarks = (set(column) for column in zip(*(steps[0] for steps in workers), strict=True))
    assert len(places) == 2 and all("working_dir_files" in source for source in sources)
    assert remarks == {remark} and not (shared / "injected").exists()

    stage = json.loads((shared / "run" / "summary.json").read_text())["stages"]["learn"]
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
    assert once_stopped == ["KILLED", "KILLED"]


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
