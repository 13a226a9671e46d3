"""The `curate` stage, and stages that serve as datasets."""

import dataclasses
import json
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch

from tests import drawings
from tests.copies import copy_of
from tests.jobs import local
from tests.jobs.executor import LocalRun
from tests.jobs.samples import TINY, digits_job, finetune, save, task_of, trial_of
from tests.model import pairs
from vitrail.errors import UserError
from vitrail.jobs.commands import job as commands
from vitrail.jobs.report.page import write_report
from vitrail.jobs.task import Paused
from vitrail.jobs.worker.curation import search
from vitrail.pipeline.pack.writer import write_shards

CHANGED = range(100, 130)


@pytest.fixture(scope="module")
def assets(tmp_path_factory, drawn):
    """Weights, and a collection: 400 drawings, 40 copies of them, 20 copies of `val`'s, 30 wrong labels, a bad file."""
    folder, random = tmp_path_factory.mktemp("curate"), np.random.default_rng(5)
    stage = {"model": TINY | {"name": "ViT-Ti/8"}, "resolution": 32, "steps": 300, "optimizer": {"lr": 3e-3}}
    shutil.copytree(
        LocalRun()(digits_job(drawn, folder / "out", **stage))["stages"]["pre"]["weights"], folder / "weights"
    )
    originals = [drawings.jpeg(number % 10, random) for number in range(440)]
    web = [(f"o{n}", originals[n], "jpg", (n + 5 * (n in CHANGED)) % 10) for n in range(400)]
    web += [(f"copy{n}", copy_of(originals[n], n)[1], "jpg", n % 10) for n in range(40)]
    web += [(f"leak{n}", copy_of(originals[n], n)[1], "jpg", n % 10) for n in range(400, 420)]
    write_shards(
        [("bad", b"\xff\xd8 cut", "jpg", 0), *web[::-1]], str(folder / "web"), drawings.CLASSES, shard_samples=200
    )
    write_shards(
        [(f"v{n}", originals[n], "jpg", n % 10) for n in range(400, 440)], str(folder / "val"), drawings.CLASSES
    )
    return folder


@pytest.fixture
def job(assets, tmp_path):
    def make(later=None, **keys):
        clean = {"kind": "curate", "from": str(assets / "weights"), "data": "web", "against": ["val"]} | keys
        datasets = {name: str(assets / name) for name in ("web", "val")}
        stages = {"clean": clean} | ({"tune": later} if later else {})
        return {"name": "job", "output": str(tmp_path / "out"), "datasets": datasets, "stages": stages}

    return make


@pytest.fixture
def tune(assets):
    return finetune(str(assets / "weights"), train="clean", eval=["val"], resolution=32, steps=None, epochs=1)


def rows_of(summary, stage="clean"):
    [location] = summary["stages"][stage]["predictions"].values()
    return {row["key"]: row for row in pq.read_table(location).to_pylist()}


def keys_of(dataset):
    return {key for ids in dataset.chunks() for key in dataset.index.keys(ids)}


def test_copies_and_leaks_are_left_out_and_later_stages_train_on_the_rest(local_run, job, tune, assets):
    before = {path: path.read_bytes() for path in (assets / "web").glob("*.tar")}
    summary = local_run(job(tune))
    rows, metrics = rows_of(summary), summary["stages"]["clean"]["metrics"]
    twins = {key: (row["reason"], row["duplicate_of"]) for key, row in rows.items() if not row["keep"]}
    planted = {f"copy{n}": ("duplicate", f"o{n}") for n in range(40)} | {
        f"leak{n}": ("leak", f"v{n}") for n in range(400, 420)
    }
    assert twins.pop("bad") == ("undecodable", None) and twins.items() <= planted.items() and len(twins) >= 57
    assert (metrics["web/count"], metrics["web/kept"]) == (461, 460 - len(twins))
    assert metrics["web/duplicates"] + metrics["web/leaks"] == len(twins)
    kept = {key for key, row in rows.items() if row["keep"]}
    assert keys_of(local_run.tasks[1].training.sampler.datasets[0]) == kept
    assert summary["stages"]["tune"]["steps"] == -(-len(kept) // 32)
    assert before == {path: path.read_bytes() for path in before}

    listed = job(tune | {"train": "listed"})
    listed["datasets"]["listed"] = {
        "shards": str(assets / "web"),
        "only": summary["stages"]["clean"]["predictions"]["web"],
    }
    assert keys_of(trial_of(listed, "tune").task.training.sampler.datasets[0]) == kept
    assert all(stage["reused"] for stage in local_run(job(tune))["stages"].values())
    page = Path(write_report([listed["output"]])[0]).read_text()
    assert all(
        words in page for words in ("largest groups of copies", "beside its twin", "most doubtful", "are spread")
    )


def test_other_rules_reuse_the_embeddings(local_run, job, caplog):
    caplog.set_level("INFO")
    reported = rows_of(local_run(job(duplicates=False, against=[])))
    assert sum(not row["keep"] for row in reported.values()) == 1
    doubtful = sorted((row["label_score"], key) for key, row in reported.items() if key != "bad")[: len(CHANGED)]
    assert len({key for _, key in doubtful} & {f"o{n}" for n in CHANGED}) >= 24

    rows = rows_of(local_run(job(duplicates=False, against=[], wrong_labels="drop", balance=100)))
    assert "Reusing every part of web" in caplog.text
    assert all((row["reason"] == "label") == (key != "bad" and row["label_score"] < 0.5) for key, row in rows.items())
    kept, left = (
        np.bincount([row["cluster"] for row in rows.values() if row["reason"] in reasons], minlength=99)
        for reasons in ([None], [None, "surplus"])
    )
    assert kept.sum() == 100 and kept[kept < left].min() >= kept.max() - 1


def test_a_cosine_leaves_no_two_images_above_it(local_run, job, assets):
    embed = {"kind": "predict", "from": str(assets / "weights"), "data": "clean", "embeddings": True}
    summary = local_run(job(embed, duplicates=0.98, against=[]))
    vectors = torch.nn.functional.normalize(
        torch.tensor([row["embedding"] for row in rows_of(summary, "tune").values()])
    )
    rows = rows_of(summary)
    assert 20 < len(vectors) < 440 and (vectors @ vectors.T).triu(1).max() < 0.981
    assert all(rows[row["duplicate_of"]]["keep"] for row in rows.values() if row["reason"] == "duplicate")


def test_caption_match_keeps_the_share_that_predict_scores_highest(local_run, job, tmp_path):
    pairs.save(pairs.siglip, tmp_path / "siglip")
    pairs.write_captioned(tmp_path / "pairs", 60, empty=[7])
    weights = {"from": str(tmp_path / "siglip")}
    align = {"kind": "finetune", "objective": "siglip", "train": "clean", "steps": 1, "batch_size": 4} | weights
    captioned = job(align, against=[], caption_match=0.3, **weights) | {"datasets": {"web": str(tmp_path / "pairs")}}
    captioned["stages"]["all"] = {"kind": "predict", "data": "web"} | weights
    summary = local_run(captioned)
    scores = {key: row["similarity"] for key, row in rows_of(summary, "all").items() if row["similarity"] is not None}
    assert {key for key, row in rows_of(summary).items() if row["keep"]} == set(sorted(scores, key=scores.get)[-18:])
    assert summary["stages"]["tune"]["status"] == "finished"


def perform(world, task, pause_after=None):
    """Run with buckets small enough that this collection is shuffled. A pause comes at that many checks for one."""
    search.bucket_count = lambda rows: 6
    checks = iter(range(10**6))
    local.Reporter.pause_wanted = lambda _: next(checks) == pause_after
    try:
        local.run(task, world, exchange_seconds=0)
    except Paused:
        return False
    return True


def perform_in_fits(world, task):
    return next(pauses for pauses in range(99) if perform(world, task, pause_after=3))


def test_one_worker_and_three_that_are_stopped_again_and_again_give_one_table(job, tmp_path):
    task = task_of(job(balance=200, wrong_labels="drop"), tmp_path / "one", "clean")
    stopped = dataclasses.replace(task, folder=str(tmp_path / "three"))
    assert local.together(1, perform, task) and local.together(3, perform_in_fits, stopped) > 2
    one, three = (pq.read_table(each.predictions["web"]) for each in (task, stopped))
    assert one.equals(three) and one["reason"].to_pylist().count("duplicate") >= 36
    assert not (tmp_path / "three/shuffle").exists() or not any((tmp_path / "three/shuffle").iterdir())


def test_plan_and_peek_say_what_is_not_known_until_the_stage_has_run(local_run, job, tune, tmp_path, capsys):
    file = save(job(tune), tmp_path / "job.yaml")
    commands.plan(file)
    assert "tune: its images are not known until clean has run" in capsys.readouterr().out
    with pytest.raises(UserError, match="not known until clean has run"):
        commands.peek(file)
    commands.peek(file, png=tmp_path / "example.png")
    [said] = capsys.readouterr().out.splitlines()  # and no sample is listed
    assert "shows an example batch" in said and (tmp_path / "example.png").exists()
    steps = local_run(file)["stages"]["tune"]["steps"]
    commands.plan(file, as_json=True)
    planned = json.loads(capsys.readouterr().out)["stages"]["tune"]
    assert (planned["awaits"], planned["steps"], planned["action"]) == ([], steps, "reuse")
    commands.peek(file)
    assert len(capsys.readouterr().out.splitlines()) == 32


def test_each_trial_of_a_sweep_is_a_dataset_of_its_own(local_run, job, tune):
    trials = local_run(job(tune, sweep={"balance": [64, 128]}))["stages"]["tune"]["trials"]
    assert [(trial["label"], trial["steps"]) for trial in trials] == [("clean.balance=64", 2), ("clean.balance=128", 4)]


def test_a_predict_stage_labels_the_images_that_it_is_sure_of(local_run, job, tune, assets, drawn):
    labelling = job(tune | {"train": ["train", "clean"]})
    labelling["datasets"] |= {"web": {"shards": str(assets / "web"), "label": "none"}, "train": str(drawn / "train")}
    labelling["stages"]["clean"] = {"kind": "predict", "from": str(assets / "weights"), "data": "web"}
    for confidence in (0.4, 0.3):
        summary = local_run(labelling, f"stages.clean.confidence={confidence}")
        rows = [row for row in rows_of(summary).values() if not row["error"]]
        sure = {row["key"]: row["prediction"] for row in rows if row["top5_probabilities"][0] >= confidence}
        made = local_run.tasks[-1].training.sampler.datasets[1]
        ids = made.ids(np.arange(made.samples))
        assert dict(zip(made.index.keys(ids), made.labels(ids)[:, 0].tolist(), strict=True)) == sure
        assert 0 < len(sure) < len(rows) and summary["stages"]["clean"]["reused"] == (confidence == 0.3)
    with pytest.raises(UserError, match="sure of no image of web"):
        local_run(labelling, "stages.clean.confidence=1")


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"against": ["web"]}, "lists `web` itself"),
        ({"duplicates": 95}, "a cosine between 0 and 1"),
        ({"caption_match": 0.3}, "needs captions in web, and image-text weights"),
        ({"data": "clean"}, "comes before this one"),
        ({"data": ["web", "val"]}, "stages.clean.data"),
    ],
)
def test_what_cannot_work_is_refused(job, keys, message):
    with pytest.raises(UserError, match=message):
        trial_of(job(**keys), "clean")
