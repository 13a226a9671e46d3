"""The `wsd` schedule, and raising such a stage's steps."""

import logging
import shutil

import pytest

from tests.jobs.samples import digits_job, trial_of
from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.driver.outlook import outlook
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.output import journal
from vitrail.jobs.settings.assets import Assets
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.trials import resolve
from vitrail.model.training.settings import Optimization

WSD = {"name": "muon", "lr": 1e-2, "schedule": "wsd", "cooldown_steps": 4}


def job(digits, output, **changes):
    stage = {
        "optimizer": WSD,
        "ema": 0.9,
        "eval_every": 5,
        "keep_best": "test/loss",
        "checkpoint_every": 6,
        "keep_checkpoints": 1,
    }
    made = digits_job(digits, output, **stage | {"batch_size": 8} | changes)
    made["datasets"]["test"] = {"shards": made["datasets"]["test"], "limit": 20}
    return made


def outcome(stage):
    history = journal.history(stage["folder"])
    curves = {name: values for name, values in history.items() if name.startswith(("train/", "test/"))}
    return storage.read(f"{stage['weights']}/model.safetensors"), stage["metrics"], curves


def first_step(local_run, *arguments, **options):
    """Run a job. Returns the first step that was trained, and the stage's summary."""
    steps = []
    local_run.after_step = {step: lambda step=step: steps.append(step) for step in range(1, 30)}
    stage = local_run(*arguments, **options)["stages"]["pre"]
    return steps[0], stage


@pytest.fixture(scope="module")
def planned(digits, tmp_path_factory):
    from tests.jobs.executor import LocalRun

    return outcome(LocalRun()(job(digits, tmp_path_factory.mktemp("planned"), steps=18))["stages"]["pre"])


def test_the_rate_rises_holds_and_falls_by_a_square_root():
    wsd = Optimization(lr=2, schedule="wsd", warmup_steps=2, cooldown_steps=3).over(8, 100)
    expected = [1, 2, 2, 2, 2, 1, 2 - 2**0.5, 2 - 3**0.5]
    assert [wsd.learning_rate(step) for step in range(1, 9)] == pytest.approx(expected)
    plain = Optimization(schedule="wsd").over(1000, 100)
    assert (plain.warmup_steps, plain.cooldown_steps, plain.end_lr) == (100, 200, 0)


@pytest.mark.parametrize(
    ("optimizer", "message"),
    [({"cooldown_steps": 4}, "is for `schedule: wsd`"), (WSD | {"warmup_steps": 9}, "12 steps do not hold")],
)
def test_a_cooldown_that_cannot_work_is_refused(digits, optimizer, message):
    with pytest.raises(UserError, match=message):
        trial_of(job(digits, "/unused", optimizer=optimizer))


def test_a_run_that_is_extended_twice_equals_the_one_planned_that_long(digits, tmp_path, local_run, planned, caplog):
    caplog.set_level(logging.INFO)
    short = local_run(job(digits, tmp_path))["stages"]["pre"]
    before = outcome(short)
    longer = load_job(job(digits, tmp_path, steps=14))
    assert outlook(longer, Assets(longer), resolve(longer, Assets(longer)))["pre", ""] == {
        "action": "extend",
        "reason": f"goes on from step 8 of {short['folder']}",
    }
    first, _ = first_step(local_run, job(digits, tmp_path), "stages.pre.epochs=0.08")  # 14 steps
    assert first == 9 and f"going on from step 8 of {short['folder']}" in caplog.text
    first, long = first_step(local_run, job(digits, tmp_path, steps=18))
    assert (first, long["folder"]) == (11, f"{tmp_path}/stages/pre/3")
    assert outcome(long) == planned and outcome(short) == before
    assert storage.exists(f"{long['folder']}/batch.png")

    # Past `--restart`, no earlier run is used: not even the 18 steps that lie further on.
    assert first_step(local_run, job(digits, tmp_path, steps=9), restart=["pre"])[0] == 1
    assert first_step(local_run, job(digits, tmp_path, steps=19))[0] == 6


@pytest.mark.parametrize(("stopped_at", "goes_on_at"), [(5, 6), (10, 9)])
def test_an_unfinished_run_is_extended_and_the_extension_needs_it_no_longer(
    digits, tmp_path, local_run, planned, stopped_at, goes_on_at
):
    local_run.pause_after = stopped_at
    with pytest.raises(Stopped):
        local_run(job(digits, tmp_path))
    with pytest.raises(UserError, match="is unfinished"):  # that would leave its work unused
        local_run(job(digits, tmp_path, steps=8))
    local_run.pause_after, steps = 11, []
    local_run.after_step = {step: lambda step=step: steps.append(step) for step in range(1, 12)}
    with pytest.raises(Stopped):
        local_run(job(digits, tmp_path, steps=18))
    assert steps[0] == goes_on_at
    shutil.rmtree(tmp_path / "stages/pre/1")
    assert outcome(local_run(job(digits, tmp_path, steps=18))["stages"]["pre"]) == planned


def test_in_a_sweep_a_trial_goes_on_from_a_shorter_one_of_its_settings(digits, tmp_path, local_run, planned, caplog):
    caplog.set_level(logging.INFO)
    local_run.cluster = local_run.cluster[:1]
    sweep = {"steps, seed": [[10, 0], [12, 1], [18, 0]]}
    trials = local_run(job(digits, tmp_path, sweep=sweep))["stages"]["pre"]["trials"]
    assert caplog.text.count("going on from") == 1 and f"from step 6 of {trials[0]['folder']}" in caplog.text
    assert outcome(trials[2]) == planned


def test_a_warm_up_that_grew_with_the_run_is_named(digits, tmp_path, local_run, caplog):
    local_run(job(digits, tmp_path, steps=5, optimizer={"schedule": "wsd"}))
    assert first_step(local_run, job(digits, tmp_path, steps=10, optimizer={"schedule": "wsd"}))[0] == 1
    assert "optimizer.warmup_steps was 1 there and is 2 here" in caplog.text
