"""One job through many faults of real processes and servers."""

from pathlib import Path

import pytest

from tests.jobs.chaos import Chaos, chaos_job
from tests.jobs.samples import assert_same_curve, curve
from tests.jobs.test_faults import assert_same_weights, assert_tracked_once, unbroken
from vitrail.cluster import storage

pytestmark = [pytest.mark.ray, pytest.mark.chaos]


def assert_unbroken(chaos, job, expected, tmp_path):
    summary = chaos.finish()
    stage = summary["stages"]["pre"]
    print(chaos.report(), f"restarts {stage['restarts']}, goodput {stage['goodput']}", sep="\n")
    Path(tmp_path, "weights").mkdir()
    Path(tmp_path, "weights/model.safetensors").write_bytes(storage.read(f"{stage['weights']}/model.safetensors"))
    assert_same_weights(tmp_path, expected)
    assert_same_curve(stage["folder"], curve(expected))
    assert_tracked_once(summary, job["stages"]["pre"]["steps"])
    assert stage["restarts"] and 0 < stage["goodput"] < 1


@pytest.mark.timeout(1800)
def test_forks_and_the_loss_of_their_server_change_nothing(drawn, tmp_path, minio, bucket, capsys):
    job = chaos_job(drawn, tmp_path, steps=600)
    expected = unbroken(job, tmp_path)
    faults = [("kill", "worker"), ("freeze", "fork server"), ("freeze", "worker"), ("kill", "fork server")]
    faults += [("kill", "reader"), ("kill", "raylet"), ("kill", "head"), ("kill", "driver"), ("sigterm",)]
    with Chaos(job, drawn, tmp_path, minio, bucket) as chaos, capsys.disabled():
        for fault in faults:
            chaos.inflict(*fault)
        assert_unbroken(chaos, job, expected, tmp_path)


@pytest.mark.timeout(3 * 3600)
def test_a_hundred_faults_change_nothing(drawn, tmp_path, minio, bucket, capsys):
    job = chaos_job(drawn, tmp_path, steps=5000)
    expected = unbroken(job, tmp_path)
    with Chaos(job, drawn, tmp_path, minio, bucket) as chaos, capsys.disabled():
        for fault in chaos.random_faults(100):
            chaos.inflict(*fault)
        assert_unbroken(chaos, job, expected, tmp_path)
