"""The commands as users run them: real processes, a real Ray and MLflow's real embedded store."""

import io
import json
import math
import re
import subprocess

import pytest
from PIL import Image

from tests.jobs.driver import vitrail
from tests.jobs.samples import assert_same_curve, augmented_job, curve, digits_job, save, summary_of
from tests.jobs.test_faults import OWN_NETWORK


@pytest.mark.ray
def test_the_demo_from_the_wheel_learns_is_tracked_and_is_reused(installed, tmp_path):
    from mlflow import MlflowClient

    first = subprocess.run([installed, "demo"], cwd=tmp_path, capture_output=True, text=True)
    assert first.returncode == 0, first.stderr
    summary = summary_of(tmp_path / "vitrail-demo/run")
    stages = summary["stages"]
    assert min(stages[name]["metrics"]["digits-test/top1"] for name in ("pretrain", "finetune")) >= 0.9
    assert stages["fewshot"]["metrics"]["digits-test/5shot"] >= 0.85
    assert first.stderr.count("Starting 1 CPU worker") == 1 and "step 800/800, loss" in first.stderr
    assert not re.search("(?i)warning|traceback|INFO|pid=", first.stderr) and "top-1" in first.stdout
    link = f"/runs/{summary['mlflow_run_id']} (with `vitrail ui` running)"
    assert link in first.stderr and link in first.stdout

    again = vitrail("run", "vitrail-demo/job.yaml", cwd=tmp_path)
    assert again.returncode == 0 and "Starting" not in again.stderr
    assert len(list(tmp_path.glob("vitrail-demo/run/logs/ray-*"))) == 1  # Ray was started only the first time
    for name, stage in summary_of(tmp_path / "vitrail-demo/run")["stages"].items():
        assert stage["reused"] and stage["mlflow_run_id"] == stages[name]["mlflow_run_id"]

    client = MlflowClient(summary["tracking"]["uri"])
    for name, stage in stages.items():
        run = client.get_run(stage["mlflow_run_id"])
        assert (run.info.run_name, run.info.status) == (name, "FINISHED")
        assert run.data.tags["mlflow.parentRunId"] == summary["mlflow_run_id"]
        assert (run.data.metrics["restarts"], run.data.metrics.get("goodput")) == (
            0,
            pytest.approx(stage["goodput"], rel=1e-4),
        )
        assert {key: run.data.metrics[key] for key in stage["metrics"]} == stage["metrics"]
    pretrain = stages["pretrain"]["mlflow_run_id"]
    logged = sorted((point.step, point.value) for point in client.get_metric_history(pretrain, "train/loss"))
    assert logged == list(curve(stages["pretrain"]["folder"]).items()) and len(logged) == 80
    assert client.get_run(pretrain).data.params["optimizer.lr"] == "0.01"
    assert "batch.png" in [artifact.path for artifact in client.list_artifacts(pretrain)]


@pytest.fixture(scope="module")
def two_groups(cifar, photos, tmp_path_factory):
    """One command for two tests, as workers are slow to start. Its last stage has a bug on rank 1."""
    folder = tmp_path_factory.mktemp("two-groups")
    job = augmented_job(cifar, folder / "out") | {"resources": {"readers": 1}}
    stage = job["stages"].pop("pre")
    job["datasets"]["photos"] = str(photos)
    on_photos = {"model": "ViT-Ti/16", "train": "photos", "eval": [], "resolution": 224, "steps": 2, "batch_size": 4}
    job["stages"] = {"photos": stage | on_photos | {"workers": 1}}
    job["stages"] |= {f"on-{workers}": stage | {"workers": workers} for workers in (1, 3)}
    job["stages"]["bug"] = stage | OWN_NETWORK | {"workers": 3}
    result = vitrail("run", save(job, folder / "job.yaml"), VITRAIL_TEST_FAULTY_RANK="1")
    return result, summary_of(folder / "out")["stages"]


@pytest.mark.ray
def test_a_bug_on_one_rank_ends_the_job_with_its_error_and_is_not_retried(two_groups):
    result, stages = two_groups
    assert result.returncode == 1 and "Restart" not in result.stderr
    assert "Worker 1 failed" in result.stderr and "ZeroDivisionError: a bug in the user's network" in result.stderr
    assert stages["bug"]["status"] == "failed"


@pytest.mark.ray
def test_one_and_three_workers_give_one_curve_from_ray_data(two_groups):
    """`test_faults.py` holds two workers to the same."""
    result, stages = two_groups
    assert [name for name, stage in stages.items() if stage["status"] != "finished"] == ["bug"], result.stderr
    assert re.findall(r"Starting (\d) CPU worker", result.stderr) == ["1", "3"]
    one, three = stages["on-1"], stages["on-3"]
    assert_same_curve(three["folder"], curve(one["folder"]))
    assert one["metrics"]["test/count"] == 101 and three["metrics"] == pytest.approx(one["metrics"], abs=1e-5)
    assert curve(stages["photos"]["folder"])[1] == pytest.approx(math.log(991))  # the photographs' last label is 990


@pytest.mark.parametrize(
    ("override", "cause"),
    [
        ("stages.pre.optimiser.lr=1", "unknown key `optimiser`. Did you mean `optimizer`?"),
        ("datasets.train={digits}/train/shard-00000{{0..1}}.tar", "shard-000001.tar"),
        ("stages.pre.model=ViT-X/16", "Unknown model 'ViT-X/16'"),
        ("stages.pre.resolution=10", "the patch size 4 does not divide the resolution 10"),
        ("stages.pre.select=test/top2", "no metric `test/top2`"),
        ("datasets.test={photos}", "the class 10, which is not among the model's 10 classes"),
        ("output=/proc/nowhere", "write to /proc/nowhere"),
    ],
)
def test_a_mistake_exits_with_2_before_any_worker_starts(digits, photos, tmp_path, override, cause):
    job = save(digits_job(digits, tmp_path / "out"), tmp_path / "job.yaml")
    result = vitrail("run", job, override.format(digits=digits, photos=photos))
    assert (result.returncode, result.stdout) == (2, "")
    assert cause in result.stderr and "Traceback" not in result.stderr
    assert not (tmp_path / "out/logs").exists()


def test_plan_counts_without_ray_or_mlflow(digits, tmp_path):
    job = digits_job(digits, tmp_path / "out", model="ViT-B/16", resolution=224, batch_size=512)
    job["stages"]["tune"] = {"kind": "finetune", "from": "pre", "train": "train", "epochs": 0.5, "workers": 8}
    job["stages"]["tune"] |= {"resolution": 384, "batch_size": 512, "optimizer": {"name": "sgd"}}
    job["stages"]["tune"]["sweep"] = {"parallel": ["ddp", "fsdp"]}
    file = save(job, tmp_path / "job.yaml")
    result = vitrail("plan", file, "--json", "stages.pre.epochs=3", PYTHONPROFILEIMPORTTIME="1")
    pre, tune = json.loads(result.stdout)["stages"].values()
    assert pre["parameters"] == 86_567_656 - 990 * 769 + 768 * 769  # ten classes, and the pre-logits layer
    assert (pre["steps"], tune["steps"], tune["resolution"]) == (9, 2, 384)
    assert pre["flops"] == pytest.approx(6 * 17.56e9 * 9 * 512, rel=1e-3)
    whole, sharded = (trial["memory_bytes_per_worker"] for trial in tune["trials"])
    assert 0.8 < (whole - sharded) / (12 * tune["parameters"] * 7 / 8) < 1.2  # weights, gradients, momentum
    assert not re.search(r"\| +(ray|mlflow)$", result.stderr, re.MULTILINE)
    assert "tune (parallel=fsdp)" in vitrail("plan", file).stdout


def test_peek_shows_the_batch_that_training_gets(local_run, cifar, tmp_path):
    job = augmented_job(cifar, tmp_path / "out", steps=1)
    folder = local_run(job)["stages"]["pre"]["folder"]
    result = vitrail(
        "peek", save(job, tmp_path / "job.yaml"), "--stage", "pre", "--step", 1, "--png", tmp_path / "a.png"
    )
    rows = [line.split("\t") for line in result.stdout.splitlines()]
    assert len(rows) == 22 and all(shard.endswith(".tar") and int(key) % 10 == int(label) for shard, key, label in rows)
    with open(f"{folder}/batch.png", "rb") as trained_on:
        assert Image.open(tmp_path / "a.png").tobytes() == Image.open(io.BytesIO(trained_on.read())).tobytes()
    assert "steps 1 to 1" in vitrail("peek", tmp_path / "job.yaml", "--step", 2).stderr
