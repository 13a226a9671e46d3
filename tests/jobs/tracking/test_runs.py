"""What a pass leaves in a real SQLite store. Each `copy` is a new process's first pass."""

import json
import math
import shutil
from pathlib import Path

import pytest
from mlflow import MlflowClient

from tests.jobs.report.test_classes import even
from tests.outputs import EPOCH, Output, log_losses
from vitrail.jobs.output import breakdown, journal, mlflow_store
from vitrail.jobs.output.summary import Summary
from vitrail.jobs.tracking.runs import Runs

pytestmark = pytest.mark.usefixtures("keep_working_folder")


@pytest.fixture
def client(first_use):
    return MlflowClient(first_use.uri)


@pytest.fixture
def begin(tmp_path, first_use, experiment):
    return lambda **kinds: Output(tmp_path / "out", kinds, first_use.uri, experiment)


def copier(output, note=True):
    def answer(run=None, registered=None, copy=None, **_):
        if copy and note:
            output.summary.note(id=copy[0])
        if registered:
            output.summary.note(folder=registered[1], registered=registered[0])
        if run and note:
            output.summary.note(*run[1:], mlflow_run_id=run[0])

    runs = Runs(output.summary.output, output.uri, output.experiment, answer)
    return lambda: runs.update(output.summary.snapshot())


def copy(output, note=True):
    copier(output, note)()


def all_runs(client, output):
    return client.search_runs([client.get_experiment_by_name(output.experiment).experiment_id])


def run_of(client, output, where=None):
    return client.get_run(output.entry(where)["mlflow_run_id"])


def losses(client, output, where):
    history = client.get_metric_history(output.entry(where)["mlflow_run_id"], "train/loss")
    return sorted((metric.step, metric.value, metric.timestamp) for metric in history)


def expected(steps):
    return [(n, 1 / n, 1000 * (EPOCH + n)) for n in steps]


def test_a_new_store_keeps_its_artifacts_beside_it(first_use, client):
    home = mlflow_store.sqlite_file(first_use.uri).parent
    assert [path.read_text() for path in home.glob("mlruns/**/job.yaml")][:1] == ["name: job\n"]
    assert sorted(path.name for path in home.iterdir()) == ["mlflow.db", "mlruns"]
    assert not Path(first_use.location, "mlruns").exists()
    assert run_of(client, first_use).info.status == "FINISHED"


def test_a_job_is_a_tree_of_runs(begin, client):
    output = begin(pretrain="pretrain", tune="finetune", later="fewshot")
    pretrain = output.start("pretrain")
    log_losses(pretrain, range(1, 4))
    Path(pretrain, "batch.png").write_bytes(b"picture")
    output.end(pretrain)
    good, bad = (output.start("tune", i, {"optimizer.lr": lr}) for i, lr in enumerate((0.01, 9)))
    output.end(good, metrics={"val/top1": 0.9})
    output.end(bad, "failed", error="the loss is not finite")
    output.end("tune", selected="optimizer.lr=0.01", metrics={"val/top1": 0.9})
    copy(output)

    runs = all_runs(client, output)
    names = {run.info.run_id: run.info.run_name for run in runs}
    assert {
        run.info.run_name: (names.get(run.data.tags.get("mlflow.parentRunId")), run.info.status) for run in runs
    } == {
        "job": (None, "RUNNING"),
        "pretrain": ("job", "FINISHED"),
        "tune": ("job", "FINISHED"),
        "(best) lr=0.01": ("tune", "FINISHED"),
        "lr=9": ("tune", "FAILED"),
    }
    assert output.entry("later")["mlflow_run_id"] is None
    run = run_of(client, output, pretrain)
    assert run.data.params == {"seed": "0", "optimizer.lr": "0.001", "log_every": "10"}
    assert (run.data.tags["version.torch"], run.data.tags["data.digits"]) == ("2.14.0", "0123abcd")
    assert run.info.end_time == 1000 * (EPOCH + 3)
    assert {file.path for file in client.list_artifacts(run.info.run_id)} == {"batch.png", "trial.json"}
    assert losses(client, output, pretrain) == expected(range(1, 4))
    assert run_of(client, output, "tune").data.metrics == {"val/top1": 0.9, "restarts": 0}
    assert run_of(client, output, bad).data.tags["vitrail.error"] == "the loss is not finite"


def test_a_resumed_stage_keeps_its_run_and_has_each_step_once(begin, client):
    output = begin(pretrain="pretrain")
    log_losses(output.start("pretrain"), range(1, 1300))
    copy(output, note=False)  # the driver dies before summary.json has the ids

    output = begin(pretrain="pretrain")
    folder = output.start("pretrain", settings={"seed": 0, "optimizer": {"lr": 0.001}, "log_every": 5, "workers": 2})
    again = copier(output)
    log_losses(folder, range(1000, 1300), shift=1e-7)
    again()
    log_losses(folder, range(1300, 1400))
    log_losses(folder, range(1350, 1400), shift=1e-7)
    again()
    log_losses(folder, range(500, 600), shift=1e-7)  # from an older checkpoint, and for a new process to copy
    copy(output)
    assert len(all_runs(client, output)) == 2
    assert losses(client, output, folder) == expected(range(1, 1400))
    run = run_of(client, output, folder)
    assert (run.data.params["log_every"], run.data.tags["now.log_every"]) == ("10", "5")
    assert run.data.params["workers"] == "2"


def test_a_segment_that_arrives_late_is_copied(begin, client):
    output = begin(pretrain="pretrain")
    folder = output.start("pretrain")
    log_losses(folder, [1])
    log_losses(folder, [2])
    late = Path(journal.segments(folder)[0])
    hidden = late.rename(late.with_name(".hidden"))
    update = copier(output)
    update()
    hidden.rename(late)
    update()
    assert losses(client, output, folder) == expected([1, 2])


def test_statuses_follow_the_summary(begin, client):
    output = begin(pretrain="pretrain")
    folder, update = output.start("pretrain"), copier(output)

    def state():
        update()
        run = run_of(client, output, folder)
        return run.info.status, run.data.tags.get("vitrail.error")

    assert state() == ("RUNNING", None)
    output.summary.mark_stopped()
    assert state() == ("KILLED", None)
    output.end(folder, "failed", error="no space left")
    assert state() == ("FAILED", "no space left")
    output.end(folder, "running", error=None)
    assert state() == ("RUNNING", None)


def test_a_restarted_stage_gets_a_new_run_and_the_old_one_is_closed(begin, client):
    output = begin(done="pretrain", cut="finetune")
    output.end(output.start("done"))
    output.start("cut")
    copy(output)
    done, old = (output.entry(stage)["mlflow_run_id"] for stage in ("done", "cut"))

    output = begin(done="pretrain", cut="finetune")
    output.start("cut", 1)
    copy(output)
    statuses = [client.get_run(run).info.status for run in (done, old, output.entry("cut")["mlflow_run_id"])]
    assert statuses == ["FINISHED", "KILLED", "RUNNING"]


def test_a_wider_sweep_keeps_its_runs_and_shows_the_new_winner(begin, client):
    output = begin(tune="finetune")
    output.end(output.start("tune"))
    copy(output)
    first = output.entry("tune")["mlflow_run_id"]
    for rates, top1 in (([1, 2], 0.9), ([1, 2, 3], 0.95)):
        output = begin(tune="finetune")
        for number, rate in enumerate(rates):
            output.end(output.start("tune", number, {"lr": rate}))
        output.end("tune", metrics={"val/top1": top1})
        copy(output)
    stage, trial = run_of(client, output, "tune"), client.get_run(first)
    assert len(all_runs(client, output)) == 5
    assert (trial.info.run_name, trial.data.tags["mlflow.parentRunId"]) == ("lr=1", stage.info.run_id)
    assert stage.data.metrics == {"val/top1": 0.95, "restarts": 0}


def test_awkward_names_and_values_arrive_without_secrets(begin, client, tmp_path):
    output = begin(pretrain="pretrain")
    settings = {
        "shards": [f"s3://bucket/train-{i:04}.tar" for i in range(4096)],
        "from": "https://ann:hunter2@host/weights?token=hunter2",
        "model": {"args": {"../acc@1": None, **{f"k{i}": i for i in range(150)}}},
    }
    folder = output.start("pretrain", settings=settings)
    journal.write_segment(folder, [journal.Record(1, EPOCH, {"system/node[1]/cpu": 3, "train/loss": math.nan})])
    copy(output)
    run = run_of(client, output, folder)
    assert len(run.data.params) == 153
    assert len(run.data.params["shards"]) == 500 and run.data.params["shards"].endswith("characters)")
    assert run.data.params["from"] == "https://host/weights"
    assert run.data.metrics["system/node_1_/cpu"] == 3 and math.isnan(run.data.metrics["train/loss"])
    attached = Path(client.download_artifacts(run.info.run_id, "trial.json", str(tmp_path))).read_text()
    assert len(json.loads(attached)["settings"]["shards"]) == 4096 and "hunter2" not in attached


def test_one_damaged_journal_does_not_hold_up_the_rest(begin, client):
    output = begin(first="pretrain", second="finetune")
    first, second = output.start("first"), output.start("second")
    log_losses(first, [1])
    log_losses(second, [1])
    Path(journal.segments(second)[0]).write_text("{")
    with pytest.raises(Exception, match="is damaged"):
        copy(output)
    assert losses(client, output, first) == expected([1])


def taken_up(output, location):
    """The job of `output`, run again in another place."""
    other = Output(location, {"pretrain": "pretrain"}, output.uri, output.experiment)
    return other, other.start("pretrain")


def test_a_moved_output_keeps_its_runs_and_is_read_where_it_lies(begin, client, tmp_path):
    output = begin(pretrain="pretrain")
    folder = output.start("pretrain")
    copy(output)
    log_losses(folder, [1, 2])
    output.location = str(shutil.move(output.location, tmp_path / "elsewhere"))
    output.summary = Summary.open(output.location)
    copy(output)
    assert losses(client, output, "pretrain") == expected([1, 2])
    (tmp_path / "link").symlink_to(output.location)
    copy(taken_up(output, tmp_path / "link")[0])
    assert len(all_runs(client, output)) == 2


def test_a_copy_of_an_output_gets_runs_of_its_own(begin, client, tmp_path):
    original = begin(pretrain="pretrain")
    log_losses(original.start("pretrain"), [1, 2])
    copy(original)
    before = {run.info.run_id: run.to_dictionary() for run in all_runs(client, original)}

    other, folder = taken_up(original, shutil.copytree(original.location, tmp_path / "copy"))
    log_losses(folder, [3])
    other.end(folder)
    copy(other, note=False)  # its driver dies before summary.json has the new id
    copy(other)
    shutil.rmtree(original.location)
    other, _ = taken_up(other, other.location)
    copy(other)
    assert losses(client, other, "pretrain") == expected([1, 2, 3])
    assert {run: client.get_run(run).to_dictionary() for run in before} == before
    assert len(all_runs(client, other)) == 4


def test_an_output_from_another_machine_is_taken_for_a_copy(begin, client, tmp_path):
    output = begin(pretrain="pretrain")
    copy(output)
    client.set_tag(first := output.entry()["mlflow_run_id"], "vitrail.host", "another-machine")
    other, _ = taken_up(output, shutil.move(output.location, tmp_path / "fetched"))
    copy(other)
    assert other.entry()["mlflow_run_id"] != first


def test_restarts_and_goodput_gain_a_point_when_they_change(begin, client):
    output = begin(pretrain="pretrain")
    folder, update = output.start("pretrain"), copier(output)
    for status, restarts, goodput in (("running", 0, None), ("running", 1, 0.5), ("finished", 1, 0.75)):
        output.end(folder, status, restarts=restarts, goodput=goodput)
        update()
    copy(output)
    run = output.entry(folder)["mlflow_run_id"]
    assert [(m.step, m.value) for m in client.get_metric_history(run, "restarts")] == [(0, 0), (1, 1)]
    assert [(m.step, m.value) for m in client.get_metric_history(run, "goodput")] == [(0, 0.5), (1, 0.75)]


def test_a_run_that_the_server_creates_after_the_request_was_given_up_is_deleted(begin, client, monkeypatch):
    output = begin(pretrain="pretrain")
    log_losses(output.start("pretrain"), [1])
    update, held_up = copier(output), []

    def time_out(_, *arguments):
        held_up.append(arguments)
        raise TimeoutError

    with monkeypatch.context() as patch, pytest.raises(TimeoutError):
        patch.setattr(MlflowClient, "create_run", time_out)
        update()
    update()
    client.create_run(*held_up[0])
    output.end("pretrain")
    output.end()
    update()
    assert [run.info.status for run in all_runs(client, output)] == ["FINISHED", "FINISHED"]
    assert losses(client, output, "pretrain") == expected([1])


def test_a_deleted_run_is_made_again_and_a_deleted_experiment_is_named(begin, client):
    output = begin(pretrain="pretrain")
    log_losses(output.start("pretrain"), [1])
    copy(output)
    client.delete_run(deleted := output.entry("pretrain")["mlflow_run_id"])
    copy(output)
    assert output.entry("pretrain")["mlflow_run_id"] != deleted
    assert losses(client, output, "pretrain") == expected([1])
    client.delete_experiment(run_of(client, output).info.experiment_id)
    with pytest.raises(Exception, match=r"was deleted\. Restore it"):
        copy(output)


def test_the_jobs_own_run_has_its_headline_scores(begin, client):
    output = begin(first="pretrain", tune="finetune", near="knn", vectors="predict")
    output.end(output.start("first"), weights="w")
    output.end(output.start("tune"), weights="w", metrics={"val/top1": 0.9, "val/map": 0.8, "val/count": 9})
    output.end(output.start("near"), metrics={"val/top1": 0.7})
    output.end(output.start("vectors"))
    output.end()
    copy(output)
    by_stage = {"tune/val/top1": 0.9, "tune/val/map": 0.8, "near/val/top1": 0.7}
    assert run_of(client, output).data.metrics == by_stage | {"val/top1": 0.9, "val/map": 0.8}


def test_a_breakdown_is_attached_and_follows_a_new_score(begin, client, tmp_path):
    output = begin(tune="finetune")
    folder, update = output.start("tune"), copier(output)
    for wrong in (1, 2):
        breakdown.write(location := f"{folder}/breakdowns/val-{wrong}.json", even(3, wrong))
        output.end(folder, breakdowns={"val": location})
        update()
        files = Path(client.download_artifacts(output.entry(folder)["mlflow_run_id"], "val", str(tmp_path)))
        assert len((files / "confusions.csv").read_text().splitlines()) == 1 + wrong
        assert "Confusion matrix" in (files / "overview.html").read_text()


def test_with_keep_best_the_curve_has_every_evaluation_and_the_score_is_the_kept_one(begin, client):
    output = begin(tune="finetune")
    folder = output.start("tune", settings={"keep_best": "val/top1"})
    scores = {1: 0.5, 2: 0.9, 3: 0.7}
    journal.write_segment(folder, [journal.Record(n, EPOCH + n, {"val/top1": top1}) for n, top1 in scores.items()])
    output.end(folder, metrics={"val/top1": 0.9}, best_step=2)
    copy(output)
    run = output.entry(folder)["mlflow_run_id"]
    curve, kept = (client.get_metric_history(run, key) for key in ("curve/val/top1", "val/top1"))
    assert {point.step: point.value for point in curve} == scores
    assert [(point.step, point.value) for point in kept] == [(2, 0.9)]
