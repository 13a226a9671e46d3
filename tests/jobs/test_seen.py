"""Scores leave out the images that were trained on, and those that a probe was fitted to."""

import dataclasses
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn.model_selection import LeaveOneOut, cross_val_score
from sklearn.neighbors import KNeighborsClassifier

import vitrail.model
from tests.jobs import local
from tests.jobs.samples import MAE, TINY, trial_of
from tests.pipeline.archives import picture, tree
from vitrail.errors import UserError
from vitrail.jobs.output import scores
from vitrail.model.evaluation import fewshot
from vitrail.model.weights.card import Card
from vitrail.model.weights.store import save_weights
from vitrail.pipeline.sampling.support import support_sets

FIT = {"kind": "pretrain", "model": TINY, "resolution": 8, "train": "train", "steps": 3, "batch_size": 8}
PROBE = {"from": "./weights", "train": "train", "eval": ["val"]}


def images(numbers):
    """Noise, in three classes."""
    return {f"{'abc'[n % 3]}/{n}.png": picture(n, (8, 8)) for n in numbers}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """`val` is `clean` with copies of 9 of the 30 images of `train`."""
    monkeypatch.chdir(tmp_path)
    for name, numbers in {"train": range(30), "val": range(21, 51), "clean": range(30, 51)}.items():
        tree(tmp_path / name, images(numbers))
    torch.manual_seed(0)
    network = vitrail.model.create("ViT-Ti/4", resolution=8, classes=0, width=16, depth=1, heads=1, mlp=16, pool="mean")
    save_weights(str(tmp_path / "weights"), Card(network.architecture), network.state_dict())
    return tmp_path


def job(val=None, **stages):
    datasets = {name: {"images": name} for name in ("train", "val", "clean")}
    datasets["val"] |= val or {}
    return {"name": "job", "output": "out", "datasets": datasets, "stages": stages}


def of(stage, dataset):
    return {key.partition("/")[2]: value for key, value in stage["metrics"].items() if key.startswith(f"{dataset}/")}


def run_on(world, task):
    local.run(task, world)


def test_every_kind_of_score_is_that_of_the_unseen_images(local_run, caplog):
    both = {"eval": ["val", "clean"]}
    stages = local_run(
        job(
            fit=FIT | both | {"predictions": True, "probes": {"near": {"train": "train", "k": 3} | both}},
            again={"kind": "evaluate", "from": "fit"} | both,
            near=PROBE | both | {"kind": "knn", "k": 3},
            few=PROBE | both | {"kind": "fewshot", "shots": [5]},
        )
    )["stages"]
    for stage in stages.values():
        assert of(stage, "clean")["seen"] == 0
        assert of(stage, "val") == pytest.approx(of(stage, "clean") | {"seen": 9})
    assert of(stages["fit"], "val")["count"] == 21
    assert set(pq.read_table(stages["fit"]["predictions"]["val"])["file"].to_pylist()) == set(images(range(30, 51)))
    assert caplog.text.count("9 of the 30 images of val are left out") == 1


def test_the_score_is_the_same_on_any_number_of_workers(local_run, folder):
    near = {"near": {"train": "train", "k": 3, "eval": ["train", "val"]}}
    metrics = local_run(job(fit=FIT | {"eval": ["val"], "probes": near}))["stages"]["fit"]["metrics"]
    task = dataclasses.replace(local_run.tasks[0], folder=str(folder / "three"))
    local.together(3, run_on, task)
    assert scores.stored(task)[0] == pytest.approx(metrics, abs=1e-4)


def test_keep_seen_gives_the_full_count_and_each_score_is_stored_apart(local_run):
    def scored(**val):
        found = of(local_run(job(val, fit=FIT | {"eval": ["val", "train"]}))["stages"]["fit"], "val")
        return found["count"], found["seen"], found.get("seen_scored"), len(local_run.tasks)

    assert scored() == (21, 9, None, 1)
    assert scored(keep_seen=True) == (30, 9, 9, 1) and not local_run.tasks[0].training
    assert scored() == (21, 9, None, 0)


def seen_by(stage, **stages):
    return {name: dict(each) for s in trial_of(job(**stages), stage).task.scorings for name, each in s.seen.items()}


def test_ancestors_count_only_if_they_learnt_labels():
    tune = {"kind": "finetune", "from": "first", "train": "train", "eval": ["clean"], "steps": 1}
    assert seen_by("tune", first=FIT | {"train": "val", "objective": MAE}, tune=tune) == {"clean": {"clean/seen": 0}}
    tune |= {"train": "clean", "eval": ["val"]}
    with pytest.raises(UserError, match=r"stages\.tune: Every image of val .* clean and train .*`keep_seen: true`"):
        seen_by("tune", first=FIT, tune=tune)
    student = FIT | {"train": "clean", "objective": {"name": "distill", "teacher": "first"}, "eval": ["val"]}
    assert seen_by("student", first=FIT, student=student) == {"val": {"val/seen": 9}}


def test_only_the_training_set_is_scored_under_its_own_name():
    assert seen_by("fit", fit=FIT | {"train": "val", "eval": "val"}) == {"val": {"val/seen": 30, "val/seen_scored": 30}}
    mix = FIT | {"train": ["train", "val"]}
    assert seen_by("fit", fit=mix | {"eval": "train"})["train"]["train/seen_scored"] == 30
    for stages in (
        {"last": mix | {"eval": "val"}},
        {"fit": mix, "last": {"kind": "evaluate", "from": "fit", "eval": "val"}},
    ):
        with pytest.raises(UserError, match="Every image of val is trained on"):
            seen_by("last", **stages)


def test_a_probe_with_a_support_set_of_its_own_has_its_own_count():
    probes = {"near": {"train": "train", "eval": "val", "k": 1}}
    keys = {"train": "train", "eval": "val", "probes": probes}
    given = job(fit=FIT | keys | {"train": "other"})
    given["datasets"]["other"] = {"images": "train", "limit": 1, "slice_by": "content"}
    head, probe = (scoring.seen["val"] for scoring in trial_of(given, "fit").task.scorings)
    assert head["val/seen"] <= 1 and probe == {"val/probe_knn_top1_seen": 9}


def features_of(files):
    """Return their features under `weights`, and their labels."""
    files = list(map(Path, files))
    pixels = torch.tensor(np.stack([Image.open(file) for file in files])).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        features = vitrail.model.load("weights").eval().features(pixels).numpy()
    return features, np.array(["abc".index(file.parent.name) for file in files])


def test_no_image_votes_for_itself_or_for_its_copy(local_run, folder):
    files = sorted((folder / "train").glob("*/*"))
    expected = cross_val_score(KNeighborsClassifier(1, metric="cosine"), *features_of(files), cv=LeaveOneOut()).mean()
    near = job(near=PROBE | {"kind": "knn", "k": 1, "eval": "train"})
    assert of(local_run(near)["stages"]["near"], "train") == {"top1": pytest.approx(expected), "seen": 0}
    for file in files:
        shutil.copy(file, file.with_stem(f"{file.stem} (1)"))
    assert of(local_run(near)["stages"]["near"], "train")["top1"] == pytest.approx(expected) and expected < 0.6


def test_few_shot_never_scores_the_images_that_it_drew(local_run):
    few = PROBE | {"kind": "fewshot", "eval": "train", "shots": [2, 8], "repeats": 1}
    found = of(local_run(job(few=few))["stages"]["few"], "train")
    train = local_run.tasks[0].scorings[0].support
    features, labels = features_of(f"train/{file}" for file in train.index.names(range(30))["file"].to_pylist())
    for shots in (2, 8):
        drawn = support_sets(train, shots, 1, seed=0).ravel()
        others = np.setdiff1d(range(30), drawn)
        ridge = fewshot.fit(features[drawn], labels[drawn], 3)
        assert found[f"{shots}shot"] == ridge.accuracy(features[others], labels[others, None])
    assert found["8shot"] != ridge.accuracy(features, labels[:, None])


def test_there_is_no_score_for_shots_that_do_not_exist():
    few = PROBE | {"kind": "fewshot"}
    assert trial_of(job(few=few), "few").task.scorings[0].shots == (1, 5, 10)
    assert trial_of(job(few=few | {"eval": "train"}), "few").task.scorings[0].shots == (1, 5)
    with pytest.raises(UserError, match=r"no 25-shot score: train has 10 images of the class 'a'\. Keep `shots` to 10"):
        trial_of(job(few=few | {"shots": [5, 25]}), "few")


def damage(folder, names):
    for name in names:
        (folder / name).write_bytes((folder / name).read_bytes()[:70] + name.encode())


def test_a_drawn_image_that_does_not_decode_gives_way_to_the_next(local_run, folder):
    damage(folder / "train", ["a/0.png"])
    few = PROBE | {"kind": "fewshot", "shots": 9}
    assert 0 <= of(local_run(job(few=few))["stages"]["few"], "val")["9shot"] <= 1
    with pytest.raises(UserError, match="no 10-shot score: too few images of the class 'a' in train decode"):
        local_run(job(few=few | {"shots": 10}))
    damage(folder / "train", ["b/1.png"])
    with pytest.raises(UserError, match="2 of the 30 images of train would not decode"):
        local_run(job(few=few))


@pytest.mark.parametrize("stage", [FIT, PROBE | {"kind": "knn"}, PROBE | {"kind": "fewshot"}])
def test_a_score_that_lost_over_a_twentieth_of_its_images_is_refused(local_run, folder, stage):
    stage = stage | {"eval": "clean"}
    damage(folder / "clean", ["a/30.png"])
    local_run(job(only=stage))
    damage(folder / "clean", ["b/31.png"])
    with pytest.raises(UserError, match=r"2 of the 21 images of clean would not decode.*`max_bad_samples: 2`"):
        local_run(job(only=stage))
    assert local_run(job(only=stage | {"max_bad_samples": 2}))["status"] == "finished"
    with pytest.raises(UserError, match="2 of the 21 images"):
        local_run(job(only=stage))


def test_a_score_that_lost_a_class_is_refused(local_run, folder):
    tree(folder / "few", images([n for n in range(100, 145) if n % 3 or n == 102]))
    damage(folder / "few", ["a/102.png"])
    with pytest.raises(UserError, match="No image of the class 'a' in val decodes"):
        local_run(job({"images": "few"}, fit=FIT | {"eval": "val"}))


def test_few_shot_on_images_that_all_fail_to_decode_is_refused(local_run, folder):
    damage(folder / "clean", images(range(30, 51)))
    with pytest.raises(UserError, match="clean has no sample with a label and an image that decodes"):
        local_run(job(few=PROBE | {"kind": "fewshot", "eval": "clean", "max_bad_samples": 100}))
