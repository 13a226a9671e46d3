"""`micro_batch_size: auto`: the first size, halving it on running out of memory, and the advice when none fits."""

import json
import logging
import re

import pytest
import torch

from tests.jobs.driver import vitrail
from tests.jobs.samples import assert_same_curve, curve, digits_job, save, summary_of, trial_of
from vitrail.errors import UserError
from vitrail.jobs.output import journal
from vitrail.jobs.worker import devices, memory
from vitrail.model.training.step import Learner

GIB = 2**30
ROOM = {"forward": 8, "backward": 4, "evaluation": 100}


def hungry_job(digits, output, **settings):
    stage = {"model": {"factory": "tests.jobs.networks:hungry"}, "eval_every": 6, "checkpoint_every": 4}
    return digits_job(digits, output, **stage | settings) | {"max_restarts": 0}


def base_task(digits, model="ViT-B/16", **settings):
    return trial_of(digits_job(digits, "/unused", model=model, resolution=224, batch_size=4096, **settings)).task


@pytest.mark.parametrize(("card", "workers"), [(80, 1), (24, 1), (16, 8)])
def test_a_default_vit_b_starts_from_the_largest_passes_that_fit_the_card(digits, card, workers):
    task, capacity = base_task(digits), memory.usable_gpu_bytes(card * GIB)
    assert memory.worker_bytes(task, workers, workers) > card * GIB
    sized = memory.with_micro_batches(task, workers, workers, capacity)
    assert memory.worker_bytes(sized, workers, workers) <= capacity
    _, passes = memory.training_pass(sized, workers)
    one_pass_fewer = sized.with_execution(training_limit=-(-4096 // workers // (passes - 1)))
    assert memory.worker_bytes(one_pass_fewer, workers, workers) > capacity


def test_a_size_that_is_given_or_was_learnt_is_not_raised(digits):
    given = base_task(digits, micro_batch_size=4000)
    assert memory.with_micro_batches(given, 1, 1, 20 * GIB).execution == given.execution
    learnt = base_task(digits, micro_batch_size="auto").with_execution(training_limit=16)
    assert memory.training_pass(memory.with_micro_batches(learnt, 1, 1, 70 * GIB), 1) == (16, 256)


def test_the_advice_for_a_network_that_is_too_large_does_fit(digits):
    task, capacity = base_task(digits, "ViT-H/14"), 8 * GIB
    advice = memory.what_would_fit(task, 2, 8, capacity)
    workers = int(re.search(r"It would fit with .*`parallel: fsdp` and `workers: (\d+)`\.$", advice)[1])
    changed = task.with_execution(parallel="fsdp", activation_checkpointing="activation_checkpointing" in advice)
    assert memory.worker_bytes(memory.with_micro_batches(changed, workers, 8, capacity), workers, 8) <= capacity
    assert "on any number of workers" in memory.what_would_fit(task, 2, 8, GIB // 100)


def test_a_small_host_splits_the_batch_and_says_so(local_run, digits, tmp_path, monkeypatch, caplog):
    whole = local_run(digits_job(digits, tmp_path / "whole"), "workers=1")["stages"]["pre"]
    needed = memory.worker_bytes(local_run.tasks[0].with_execution(micro_batch_size=9), 1, 1, gpu=False)
    monkeypatch.setattr(devices, "_host_bytes", lambda: needed / devices.HOST_SHARE)
    with caplog.at_level(logging.INFO):
        split = local_run(digits_job(digits, tmp_path / "split"), "workers=1")["stages"]["pre"]
    size = journal.history(split["folder"])["speed/micro_batch_size"][12]
    assert 4 <= size <= 16 and f"micro_batch_size is {size:g}: " in caplog.text
    assert_same_curve(split["folder"], curve(whole["folder"]))


def test_a_host_that_refuses_memory_halves_the_size_too(local_run, digits, tmp_path, monkeypatch):
    step = Learner.step

    def greedy(self, number, batch, passes):
        if passes < 4:
            torch.empty(2**55)
        return step(self, number, batch, passes)

    monkeypatch.setattr(Learner, "step", greedy)
    assert local_run(digits_job(digits, tmp_path), "max_restarts=0")["status"] == "finished"
    assert [task.execution.training_limit for task in local_run.tasks] == [None, 16, 8]


@pytest.mark.parametrize(
    ("room", "settings", "message"),
    [
        ({"forward": 0}, {}, "with 1 image in a pass, so no micro_batch_size can help.*activation_checkpointing"),
        ({"evaluation": 0}, {}, "in scoring, with 1 image in a pass, so no micro_batch_size can help"),
        ({"backward": 8}, {"micro_batch_size": 16}, r"Leave out micro_batch_size \(now 16\)"),
    ],
)
def test_where_no_size_is_left_to_try_the_error_has_the_remedy(
    local_run, digits, tmp_path, monkeypatch, room, settings, message
):
    monkeypatch.setenv("VITRAIL_TEST_ROOM", json.dumps(room))
    with pytest.raises(UserError, match=message):
        local_run(hungry_job(digits, tmp_path, steps=1, **settings))


def test_batch_normalisation_from_new_weights_is_never_split(local_run, digits, tmp_path, monkeypatch):
    def out_of_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(devices, "_host_bytes", lambda: 1)
    monkeypatch.setattr(Learner, "step", out_of_memory)
    with pytest.raises(UserError, match="32 images in a pass, which batch normalisation from new weights"):
        local_run(digits_job(digits, tmp_path, model="timm/test_resnet", resolution=32))
    assert len(local_run.tasks) == 1


@pytest.mark.ray
@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.chaos)])
def test_one_worker_of_two_runs_out_of_memory_in_every_phase(local_run, digits, tmp_path, parallel):
    unbroken = local_run(hungry_job(digits, tmp_path / "unbroken"))["stages"]["pre"]
    job = save(hungry_job(digits, tmp_path / "run", parallel=parallel), tmp_path / "job.yaml")
    done = vitrail("run", job, "workers=2", VITRAIL_TEST_ROOM=json.dumps(ROOM))
    assert done.returncode == 0, done.stderr
    halvings = re.findall(r"worker 1 ran out of memory in (\w+), .* micro_batch_size of (\d+)", done.stderr)
    assert halvings == [("training", "8"), ("training", "4"), ("scoring", "64")]
    assert "Resuming after step 4." in done.stderr and "Traceback" not in done.stderr
    stage = summary_of(tmp_path / "run")["stages"]["pre"]
    assert stage["restarts"] == 0 and stage["metrics"] == pytest.approx(unbroken["metrics"], abs=1e-5)
    assert_same_curve(stage["folder"], curve(unbroken["folder"]))
