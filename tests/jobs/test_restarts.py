"""What is worth a restart, how many there may be, and what they cost."""

import json
import logging
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from tests.jobs.executor import LocalRun
from tests.jobs.samples import digits_job, summary_of
from vitrail.errors import Outage, RunError, UserError, WorkersLost
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.worker.faults import explain
from vitrail.model.training import checkpoint_store


@pytest.fixture
def job(digits, tmp_path, caplog):
    caplog.set_level(logging.INFO, "vitrail")
    return digits_job(digits, tmp_path / "out", checkpoint_every=2) | {"max_restarts": 1}


def fault(job, error=None, saved=0, seconds=0):
    def happen():
        while (
            saved and getattr(checkpoint_store.latest(f"{job['output']}/stages/pre/1/checkpoints"), "step", 0) < saved
        ):
            time.sleep(0.01)
        time.sleep(seconds)
        raise error or WorkersLost("worker 0 or its node died")

    return happen


def test_progress_renews_max_restarts(local_run, job, caplog):
    local_run.after_step = {step: fault(job, saved=step - 1) for step in (3, 5, 9)}
    assert local_run(job)["stages"]["pre"]["restarts"] == 3
    assert caplog.text.count("Restart 1 of 1") == 3


def test_a_crash_loop_ends(local_run, job):
    local_run.after_step = {5: fault(job, saved=4), 6: fault(job)}
    with pytest.raises(RunError, match=r"max_restarts \(1\) is used up"):
        local_run(job)
    stage = summary_of(job["output"])["stages"]["pre"]
    assert (stage["status"], stage["restarts"]) == ("failed", 1)


def test_an_outage_is_a_restart(local_run, job, caplog):
    local_run.after_step = {3: fault(job, Outage("s3://data/0.tar: no answer for 600 s."))}
    assert local_run(job)["status"] == "finished"
    assert "s3://data/0.tar: no answer for 600 s. Restart 1 of 1." in caplog.text


def test_a_ray_that_has_failed_is_started_again_by_the_jobs_own_thread(job, caplog):
    class Mending(LocalRun):
        lost = None

        def failure(self):
            return self.lost

        def mend(self):
            self.lost = self.lost if self.groups else None

    def lose_ray():
        run.lost = WorkersLost("Ray's raylet died")
        raise WorkersLost("worker 0 lost touch with the others")

    run = Mending()
    run.after_step = {3: lose_ray}
    assert run(job)["status"] == "finished" and "Ray's raylet died. Restart 1 of 1." in caplog.text


def uptime(job):
    return json.loads(Path(job["output"], "stages/pre/1/uptime.json").read_text())


def test_goodput_is_the_time_of_the_kept_steps_over_the_wall_time_of_every_command(local_run, job):
    """Step 3 takes 0.3 s and is kept. Step 6 takes 1 s, and is lost in a fault of 0.5 s."""
    local_run.after_step = {2: lambda: time.sleep(0.3), 5: lambda: time.sleep(1), 6: fault(job, saved=4, seconds=0.5)}
    local_run.pause_after, local_run.pause_in_task, started = 8, 2, time.time()
    with pytest.raises(Stopped):
        local_run(job)
    wall = time.time() - started
    time.sleep(0.5)
    started = time.time()
    stage = local_run(job)["stages"]["pre"]
    wall += time.time() - started
    record = uptime(job)
    assert record["kept_seconds"] > 0.3 and record["kept_seconds"] + 1.5 < record["seconds"] < wall
    assert stage["goodput"] == pytest.approx(record["kept_seconds"] / record["seconds"], abs=1e-6)
    assert stage["restarts"] == 1  # a stop is none
    job["stages"]["pre"]["eval"] = ["test", "train"]
    again = local_run(job)["stages"]["pre"]
    assert again["reused"] and (again["restarts"], again["goodput"]) == (1, stage["goodput"])


def test_a_driver_that_was_killed_is_a_restart_and_its_time_ends_with_its_journal(local_run, job):
    local_run.after_step, local_run.pause_after = {2: lambda: left.update(uptime(job))}, 4
    left = {}
    with pytest.raises(Stopped):
        local_run(job)
    left["running_since"] -= 100
    Path(job["output"], "stages/pre/1/uptime.json").write_text(json.dumps(left))
    assert local_run(job)["stages"]["pre"]["restarts"] == 1
    assert 100 < uptime(job)["seconds"] < 160


def test_a_sweep_and_a_stage_that_only_scores_have_both_figures(local_run, job):
    job["stages"]["pre"] |= {"steps": 4, "sweep": {"seed": [0, 1]}, "select": "test/loss"}
    job["stages"]["score"] = {"kind": "evaluate", "from": "pre", "eval": ["train"]}
    local_run.after_step = {2: fault(job)}
    sweep, score = local_run(job, "workers=1")["stages"].values()
    assert [each["restarts"] for each in (sweep, *sweep["trials"], score)] == [1, 1, 0, 0]
    low, high = sorted(each["goodput"] for each in sweep["trials"])
    assert 0 < low <= sweep["goodput"] <= high < 1 and 0 < score["goodput"] < 1


NCCL = "NCCL error in: NCCLUtils.cpp:94, unhandled cuda error (run with NCCL_DEBUG=INFO for details)\nLast error:\n"


@pytest.mark.parametrize(
    ("error", "kind", "words"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), UserError, "what else is using it"),
        (dist.DistBackendError(NCCL + "Cuda failure 2 'out of memory'"), UserError, "too little free memory"),
        (RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"), UserError, "The GPU of"),
        (MemoryError("Unable to allocate 9 GiB"), UserError, "The host of worker 3 on gpu-7 ran out of memory"),
        (RuntimeError("put_ does not have a deterministic implementation, but"), UserError, "no kernel for put_ "),
        (dist.DistBackendError(NCCL + "socketPollConnect: no route to 10.0.0.7"), WorkersLost, "no route to 10.0.0.7"),
        (RuntimeError("CUDA error: uncorrectable NVLink error detected\nSearch for"), WorkersLost, "worker 3 on gpu-7"),
        (RuntimeError("CUDA error: unspecified launch failure"), WorkersLost, "the GPU of worker 3"),
        (RuntimeError("CUDA error: uncorrectable ECC error encountered"), WorkersLost, "ECC"),
        (RuntimeError("[gloo/pair.cc:547] Connection closed by peer"), WorkersLost, "lost touch"),
        (Outage("s3://data: no answer."), Outage, "s3://data"),
        (RuntimeError("CUDA error: an illegal memory access was encountered"), RunError, "illegal memory access"),
        (RuntimeError("shapes cannot be multiplied"), RunError, "Worker 3 failed"),
        (UserError("too many bad samples"), UserError, "too many bad samples"),
    ],
)
def test_a_workers_error_is_retried_only_if_new_workers_can_mend_it(error, kind, words):
    explained = explain(error, 3, "gpu-7")
    assert type(explained) is kind and words in str(explained)
