"""What a job says while it runs, and as it ends."""

import contextlib
import functools
import json
import logging
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest
from PIL import Image

from tests.jobs.samples import curve, digits_job, save
from tests.jobs.test_submission import submitted
from vitrail.errors import UserError
from vitrail.jobs.commands.job import peek
from vitrail.jobs.commands.results import print_results
from vitrail.jobs.driver import progress
from vitrail.jobs.driver.runner import run_job
from vitrail.jobs.output import journal, mlflow_store, wording
from vitrail.jobs.output.summary import pending
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.submission.progress import describe
from vitrail.model.evaluation.metrics import average_precision


def test_the_log_has_each_score_and_no_stale_loss(local_run, digits, tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(progress, "LINE_SECONDS", -1)
    caplog.set_level(logging.INFO, "vitrail")
    stage = local_run(digits_job(digits, tmp_path, steps=7, log_every=3, eval_every=2))["stages"]["pre"]
    logged = journal.history(stage["folder"])
    losses = {int(step): float(loss) for step, loss in re.findall(r"step (\d)/7, loss ([\d.]+)", caplog.text)}
    assert losses == pytest.approx(curve(stage["folder"]), abs=1e-4) and list(losses) == [3, 6, 7]
    assert re.search(r"pre: step 4/7, epoch 0.09/0.16, lr [\d.]+, [\d,.]+ images/s, 0:\d\d:\d\d left", caplog.text)
    for step in (2, 4, 6):
        top1, balanced = (logged[f"test/{name}"][step] for name in ("top1", "balanced_top1"))
        assert f"pre: at step {step}, test top-1 {top1:.1%}, balanced top-1 {balanced:.1%}" in caplog.text
    assert re.search(r"WARNING.* pre: \d of the 10 classes in test (is|are) never predicted: '\d'", caplog.text)


def test_the_status_of_a_submitted_job_has_its_latest_scores(local_run, digits, tmp_path, monkeypatch):
    displays, statuses, enter = [], [], progress.ProgressDisplay.__enter__
    monkeypatch.setattr(progress.ProgressDisplay, "__enter__", lambda self: displays.append(self) or enter(self))
    monkeypatch.setattr(progress, "STATUS_SECONDS", -1)
    local_run.after_step[5] = lambda: displays[0].tick(dict)
    job = load_job(digits_job(digits, tmp_path, steps=6, log_every=3, eval_every=4))
    run_job(job, on_status=statuses.append, executor=local_run, tracked=False)
    summary = next(each for each in statuses if each["stages"]["pre"].get("progress", {}).get("step") == 5)
    row = describe(submitted("running"), json.loads(json.dumps({"summary": summary})), 1060).splitlines()[-1]
    assert re.search(r"5/6 +0.1/0.1 +0.00\d+ .* loss [\d.]+ at step 3, test/top1 [\d.]+%, test/balanced_top1 \d", row)


def test_the_end_says_where_things_are_and_what_to_do_next(capsys, monkeypatch):
    cards = {"/w2/model.json": {"architecture": {"classes": 3}}}
    monkeypatch.setattr("vitrail.jobs.commands.results.read_card", cards.get)

    def finished(stage, number, **fields):
        folder = f"/my runs/stages/{stage}/{number}"
        return pending(status="finished", folder=folder) | fields

    scores = {"val/top1": 0.645, "val/balanced_top1": 0.312, "val/top5": 1, "val/macro_f1": 0.3}
    trials = [finished("tune", n, label=f"lr={n}", weights=f"/w{n}", metrics=scores, best_step=9) for n in (1, 2)]
    trials[1]["registered"] = "birds/3"
    stages = {
        "tune": pending(kind="finetune", trials=trials, selected="lr=2", weights="/w2", metrics=scores),
        "near": finished("near", 1, kind="knn", metrics={"val/top1": 0.5}),
        "vectors": finished("vectors", 1, kind="predict", predictions={"web": "s3://key:secret@bucket/web"}),
    }
    stages["vectors"]["metrics"] = {"web/count": 1200, "web/undecodable": 3}
    print_results({"stages": stages})
    table, places, commands = (part.splitlines() for part in capsys.readouterr().out.split("\n\n"))
    assert " ".join(table[3].split()).startswith(
        "tune (lr=2) finished, selected, best at step 9 val top-1 64.5%, balanced top-1 31.2%"
    )
    assert table[-1].rstrip().endswith("1,200 images, 3 undecodable")
    assert places == [
        "Weights of tune (lr=2): /w2",
        "Registered tune (lr=2) in MLflow as models:/birds/3",
        "Predictions of vectors for web: s3://bucket/web",
    ]
    assert [shlex.split(line)[1:3] for line in commands[1:]] == [
        *(["report", "/my runs"], ["predict", "/my runs"], ["export", "/my runs"])
    ]
    cards["/w2/model.json"] = {"architecture": {"classes": 0}, "text": {"config": {}}}
    print_results({"stages": stages})
    assert "IMAGE... --classes cat,dog" in capsys.readouterr().out


def test_the_link_to_mlflow():
    def link(uri):
        return wording.mlflow_link({"mlflow_run_id": "ab", "mlflow_experiment_id": "7", "tracking": {"uri": uri}})

    assert link("https://mlflow.test/") == "MLflow: https://mlflow.test/#/experiments/7/runs/ab"
    assert "http://127.0.0.1:5000/#/experiments/7/runs/ab" in link(
        mlflow_store.sqlite_uri(mlflow_store.embedded_file())
    )
    assert link("sqlite:////runs.db") == "MLflow: run ab in sqlite:////runs.db"


def test_scores_of_the_first_release_gain_a_metric_only_when_it_is_asked_for(local_run, tmp_path):
    job = Path(shutil.copytree(Path(__file__).parents[1] / "stored/1", tmp_path / "sample"), "job.yaml")
    as_stored = ["optimizer.weight_decay=0", "optimizer.layer_decay=1", "augment.crop_area=[0.05,1]"]
    run = functools.partial(local_run, job, *(f"stages.finetune.{key}" for key in as_stored))
    summary = run()
    before = summary["stages"]["pretrain"]["metrics"]
    assert "noise/balanced_top1" not in before
    summary = run("stages.pretrain.sweep={log_every: [1]}", "stages.pretrain.select=noise/macro_f1")
    after = summary["stages"]["pretrain"]["metrics"]
    assert [task.training for task in local_run.tasks] == [None] and "noise/macro_f1" in after
    assert {name: after[name] for name in before} == pytest.approx(before)


def test_map_is_selectable_only_where_given_and_the_same_from_a_second_pass(local_run, digits, tmp_path, monkeypatch):
    job = digits_job(digits, tmp_path, steps=1, sweep={"seed": [0]}, select="test/map", head_bias=0)
    with pytest.raises(UserError, match="has no metric `test/map`"):
        local_run(job)
    stage = local_run(job, "stages.pre.loss=sigmoid")["stages"]["pre"]
    shutil.rmtree(f"{stage['trials'][0]['folder']}/scores")
    monkeypatch.setattr(average_precision, "MOST_KEPT", 0)
    again = local_run(job, "stages.pre.loss=sigmoid")["stages"]["pre"]
    assert len(local_run.tasks) == 1 and 0 < again["metrics"]["test/map"] == stage["metrics"]["test/map"] < 1


def test_peek_writes_its_picture_though_nothing_reads_its_lines(digits, tmp_path):
    job = save(digits_job(digits, tmp_path, batch_size=4), tmp_path / "job.yaml")
    reading, writing = os.pipe()
    os.close(reading)
    with pytest.raises(BrokenPipeError), open(writing, "w", buffering=1) as pipe, contextlib.redirect_stdout(pipe):
        peek(job, png=tmp_path / "batch.png")
    assert Image.open(tmp_path / "batch.png").size == (204, 236)
