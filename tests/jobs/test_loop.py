"""The loop gives one result however its work is laid out. Real processes, joined by gloo."""

import dataclasses
import itertools
import shutil
import time
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from tests import drawings
from tests.jobs import local
from tests.jobs.samples import TINY, assert_same_curve, augmented_job, curve, digits_job, task_of
from vitrail.errors import UserError
from vitrail.jobs.output import journal, scores
from vitrail.jobs.task import Diverged, Paused
from vitrail.jobs.worker import loop
from vitrail.model.families.networks import initial_tensors
from vitrail.model.training import checkpoint_load, checkpoint_store, sharding
from vitrail.model.training.parallel import load_replica
from vitrail.model.training.settings import Execution
from vitrail.model.training.step import Learner
from vitrail.pipeline.pack.writer import write_shards

PROBES = {"few": {"train": "train", "eval": ["test"], "shots": [1, 5], "repeats": 2}}


def run_all(world, tasks):
    for task in tasks:
        local.run(task, world)


def run_until(world, task, step):
    with pytest.raises(Paused):
        local.run(task, world, pause_after=step)


def laid_out(task, folder, **execution):
    return dataclasses.replace(task, folder=str(folder), execution=Execution(**execution))


def weights(task):
    return load_file(f"{task.folder}/weights/model.safetensors")


@pytest.fixture(scope="module")
def unbroken(drawn, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    job = augmented_job(drawn, folder, ema=0.9, probes=PROBES, eval_every=15, checkpoint_every=40)
    task = task_of(job, folder)
    local.together(1, run_all, [task])
    return task


EVERY_LAYOUT = list(itertools.product(["ddp", "fsdp", "hsdp"], [None, 5]))


@pytest.mark.parametrize(
    ("workers", "choices"),
    [
        (2, [("fsdp", 7)]),
        (3, [("ddp", 5)]),
        *(pytest.param(workers, EVERY_LAYOUT, marks=pytest.mark.chaos) for workers in (1, 2, 3, 4)),
    ],
)
def test_every_strategy_gives_one_curve(unbroken, tmp_path, workers, choices):
    layouts = [
        laid_out(
            unbroken, tmp_path / str(i), parallel=parallel, micro_batch_size=micro, activation_checkpointing=bool(micro)
        )
        for i, (parallel, micro) in enumerate(choices)
    ]
    local.together(workers, run_all, layouts)
    expected = curve(unbroken.folder)
    assert len(expected) == 40 and expected[40] != expected[1]
    for task in layouts:
        assert_same_curve(task.folder, expected)
        metrics, _ = scores.stored(task)
        assert metrics["test/count"] == 101
        assert metrics == pytest.approx(scores.stored(unbroken)[0], abs=1e-5)


def held_and_whole(world, task):
    architecture = task.card.architecture
    replica = load_replica(architecture, initial_tensors(architecture, 0), Execution(parallel="fsdp"), world)
    state = Learner(replica, task.training.optimization, task.loss_fn, 2).state().values()
    share = sum(sharding.local(tensor).numel() for tensor in state) / sum(tensor.numel() for tensor in state)
    return share, replica.whole_tensors()


def test_under_fsdp_a_worker_holds_its_share_of_the_same_initial_weights(unbroken):
    share, whole = local.together(2, held_and_whole, unbroken)
    assert share == pytest.approx(0.5, abs=0.02)  # of the weights, the moments and the average
    torch.testing.assert_close(whole, dict(initial_tensors(unbroken.card.architecture, 0)), rtol=0, atol=0)


def checkpoint_of(task):
    return checkpoint_load.whole_state(checkpoint_store.latest(f"{task.folder}/checkpoints"))


def test_a_resume_from_fsdp_on_two_to_ddp_on_three_restores_adam(unbroken, tmp_path):
    local.together(2, run_until, laid_out(unbroken, tmp_path, parallel="fsdp"), 37)
    resumed = laid_out(unbroken, tmp_path)
    local.together(3, run_all, [resumed])
    assert_same_curve(tmp_path, curve(unbroken.folder))
    ours, theirs = checkpoint_of(resumed), checkpoint_of(unbroken)
    moments = [name for name in theirs if name.endswith(("exp_avg", "exp_avg_sq"))]
    assert moments and ours.keys() == theirs.keys()
    for name in moments:  # three steps after the resume, so moments that had started from zero would be far off
        assert (ours[name] - theirs[name]).norm() <= 1e-3 * theirs[name].norm(), name


def three_resumes(world, task, steps):
    for step in steps:
        run_until(world, task, step)
    local.run(task, world)


def test_three_resumes_in_a_row_give_identical_weights(drawn, tmp_path):
    job = augmented_job(drawn, tmp_path, batch_size=30, dropout=0.1, ema=0.9)  # an epoch is exactly 20 steps
    whole, broken = task_of(job, tmp_path / "whole"), task_of(job, tmp_path / "broken")
    local.together(2, run_all, [whole])
    local.together(2, three_resumes, broken, [7, 20, 33])
    assert curve(broken.folder) == curve(whole.folder)
    torch.testing.assert_close(weights(broken), weights(whole), rtol=0, atol=0)


def test_more_workers_than_pairs_or_evaluation_images(digits, tmp_path):
    job = digits_job(digits, tmp_path, batch_size=3, steps=5, optimizer={"name": "sgd", "lr": 0.1})
    job["datasets"]["test"] = {"shards": str(digits / "test"), "slice": [0, 5 / 397]}
    one = task_of(job, tmp_path / "one")
    four = [laid_out(one, tmp_path / parallel, parallel=parallel, micro_batch_size=1) for parallel in ("ddp", "fsdp")]
    local.together(1, run_all, [one])
    local.together(4, run_all, four)
    for task in four:
        assert_same_curve(task.folder, curve(one.folder))
        assert scores.stored(task)[0]["test/count"] == 5


@pytest.mark.parametrize(
    "model",
    [
        {"name": "R26x1", "stages": [1, 1], "stem_width": 16},
        TINY | {"name": "R26+ViT-Ti/8", "stages": [1], "stem_width": 16},
        TINY | {"name": "ViT-Ti/8", "pool": "mean", "positions": "sincos"},
        {"factory": "tests.jobs.networks:build"},
    ],
    ids=["resnet", "hybrid", "mean-sincos", "factory"],
)
def test_every_family_trains_and_is_scored_under_ddp_and_fsdp(drawn, tmp_path, model):
    settings = {"steps": 5, "stochastic_depth": 0, "probes": PROBES, "optimizer": {"name": "sgd", "lr": 0.05}}
    one = task_of(augmented_job(drawn, tmp_path, model=model, **settings), tmp_path / "one")
    two = [laid_out(one, tmp_path / parallel, parallel=parallel) for parallel in ("ddp", "fsdp")]
    local.together(1, run_all, [one])
    local.together(2, run_all, two)
    for task in two:
        assert_same_curve(task.folder, curve(one.folder))
        assert scores.stored(task)[0]["test/loss"] == pytest.approx(scores.stored(one)[0]["test/loss"], abs=1e-5)
        assert "test/5shot" in scores.stored(task)[0]


def run_here(task, **settings):
    with local.alone() as world:
        return local.run(task, world, **settings)


def test_evaluation_and_probes_keep_their_own_cadences(digits, tmp_path):
    probes = {"few": PROBES["few"] | {"every": 4}}
    run_here(task_of(digits_job(digits, tmp_path, eval_every=5, log_every=5, probes=probes), tmp_path))
    logged = {name: list(values) for name, values in journal.history(str(tmp_path)).items()}
    assert logged["test/top1"] == logged["train/loss"] == logged["speed/data_wait"] == [5, 10, 12]
    assert logged["test/5shot"] == [4, 8, 12]


def test_checkpoints_are_taken_by_the_clock_too_and_the_newest_are_kept(digits, tmp_path):
    run_here(task_of(digits_job(digits, tmp_path, checkpoint_minutes=1e-9, keep_checkpoints=3), tmp_path))
    assert sorted(int(path.name.split("-")[1]) for path in (tmp_path / "checkpoints").iterdir()) == [10, 11, 12]


def run_with_one_fast_clock(world, task):
    if world.rank == 1:
        hours = itertools.count()
        loop.time = SimpleNamespace(monotonic=lambda: 3600 * next(hours))
    local.run(task, world, exchange_seconds=0)


def test_all_workers_save_when_one_workers_clock_says_so(digits, tmp_path):
    local.together(2, run_with_one_fast_clock, task_of(digits_job(digits, tmp_path, steps=3), tmp_path))
    committed = tmp_path.glob(f"checkpoints/*/{checkpoint_store.MARKER}")
    assert sorted(int(marker.parent.name.split("-")[1]) for marker in committed) == [2, 3]


def test_a_checkpoint_with_no_marker_is_passed_over_then_removed(digits, tmp_path):
    job = digits_job(digits, tmp_path, checkpoint_every=4)
    whole, broken = task_of(job, tmp_path / "whole"), task_of(job, tmp_path / "broken")
    run_here(whole)
    with pytest.raises(Paused):
        run_here(broken, pause_after=5)
    torn = tmp_path / "broken/checkpoints/step-000000007-00000000"
    shutil.copytree(checkpoint_store.latest(str(torn.parent)).location, torn)
    (torn / checkpoint_store.MARKER).unlink()
    assert "Resuming after step 5." in run_here(broken)
    assert curve(broken.folder) == curve(whole.folder) and not torn.exists()


def test_a_loss_that_is_not_finite_names_its_step_and_is_never_saved(digits, tmp_path):
    optimizer = {"name": "sgd", "lr": 1e30, "clip": "off", "warmup_steps": 0}
    found = []
    for log_every in (1, 10):
        job = digits_job(digits, tmp_path, optimizer=optimizer, log_every=log_every, checkpoint_every=4)
        with pytest.raises(Diverged, match=r"at step (\d) .* vitrail peek JOB --stage pre --step \1 ") as error:
            run_here(task_of(job, tmp_path / str(log_every)))
        found.append(str(error.value))
        assert checkpoint_store.latest(str(tmp_path / str(log_every) / "checkpoints")) is None
    assert found[0] == found[1]


def test_no_checkpoint_write_outlives_a_trial_that_diverges(digits, tmp_path, monkeypatch):
    commit = checkpoint_store.commit
    monkeypatch.setattr(checkpoint_store, "commit", lambda *given: time.sleep(0.5) or commit(*given))  # slow storage
    optimizer = {"name": "sgd", "lr": 1e30, "clip": "off", "warmup_steps": 0}
    with pytest.raises(Diverged, match="at step") as error:
        run_here(task_of(digits_job(digits, tmp_path, optimizer=optimizer, checkpoint_every=1), tmp_path))
    assert f"at step {checkpoint_store.latest(str(tmp_path / 'checkpoints')).step + 1} " in str(error.value)


@pytest.fixture
def flawed(tmp_path):
    """32 samples, of which two do not decode."""
    for seed, split in enumerate(("train", "test")):
        image = drawings.jpeg(0, np.random.default_rng(seed))
        samples = [(f"s{i}", image[: 200 + seed] if i in (3, 9) else image, "jpg", i % 2) for i in range(32)]
        write_shards(samples, str(tmp_path / split))
    return tmp_path


def test_bad_samples_are_named_and_counted_across_a_resume(flawed, tmp_path):
    task = task_of(digits_job(flawed, tmp_path, steps=4, max_bad_samples=2), tmp_path / "run")
    with pytest.raises(Paused):
        run_here(task, pause_after=2)
    said = "\n".join(run_here(task))
    assert "s3" in said and "s9" in said and "shard-000000.tar" in said
    assert journal.history(task.folder)["data/bad_samples"] == {1: 2, 2: 2, 3: 2, 4: 2}
    assert scores.stored(task)[0]["test/count"] == 30


def test_too_many_bad_samples_fail_the_stage(flawed, tmp_path):
    with pytest.raises(UserError, match=r"2 of the 32 samples .* max_bad_samples allows 1.* s3"):
        run_here(task_of(digits_job(flawed, tmp_path, max_bad_samples=1), tmp_path / "run"))
