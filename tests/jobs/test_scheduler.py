"""Growth, drain, node loss and lanes, through the real scheduler and supervisor with the worker in this process."""

import logging
import signal
import threading
from dataclasses import replace

import pytest
import torch

from tests.jobs.executor import LocalRun, small_nodes
from tests.jobs.samples import assert_same_curve, curve, digits_job, finetune, summary_of
from tests.servers import wait_for
from vitrail.cluster.nodes import Node
from vitrail.errors import NotPlaced, RunError, UserError, WorkersLost
from vitrail.jobs.driver.stopping import Stopped

GPUS = Node({"CPU": 16, "GPU": 8}, id="gpus")


@pytest.fixture(scope="module")
def unbroken(digits, tmp_path_factory):
    return curve(LocalRun()(digits_job(digits, tmp_path_factory.mktemp("unbroken")))["stages"]["pre"]["folder"])


@pytest.fixture
def job(digits, tmp_path, caplog):
    caplog.set_level(logging.INFO, "vitrail")
    return digits_job(digits, tmp_path / "out", checkpoint_every=4) | {"workers": {"min": 1, "max": 3}}


def changes(run, first, at):
    """The cluster is `first`, and then `at[step]` once that step is done."""
    run.cluster = first
    run.after_step = {step: lambda nodes=nodes: setattr(run, "cluster", nodes) for step, nodes in at.items()}


def sizes(run):
    return [grant.workers for grant in run.grants]


class Failing(LocalRun):
    """Its first `count` groups raise `error`."""

    def __init__(self, error, count):
        super().__init__()
        self.error, self.count = error, count

    def group(self, grant):
        group = super().group(grant)
        if len(self.grants) <= self.count:
            group.perform = self.fail
        return group

    def fail(self, *_):
        raise self.error


def test_a_job_saves_and_grows_into_new_nodes_up_to_its_most(local_run, job, unbroken, caplog):
    changes(local_run, small_nodes(1), {2: small_nodes(2), 6: small_nodes(5), 9: small_nodes(6)})
    folder = local_run(job)["stages"]["pre"]["folder"]
    assert sizes(local_run) == [1, 2, 3] and "Restart" not in caplog.text
    assert "room for 2 workers. Saving, to grow" in caplog.text
    assert "Resuming after step 3." in caplog.text and "Resuming after step 7." in caplog.text
    assert_same_curve(folder, unbroken)


def test_room_that_does_not_last_is_not_grown_into(local_run, job):
    local_run.settle_seconds = 600
    changes(local_run, small_nodes(1), {2: small_nodes(3), 8: small_nodes(1)})
    assert local_run(job)["status"] == "finished" and sizes(local_run) == [1]


def test_a_drained_node_costs_no_step_and_no_restart(local_run, job, unbroken, caplog):
    first, second = small_nodes(2)
    changes(local_run, [first, second], {5: [replace(first, draining=True), second], 9: [second]})
    folder = local_run(job, "max_restarts=0")["stages"]["pre"]["folder"]
    assert sizes(local_run) == [2, 1]
    assert "given notice" in caplog.text and "Resuming after step 6." in caplog.text
    assert_same_curve(folder, unbroken)


def test_notice_to_a_node_that_the_job_does_not_use_changes_nothing(local_run, job):
    nodes = small_nodes(4)
    changes(local_run, nodes, {5: [*nodes[:3], replace(nodes[3], draining=True)]})
    assert local_run(job)["status"] == "finished" and sizes(local_run) == [3]


def test_a_job_outlives_a_node_and_takes_it_back(local_run, job, unbroken, caplog):
    changes(local_run, small_nodes(2), {8: small_nodes(1), 10: small_nodes(2)})
    folder = local_run(job)["stages"]["pre"]["folder"]
    assert sizes(local_run) == [2, 1, 2]
    assert "worker 1 or its node died. Restart 1 of 3." in caplog.text and "Restart 2" not in caplog.text
    assert_same_curve(folder, unbroken)


def test_a_job_left_with_too_few_nodes_waits_for_so_long_and_then_resumes(local_run, job, unbroken):
    changes(local_run, small_nodes(2), {6: small_nodes(1)})
    with pytest.raises(RunError, match=r"needs 2 workers.*Gave up after 0 min"):
        local_run(job, "workers=2", "resources.wait_minutes=0")
    assert_same_curve(local_run(job)["stages"]["pre"]["folder"], unbroken)


def test_a_later_stage_that_cannot_fit_is_refused_before_any_worker_starts(local_run, job):
    job["stages"]["tune"] = finetune(workers=9)
    with pytest.raises(UserError, match=r"stages\.tune\.workers: needs 9 workers"):
        local_run(job)
    assert not local_run.grants


def test_an_elastic_job_takes_the_free_gpus_and_the_rest_when_other_work_ends(local_run, job, caplog):
    changes(local_run, [replace(GPUS, busy={"CPU": 4, "GPU": 4})], {6: [GPUS]})
    assert local_run(job, "workers.max=8")["status"] == "finished"
    assert sizes(local_run) == [4, 8] and "Resuming after step 7." in caplog.text


def test_workers_that_find_no_free_room_try_again_for_so_long(job, caplog):
    assert Failing(NotPlaced(), 2)(job, "max_restarts=0")["status"] == "finished"
    assert caplog.text.count("waiting for resources that are in use") == 2
    with pytest.raises(RunError, match="other work has held the cluster's resources for 0 min"):
        Failing(NotPlaced(), 9)(job, "resources.wait_minutes=0", restart=["pre"])


def test_trials_side_by_side_share_max_restarts(job, caplog):
    run = Failing(WorkersLost("worker 0 or its node died"), 99)
    run.cluster = [Node({"CPU": 4})]
    with pytest.raises(RunError, match=r"max_restarts \(3\) is used up"):
        run(job, "workers=1", "max_restarts=3", "stages.pre.sweep={seed: [0, 1]}")
    assert {grant.room for grant in run.grants} == {2} and caplog.text.count("Restart") == 3


def test_after_a_sweep_in_lanes_the_next_stage_has_all_the_cores_again(local_run, job, monkeypatch):
    from vitrail.jobs.worker.share import Seat, take_share

    monkeypatch.delenv("VITRAIL_THREADS")
    local_run.cluster = [Node({"CPU": 6})]
    job["stages"]["pre"] |= {"steps": 2, "sweep": {"seed": [0, 1, 2]}, "select": "test/loss"}
    job["stages"]["tune"] = finetune(steps=2)
    local_run(job, "workers=1")
    assert len(local_run.grants) <= 3  # the last lane's workers were kept
    before = torch.get_num_threads()
    seat = Seat("host", cores=6, store_bytes=2**40, workers_here=1, workers=1, gpu=False)
    shares = [(take_share(seat, config, list, print).readers, torch.get_num_threads()) for config in local_run.configs]
    torch.set_num_threads(before)
    assert shares == [(3, 2), (3, 2), (3, 2), (7, 6)]


def test_sigterm_saves_and_the_same_command_resumes(local_run, job, unbroken, caplog):
    def terminate():
        signal.pthread_kill(threading.main_thread().ident, signal.SIGTERM)
        wait_for(lambda: "Stopping after a checkpoint" in caplog.text, "the signal", pause=0.01)

    local_run.after_step = {5: terminate}
    with pytest.raises(Stopped):
        local_run(job)
    assert summary_of(job["output"])["stages"]["pre"]["stopped"]
    assert_same_curve(local_run(job)["stages"]["pre"]["folder"], unbroken)
    assert "Resuming after step 6." in caplog.text
