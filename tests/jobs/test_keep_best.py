"""The best evaluation's weights are the stage's, through a resume and on any number of workers."""

import dataclasses
import shutil
import tarfile
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from tests.jobs import local
from tests.jobs.samples import curve, digits_job, task_of
from tests.pipeline.archives import write_tar
from vitrail.errors import UserError
from vitrail.jobs.driver.stopping import Stopped
from vitrail.jobs.output import best_file, journal, scores
from vitrail.jobs.task import KeepBest
from vitrail.jobs.worker.best import Best
from vitrail.model.training.settings import Execution


@pytest.fixture
def peaking_job(digits, tmp_path):
    """Half its test images have a wrong label, so its scores peak early. The rate is too low to amplify rounding."""
    with tarfile.open(digits / "test/shard-000000.tar") as shard:
        members = [(member.name, shard.extractfile(member).read()) for member in shard]
    for place in range(0, len(members), 4):  # each image has two members, and its label comes first
        name, label = members[place]
        members[place] = name, str((int(label) + 5) % 10)
    write_tar(tmp_path / "wrong/0.tar", members)
    shutil.copy(digits / "test/classnames.txt", tmp_path / "wrong")
    optimizer = {"lr": 0.003, "schedule": "constant", "warmup_steps": 3}
    job = digits_job(digits, tmp_path / "whole", optimizer=optimizer, steps=22, eval_every=2)
    job["datasets"]["test"] = str(tmp_path / "wrong")
    return job


def history(stage, metric):
    return journal.history(stage["folder"])[metric]


def same_weights(first, second):
    one, other = (load_file(f"{stage['weights']}/model.safetensors") for stage in (first, second))
    return all(torch.equal(tensor, other[name]) for name, tensor in one.items())


@pytest.mark.parametrize(
    ("metric", "pick", "ema", "steps"), [("test/top1", max, None, 12), ("test/loss", min, 0.1, 22)]
)
def test_the_saved_weights_score_what_the_best_evaluation_did(
    local_run, peaking_job, tmp_path, monkeypatch, metric, pick, ema, steps
):
    monkeypatch.setattr("vitrail.jobs.worker.best._STANDARD_ERRORS", 0)  # so the last wins no near tie
    job = peaking_job
    job["stages"]["pre"] |= {"keep_best": metric, "ema": ema, "steps": steps}
    job["stages"]["again"] = {"kind": "evaluate", "from": "pre", "eval": "test"}
    stage, again = local_run(job)["stages"].values()
    seen = history(stage, metric)
    assert list(seen) == list(range(2, steps + 1, 2)) and 2 < stage["best_step"] == pick(seen, key=seen.get) < steps
    assert again["metrics"] == stage["metrics"] and stage["metrics"][metric] == pick(seen.values())

    job["output"], local_run.pause_after = str(tmp_path / "broken"), stage["best_step"] + 1
    with pytest.raises(Stopped):
        local_run(job)
    resumed = local_run(job)["stages"]["pre"]
    assert (resumed["best_step"], resumed["metrics"]) == (stage["best_step"], stage["metrics"])
    assert same_weights(stage, resumed)

    job["stages"]["pre"]["eval"] = ["test", "train"]
    reused = local_run(job)["stages"]["pre"]
    assert reused["reused"] and list(history(reused, "train/top1")) == [stage["best_step"]]


def test_patience_stops_at_the_same_step_through_a_resume_and_on_three_workers(local_run, peaking_job, tmp_path):
    job = peaking_job
    job["stages"]["pre"] |= {"keep_best": "test/top1", "patience": 2, "checkpoint_every": 1}
    stage = local_run(job)["stages"]["pre"]
    assert stage["last_step"] == stage["best_step"] + 4 == max(curve(stage["folder"])) < 22

    for pause in (stage["last_step"] - 1, stage["last_step"]):
        job["output"], local_run.pause_after = str(tmp_path / str(pause)), pause
        with pytest.raises(Stopped):
            local_run(job)
        resumed = local_run(job)["stages"]["pre"]
        assert resumed["last_step"] == stage["last_step"] and same_weights(stage, resumed)

    del job["stages"]["pre"]["checkpoint_every"]
    task = dataclasses.replace(task_of(job, tmp_path / "three"), execution=Execution(parallel="fsdp"))
    local.together(3, run, task)
    assert best_file.read(task.folder) == {key: stage[key] for key in ("best_step", "last_step")}
    assert scores.stored(task)[0] == pytest.approx(stage["metrics"], abs=1e-3)


def run(world, task):
    local.run(task, world)


@pytest.mark.parametrize(
    ("samples", "last", "patience", "kept"),
    [
        (68, (60 / 68, 0.31), None, 50),  # two images behind, with a far lower loss
        (68, (60 / 68, 0.31), 2, 50),
        (68, (60 / 68, 1.6), None, 10),
        (68, (45 / 68, 0.31), None, 10),
        (6800, (60 / 68, 0.31), None, 10),
        (68, (float("nan"), 0.31), None, 10),
    ],
)
def test_noise_cannot_prefer_an_early_step_with_a_higher_loss(samples, last, patience, kept):
    settings = KeepBest("val/top1", 1, patience, 90 if patience else 50, samples)
    context = SimpleNamespace(world=SimpleNamespace(broadcast=lambda value: value))
    live, counters = torch.zeros(1), {}
    for step, (top1, loss) in {10: (62 / 68, 1.55), 30: (61 / 68, 0.5), 50: last}.items():
        best = Best(settings, lambda: {"weight": live}, context)  # as after a restart
        best.resume(counters)
        live.fill_(step)
        best.consider(step, {"val/top1": top1, "val/loss": loss})
        counters = best.counters()
    assert best.step == kept and best.is_out_of_patience == bool(patience)
    assert kept != 50 or best.state()["best.weight"].item() == 50


def test_the_evaluation_that_picks_the_weights_is_part_of_the_identity(local_run, digits, tmp_path):
    job = digits_job(digits, tmp_path, steps=20, keep_best="test/top1")
    assert list(history(local_run(job)["stages"]["pre"], "test/top1")) == list(range(2, 21, 2))
    for change in ("stages.pre.eval_every=5", "datasets.test.limit=50"):
        assert not local_run(job, change)["stages"]["pre"]["reused"]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_best": "test/top-1"}, "no metric `test/top-1`. Did you mean `test/top1`"),
        ({"keep_best": "test/top1", "eval": []}, "List a dataset under `eval`"),
        ({"patience": 3}, "`patience` needs `keep_best`"),
    ],
)
def test_a_mistake_is_named(digits, tmp_path, settings, message):
    with pytest.raises(UserError, match=message):
        task_of(digits_job(digits, tmp_path, **settings), tmp_path)


def test_select_without_a_sweep_is_refused(digits, tmp_path):
    with pytest.raises(UserError, match=r"there is no sweep.*`keep_best: test/top1`"):
        task_of(digits_job(digits, tmp_path, select="test/top1"), tmp_path)
