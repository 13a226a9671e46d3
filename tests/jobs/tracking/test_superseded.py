"""After a job is edited and run again, MLflow says which runs, scores and report are no longer its own."""

import math
import os
import stat
from pathlib import Path

import pytest
from mlflow import MlflowClient
from mlflow.utils.file_utils import local_file_uri_to_path

from tests.jobs.tracking.test_runs import all_runs, copy, run_of
from tests.outputs import EPOCH, Output, log_losses
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.report.page import write_report
from vitrail.jobs.tracking.client import open_client

pytestmark = pytest.mark.usefixtures("keep_working_folder")


@pytest.fixture
def client(first_use):
    return MlflowClient(first_use.uri)


@pytest.fixture
def begin(tmp_path, first_use, experiment):
    return lambda **kinds: Output(tmp_path / "out", kinds, first_use.uri, experiment)


def sweep(begin, stage, rates, dataset="val"):
    """Run a sweep whose last rate wins, and mirror it."""
    output = begin(**{stage: "pretrain"})
    for rate in rates:
        model = {"name": "R", "family": "resnet", "parameters": 1}
        output.end(output.start(stage, rate, {"lr": rate}, model=model), metrics={f"{dataset}/top1": rate / 10})
    output.end(stage, selected=f"lr={rates[-1]}", metrics={f"{dataset}/top1": rates[-1] / 10})
    output.end()
    copy(output)
    return output


def numbers(run):
    return {name: value for name, value in run.data.metrics.items() if name != "restarts" and not math.isnan(value)}


def test_there_is_one_winner_and_undoing_the_edit_brings_the_old_runs_back(begin, client):
    sweep(begin, "tune", [1, 2])
    output = sweep(begin, "again", [3], "test")
    runs = all_runs(client, output)
    old = {run.info.run_name for run in runs if "vitrail.superseded" in run.data.tags}
    assert old == {"(superseded) tune", "(superseded) lr=1", "(superseded) lr=2"}
    assert [run.data.tags["vitrail.selected"] for run in runs if "vitrail.selected" in run.data.tags] == ["lr=3"]
    assert numbers(run_of(client, output)) == {"again/test/top1": 0.3, "test/top1": 0.3}

    output = sweep(begin, "tune", [1, 2])
    current = {run.info.run_name for run in all_runs(client, output) if "vitrail.superseded" not in run.data.tags}
    assert current == {"job", "tune", "lr=1", "(best) lr=2"}
    assert run_of(client, output, "tune").data.tags["vitrail.selected"] == "lr=2"
    assert numbers(run_of(client, output)) == {"tune/val/top1": 0.2, "val/top1": 0.2}


def test_a_reused_trial_shows_only_the_scores_that_it_has_now(begin, client):
    for metrics in ({"val/top1": 0.9, "val/seen": 5, "val/seen_scored": 5}, {"val/top1": 0.4, "val/seen": 5}):
        output = begin(tune="finetune")
        log_losses(folder := output.start("tune"), [1])
        output.end(folder, metrics=metrics)
        copy(output)
    assert numbers(run_of(client, output, folder)) == metrics | {"train/loss": 1}


def test_a_report_is_marked_when_the_results_change_and_not_before(begin, client, tmp_path):
    def attached():
        run = run_of(client, output)
        page, sheet = (client.download_artifacts(run.info.run_id, name, str(tmp_path)) for name in names)
        return run.data.tags["vitrail.report"], *("superseded" in Path(file).read_text() for file in (page, sheet))

    names, output = ("report.html", "report.csv"), sweep(begin, "tune", [1, 2])
    write_report([output.location])
    output = sweep(begin, "tune", [1, 2])
    assert attached() == ("current", False, False)
    output = sweep(begin, "tune", [1, 3])
    assert attached() == ("superseded", True, True)
    write_report([output.location])
    copy(output)
    assert attached() == ("current", False, False)


def test_a_users_own_report_is_not_uploaded(begin, client):
    output = begin()
    Path(output.location, "report.html").write_text("<title>Salaries</title>")
    output.end()
    copy(output)
    assert [file.path for file in client.list_artifacts(output.entry()["mlflow_run_id"])] == ["job.yaml"]


def test_a_trial_begins_when_its_turn_comes_and_has_the_steps_that_it_took(begin, client):
    output = begin(tune="finetune")
    log_losses(folder := output.start("tune", created=EPOCH - 500, started=EPOCH), [1, 2, 3])
    output.end(folder, "failed")
    copy(output)
    run = run_of(client, output, folder)
    assert (run.info.end_time - run.info.start_time, run.data.tags["vitrail.steps"]) == (3000, "3")


def test_a_runs_artifacts_are_closed_if_its_pictures_are(begin, client):
    output = begin(tune="finetune")
    Path(folder := output.start("tune"), "batch.png").touch(0o600)
    copy(output)
    artifacts = local_file_uri_to_path(run_of(client, output, folder).info.artifact_uri)
    assert "batch.png" in os.listdir(artifacts) and stat.S_IMODE(os.stat(artifacts).st_mode) == 0o700


def test_the_embedded_stores_artifacts_are_closed(first_use, tmp_path, monkeypatch):
    monkeypatch.setenv("VITRAIL_HOME", str(tmp_path))
    (tmp_path / "mlflow.db").write_bytes(mlflow_store.sqlite_file(first_use.uri).read_bytes())
    (tmp_path / "mlruns").mkdir(0o755)
    open_client(mlflow_store.tracking_uri(None))
    assert stat.S_IMODE((tmp_path / "mlruns").stat().st_mode) == 0o700
