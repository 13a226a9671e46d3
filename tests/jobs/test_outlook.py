"""`plan` says what `run` will then do."""

import pytest

from tests.jobs.samples import digits_job, finetune, save
from vitrail.jobs.commands.job import plan
from vitrail.jobs.driver.stopping import Stopped


def test_plan_tells_what_is_reused_what_resumes_and_what_starts_over(local_run, digits, tmp_path, capsys):
    job = digits_job(digits, tmp_path / "out", steps=4, sweep={"seed": [0, 1]}, select="test/loss")
    job["stages"]["tune"] = finetune()
    file = save(job, tmp_path / "job.yaml")

    def said(*overrides):
        plan(file, list(overrides))
        return capsys.readouterr().out

    assert "every stage is new" in said() and " 10 " in said()
    local_run.pause_after, local_run.pause_in_task = 3, 3
    with pytest.raises(Stopped):
        local_run(file)
    assert "pre (seed=1): reused.\ntune: resumes after step 3.\nThe job is sound" in said()
    assert "tune: unfinished, and optimizer.lr changed" in (text := said("stages.tune.optimizer.lr=8"))
    assert "sound" not in text

    local_run(file)
    stored = {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}
    assert "tune: reused; train to do." in said("stages.tune.eval=[test, train]")
    assert "pre (seed=1): starts over: optimizer.lr changed.\ntune: starts over, after pre." in said(
        "stages.pre.optimizer.lr=0.02"
    )
    assert stored == {path: path.stat().st_mtime_ns for path in (tmp_path / "out").rglob("*")}
