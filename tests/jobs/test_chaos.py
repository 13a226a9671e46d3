"""One job through many faults of real processes and servers."""

import os
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.jobs.chaos import Chaos, chaos_job, with_dino
from tests.jobs.samples import assert_same_curve, curve
from tests.jobs.test_faults import assert_same_weights, assert_tracked_once, unbroken
from vitrail.cluster import storage

pytestmark = [pytest.mark.ray, pytest.mark.chaos]


def assert_unbroken(chaos, expected, tmp_path):
    summary = chaos.finish()
    print(chaos.report())
    for name, stage in summary["stages"].items():
        print(f"{name}: restarts {stage['restarts']}, goodput {stage['goodput']}")
        Path(tmp_path, name, "weights").mkdir(parents=True)
        weights = storage.read(f"{stage['weights']}/model.safetensors")
        Path(tmp_path, name, "weights/model.safetensors").write_bytes(weights)
        assert_same_weights(tmp_path / name, expected[name])
        assert_same_curve(stage["folder"], curve(expected[name]))
        assert stage["restarts"] and 0 < stage["goodput"] < 1
    assert_tracked_once(summary)


@pytest.mark.timeout(1800)
def test_forks_and_the_loss_of_their_server_change_nothing(drawn, tmp_path, minio, bucket, capsys):
    job = chaos_job(drawn, tmp_path, steps=600)
    expected = {"pre": unbroken(job, tmp_path)}
    faults = [("kill", "worker"), ("freeze", "fork server"), ("freeze", "worker"), ("kill", "fork server")]
    faults += [("kill", "reader"), ("kill", "raylet"), ("kill", "head"), ("kill", "driver"), ("sigterm",)]
    with Chaos(job, drawn, tmp_path, minio, bucket) as chaos, capsys.disabled():
        for fault in faults:
            chaos.inflict(*fault)
        assert_unbroken(chaos, expected, tmp_path)


@pytest.mark.timeout(3 * 3600)
def test_a_hundred_faults_change_nothing(drawn, tmp_path, minio, bucket, capsys):
    """Half of them strike a classifier under DDP, and half DINO under FSDP."""
    job = with_dino(chaos_job(drawn, tmp_path, steps=2200), steps=2400)

    def unbroken_runs():
        os.nice(19)  # on Linux, of this thread and the processes that it starts
        return {stage: unbroken(job, tmp_path, stage=stage) for stage in job["stages"]}

    with Chaos(job, drawn, tmp_path, minio, bucket) as chaos, ThreadPoolExecutor(1) as spare, capsys.disabled():
        expected = spare.submit(unbroken_runs)  # in the time that the faults leave idle
        for number, fault in enumerate(chaos.random_faults(100)):
            if number == 50:
                chaos.go_on_to("dino")
            chaos.inflict(*fault)
        assert_unbroken(chaos, expected.result(), tmp_path)
