"""The `predict` stage gives each image one row, on any number of workers and through a stop."""

import dataclasses
import io
import shutil
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import vitrail.model
from tests.jobs import local
from tests.jobs.executor import LocalRun
from tests.jobs.samples import digits_job, task_of
from vitrail.errors import UserError
from vitrail.jobs.driver.stopping import Stopped
from vitrail.model.training.settings import Execution

BROKEN = [f"{i:03}.png" for i in range(5, 300, 20)]  # more than training would allow


@pytest.fixture(scope="module")
def trained(digits, tmp_path_factory):
    job = digits_job(digits, tmp_path_factory.mktemp("trained"), predictions=True, steps=30)
    return LocalRun()(job)["stages"]["pre"]


@pytest.fixture(scope="module")
def loose(tmp_path_factory):
    """300 images with no labels, and their pixels."""
    folder = tmp_path_factory.mktemp("loose")
    pixels = np.random.default_rng(0).integers(0, 256, (300, 8, 8, 3), np.uint8)
    for i, image in enumerate(pixels):
        Image.fromarray(image).save(png := io.BytesIO(), "PNG")
        (folder / f"{i:03}.png").write_bytes(png.getvalue()[: 60 if f"{i:03}.png" in BROKEN else None])
    return folder, pixels


@pytest.fixture
def job(trained, loose, digits, tmp_path):
    datasets = {"loose": {"images": str(loose[0]), "label": "none"}, "test": str(digits / "test")}
    stage = {"kind": "predict", "from": trained["weights"], "data": ["loose", "test"], "embeddings": True}
    return {"name": "job", "output": str(tmp_path / "out"), "datasets": datasets, "stages": {"vectors": stage}}


def test_rows_hold_the_networks_features_and_guesses_or_say_what_is_wrong(local_run, job, trained, loose):
    stage = local_run(job)["stages"]["vectors"]
    assert stage["metrics"] == {"loose/count": 300, "loose/undecodable": 15, "test/count": 397, "test/undecodable": 0}
    table = pq.read_table(stage["predictions"]["loose"]).sort_by("file")
    rows, network = table.to_pylist(), vitrail.model.load(trained["weights"]).eval()
    assert [row["file"] for row in rows] == [f"{i:03}.png" for i in range(300)]
    assert [row["file"] for row in rows if row["error"]] == BROKEN
    assert all((row["prediction"] is None) == bool(row["error"]) and row["correct"] is None for row in rows)
    assert table.schema.field("embedding").type.list_size == 32

    good = np.array([not row["error"] for row in rows])
    images = torch.tensor(loose[1][good]).permute(0, 3, 1, 2) / 127.5 - 1
    with torch.no_grad():
        features, logits = network.features(images), network(images)
    embeddings = np.array(table["embedding"].to_pylist())
    np.testing.assert_allclose(embeddings[good], features, atol=1e-4)
    assert (
        np.isnan(embeddings[~good]).all() and table["prediction"].drop_null().to_pylist() == logits.argmax(1).tolist()
    )

    scored, labelled = (pq.read_table(each["predictions"]["test"]) for each in (trained, stage))
    assert labelled.drop_columns(["top5_probabilities", "embedding", "error"]).equals(
        scored.drop_columns("top5_probabilities")
    )
    assert local_run(job)["stages"]["vectors"]["reused"]


def run(world, task):
    local.run(task, world)


def test_a_stopped_stage_goes_on_with_other_workers_and_writes_each_image_once(local_run, job, tmp_path):
    whole = local_run(job | {"output": str(tmp_path / "whole")})["stages"]["vectors"]
    local_run.pause_after = 2
    with pytest.raises(Stopped):
        local_run(job)
    task = task_of(job, tmp_path / "out/stages/vectors/1", "vectors")
    written = {file: file.stat().st_mtime_ns for file in Path(task.predictions["loose"]).iterdir()}
    assert 0 < len(written) < 3

    local.together(3, run, dataclasses.replace(task, execution=Execution(parallel="fsdp", micro_batch_size=50)))
    resumed = local_run(job)["stages"]["vectors"]
    assert resumed["metrics"] == whole["metrics"] and written == {file: file.stat().st_mtime_ns for file in written}
    for name in ("loose", "test"):
        expected, found = (pq.read_table(each["predictions"][name]) for each in (whole, resumed))
        assert found.select(["key", "prediction"]).equals(expected.select(["key", "prediction"]))
        np.testing.assert_allclose(found["embedding"].to_pylist(), expected["embedding"].to_pylist(), atol=1e-4)


def test_labels_of_other_classes_are_not_compared_with_the_guesses(local_run, job, photos, caplog):
    job["datasets"]["loose"], job["stages"]["vectors"]["embeddings"] = str(photos), False
    table = pq.read_table(local_run(job)["stages"]["vectors"]["predictions"]["loose"])
    assert table["correct"].null_count == len(table) == 100 and "embedding" not in table.column_names
    assert "no `correct`" in caplog.text
    assert sorted(int(label) for [label] in table["label_names"].to_pylist()) == list(range(0, 1000, 10))


def test_images_are_predicted_again_when_they_are_renamed_and_not_when_they_are_touched(
    local_run, job, loose, tmp_path
):
    (folder := tmp_path / "few").mkdir()
    files = [Path(shutil.copy(loose[0] / f"00{i}.png", folder)) for i in range(3)]
    job["datasets"]["loose"]["images"], job["stages"]["vectors"]["data"] = str(folder), ["loose"]
    local_run(job)
    files[0].touch()
    assert local_run(job)["stages"]["vectors"]["reused"]
    for file in files:
        file.rename(folder / f"new-{file.name}")
    table = pq.read_table(local_run(job)["stages"]["vectors"]["predictions"]["loose"])
    assert sorted(table["file"].to_pylist()) == [f"new-{file.name}" for file in files]


def test_parts_of_a_newer_format_are_not_added_to(local_run, job, tmp_path):
    local_run.pause_after = 2
    with pytest.raises(Stopped):
        local_run(job)
    parts = sorted(tmp_path.glob("out/stages/vectors/1/predictions/*/*"))
    pq.write_table(pq.read_table(parts[0]).replace_schema_metadata({"vitrail.format": "2"}), parts[0])
    with pytest.raises(UserError, match="has format 2, and this Vitrail reads up to 1"):
        local_run(job)
    assert sorted(parts[0].parent.iterdir()) == parts
