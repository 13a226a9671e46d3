"""A stored score is reused until something that it shows or depends on has changed."""

import dataclasses
import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from tests.jobs.samples import digits_job, trial_of
from tests.jobs.test_seen import FIT, PROBE, folder, images, job  # noqa: F401
from tests.pipeline.archives import write_tar
from vitrail.jobs.output import breakdown
from vitrail.jobs.worker import feature_store
from vitrail.pipeline.decoding.crop import Crop


def quoted(stage):
    """The names in a stage's most confident mistakes and in its predictions."""
    names = {mistake.name for mistake in breakdown.read(stage["breakdowns"]["val"]).mistakes}
    for location in stage.get("predictions", {}).values():
        names |= set(pq.read_table(location)["key"].to_pylist())
    return names


@pytest.mark.parametrize("predictions", [False, True])
@pytest.mark.parametrize("has_record", [True, False], ids=["recorded", "unrecorded"])
def test_renamed_images_are_scored_again_and_nothing_is_trained_again(local_run, predictions, has_record):
    def run(prefix):
        files = images(range(40, 52)).items()
        members = [
            (f"{prefix}{n}.{k}", v) for n, (_, png) in enumerate(files) for k, v in (("cls", str(n % 3)), ("png", png))
        ]
        write_tar(Path("shards/0.tar").absolute(), members)
        given = job(fit=FIT | {"eval": "val", "predictions": predictions})
        given["datasets"]["val"] = "shards"
        return local_run(given)["stages"]["fit"]

    before = run("old")
    for file in () if has_record else Path(before["folder"], "scores").iterdir():
        file.write_text(json.dumps({"format": 1, "metrics": json.loads(file.read_text())["metrics"]}))
    assert run("old")["metrics"] == before["metrics"] and not local_run.tasks
    after = run("new")
    assert {name[:3] for name in quoted(after)} == {"new"} and after["metrics"] == before["metrics"]
    assert [task.training for task in local_run.tasks] == [None]


def test_predictions_follow_the_weights_class_names_and_come_back_when_deleted(local_run):
    weights = local_run(job(fit=FIT))["stages"]["fit"]["weights"]
    given = job(
        guess={"kind": "predict", "from": weights, "data": "clean"},
        score={"kind": "evaluate", "from": weights, "eval": "clean", "predictions": True},
    )

    def names():
        stages = local_run(given)["stages"].values()
        return [set(pq.read_table(each["predictions"]["clean"])["prediction_name"].to_pylist()) for each in stages]

    assert all(found <= set("abc") for found in names())
    card = json.loads(Path(weights, "model.json").read_text())
    del card["checksum"]
    Path(weights, "model.json").write_text(json.dumps(card | {"class_names": list("ABC")}))
    assert all(found <= set("ABC") for found in names())
    Path("out/stages/score/1/predictions/clean.parquet").unlink()
    assert all(names()) and len(local_run.tasks) == 1


def test_stored_features_follow_the_bit_depth():
    task = trial_of(job(near=PROBE | {"kind": "knn"}), "near").task
    datasets = (dataclasses.replace(task.scorings[0].support, bit_depth=bits) for bits in (None, 12))
    assert len({feature_store.key_of(task, dataset, Crop("squash"), "cpu") for dataset in datasets}) == 2


def test_trained_weights_carry_the_bit_depth_of_their_images(digits, tmp_path):
    job = digits_job(digits, tmp_path)
    assert trial_of(job).task.card.bit_depth is None
    job["datasets"]["train"] = {"shards": job["datasets"]["train"], "bit_depth": 12}
    assert trial_of(job).task.card.bit_depth == 12
