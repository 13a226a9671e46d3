"""A blow-up is a failure, even in the last step, and leaves neither weights nor a NaN."""

import json
import math
from pathlib import Path

import pytest

from tests.jobs.samples import digits_job, summary_of, task_of
from vitrail.jobs.driver.placement import winner
from vitrail.jobs.report.tables import trial_table
from vitrail.jobs.report.trials import read_outputs
from vitrail.jobs.task import Diverged
from vitrail.model.evaluation.metrics import mean

SGD = {"name": "sgd", "clip": "off", "warmup_steps": 0, "schedule": "constant"}


def assert_standard_json(output):
    for file in output.rglob("*.json"):
        json.loads(file.read_bytes(), parse_constant=pytest.fail)


@pytest.mark.parametrize("scored", [["test"], []])
def test_a_blow_up_in_the_last_step_is_a_failure(local_run, digits, tmp_path, scored):
    job = digits_job(digits, tmp_path, steps=1, eval=scored, optimizer=SGD | {"lr": 1e30})
    with pytest.raises(Diverged, match="After step 1 the weights"):
        local_run(job)
    assert summary_of(tmp_path)["stages"]["pre"]["status"] == "failed"
    assert not list(tmp_path.rglob("model.*"))
    assert_standard_json(tmp_path)


def test_scores_that_are_not_finite_take_their_weights_with_them(local_run, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(mean.Loss, "values", lambda _, outputs: outputs.weights * math.inf)
    with pytest.raises(Diverged, match="test/loss is not finite"):
        local_run(digits_job(digits, tmp_path, steps=1))
    assert not list(tmp_path.rglob("model.*")) and summary_of(tmp_path)["stages"]["pre"]["metrics"] == {}
    assert_standard_json(tmp_path)


def test_a_sweep_that_once_stored_a_nan_selects_another_trial(local_run, digits, tmp_path):
    job = digits_job(digits, tmp_path, steps=1, sweep={"seed": [1, 2]}, select="test/loss")
    [file] = Path(local_run(job)["stages"]["pre"]["trials"][0]["folder"], "scores").iterdir()
    stored = json.loads(file.read_text())
    stored["metrics"]["test/loss"] = math.nan
    file.write_text(json.dumps(stored))
    stage = local_run(job)["stages"]["pre"]
    assert (stage["selected"], stage["trials"][0]["status"], local_run.tasks) == ("seed=2", "failed", [])


@pytest.mark.parametrize("select", ["test/loss", "test/top1"])
def test_no_number_never_wins(digits, tmp_path, select):
    scores = [{select: math.nan}, {}, {select: None}, {select: math.inf}, {select: -math.inf}, {select: 0.5}]
    assert winner(select, task_of(digits_job(digits, tmp_path), tmp_path), scores) == 5


def test_a_failed_trial_shows_the_steps_that_it_took(local_run, digits, tmp_path):
    sweep = {"optimizer.lr": [1e30, 0.01]}
    job = digits_job(digits, tmp_path, steps=20, log_every=10, optimizer=SGD, sweep=sweep, select="test/top1")
    failed, finished = local_run(job)["stages"]["pre"]["trials"]
    assert 0 < failed["last_step"] < 10 and f"at step {failed['last_step']} " in failed["error"]
    [output] = read_outputs([str(tmp_path)])
    table = trial_table(output.trials, with_output=False)
    assert [row[2].text for row in (table.head, *table.rows)] == ["Steps", str(failed["last_step"]), "20"]
    first, second = (json.loads(Path(each["folder"], "trial.json").read_text()) for each in (failed, finished))
    assert second["created"] < first["started"] < second["started"]
