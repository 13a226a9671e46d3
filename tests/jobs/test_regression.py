"""`objective: regress`, on drawn bars whose width and brightness are the targets."""

import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import onnxruntime
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image
from sklearn import metrics

import vitrail.model
from tests.jobs.samples import TINY, trial_of
from vitrail.errors import UserError
from vitrail.jobs.commands.init import init
from vitrail.jobs.commands.weights import Format, export, predict
from vitrail.jobs.report.page import write_report
from vitrail.jobs.settings.jobfile import load_job

COUNT = 200
RANDOM = np.random.default_rng(0)
WIDTHS, LEVELS = RANDOM.integers(2, 15, COUNT), RANDOM.integers(80, 256, COUNT)
TARGETS = np.stack([2000 + 1.5 * WIDTHS, LEVELS / 10000], 1)  # far from standard, and from each other


def bar(number):
    pixels = np.zeros((16, 16, 3), np.uint8)
    pixels[:, : WIDTHS[number]] = LEVELS[number]
    pixels[15, 15] = number
    Image.fromarray(pixels).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


@pytest.fixture(scope="module")
def bars(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bars")
    (folder / "images").mkdir()
    rows = ["file,year,level,split"]
    with tarfile.open(folder / "bars.tar", "w") as shard:
        for number, (year, level) in enumerate(TARGETS.tolist()):
            (folder / f"images/{number}.png").write_bytes(bar(number))
            rows.append(f"{number}.png,{year},{level},{'train' if number < 160 else 'val'}")
            for name, data in {"png": bar(number), "json": json.dumps({"a": {"year": year}}).encode()}.items():
                member = tarfile.TarInfo(f"{number}.{name}")
                member.size = len(data)
                shard.addfile(member, io.BytesIO(data))
    (folder / "table.csv").write_text("\n".join(rows))
    return folder


def regression_job(bars, output, table=None, target=("year", "level"), **keys):
    source = {"images": str(bars / "images"), "labels": str(table or bars / "table.csv"), "target": list(target)}
    stage = {"kind": "pretrain", "model": TINY, "objective": "regress", "train": "train", "eval": ["val"]}
    stage |= {"resolution": 16, "steps": 4, "batch_size": 32, "augment": {"crop": "none"}, "log_every": 1}
    datasets = {split: source | {"split": split} for split in ("train", "val")}
    return {"name": "job", "output": str(output), "datasets": datasets, "stages": {"pre": stage | keys}}


def targets_by_file(dataset):
    ids = np.concatenate(list(dataset.chunks()))
    return dict(zip(dataset.index.names(ids)["file"].to_pylist(), dataset.targets.of(ids).tolist(), strict=True))


def test_it_learns_and_every_way_out_gives_the_targets_own_units(bars, tmp_path, local_run, capsys):
    job = regression_job(bars, tmp_path / "run", steps=150, optimizer={"lr": 3e-3}, predictions=True, log_every=50)
    job["datasets"]["swapped"] = job["datasets"]["val"] | {"target": ["level", "year"]}
    job["stages"]["again"] = {"kind": "evaluate", "from": "pre", "eval": ["swapped"]}
    job["stages"]["rows"] = {"kind": "predict", "from": "pre", "data": "val"}
    stages = local_run(job)["stages"]
    scores, table = stages["pre"]["metrics"], pq.read_table(stages["pre"]["predictions"]["val"]).to_pydict()
    true, predicted = np.array(table["target"]), np.array(table["prediction"])
    assert true.tolist() == TARGETS[[int(Path(file).stem) for file in table["file"]]].tolist()
    assert scores["val/r2"] > 0.9 and (scores["val/count"], scores["val/seen"]) == (40, 0)
    oracles = {"r2": metrics.r2_score, "rmse": metrics.root_mean_squared_error}
    for name, oracle in (oracles | {"mean_abs_error": metrics.mean_absolute_error}).items():
        assert scores[f"val/{name}"] == pytest.approx(oracle(true, predicted), rel=1e-9)
        assert scores[f"val/{name}_of_level"] == pytest.approx(oracle(true[:, 1], predicted[:, 1]), rel=1e-9)
        assert stages["again"]["metrics"][f"swapped/{name}"] == pytest.approx(scores[f"val/{name}"], rel=1e-3)

    rows = pq.read_table(stages["rows"]["predictions"]["val"]).to_pydict()
    np.testing.assert_allclose(rows["prediction"], predicted, rtol=1e-5)
    image = bars / "images" / Path(table["file"][0]).name
    capsys.readouterr()
    predict(job["output"], [str(image)])
    lines = [line.split("\t")[1:] for line in capsys.readouterr().out.splitlines()]
    assert {name: float(value) for value, name in lines} == pytest.approx(
        dict(zip(("year", "level"), predicted[0], strict=True)), rel=1e-5
    )
    assert "Predicted against true" in Path(write_report([job["output"]])[0]).read_text()


@pytest.mark.parametrize("form", ["onnx", "transformers", "timm"])
def test_exports_regress_too(bars, tmp_path, local_run, form):
    weights = local_run(regression_job(bars, tmp_path / "run"))["stages"]["pre"]["weights"]
    export(weights, str(tmp_path / "out"), Format(form))
    images = torch.randn(2, 3, 16, 16)
    if form == "onnx":
        [theirs] = onnxruntime.InferenceSession(tmp_path / "out/model.onnx").run(
            ["logits"], {"images": images.numpy() / 2 + 0.5}
        )
    else:
        loaded = vitrail.model.load(str(tmp_path / "out"))
        assert loaded.card.regresses and loaded.card.class_names == ("year", "level")
        theirs = loaded(images).detach()
    np.testing.assert_allclose(theirs, vitrail.model.load(weights)(images).detach(), rtol=1e-5)


def test_a_field_of_the_json_is_a_target(bars, tmp_path):
    job = regression_job(bars, tmp_path, eval=[])
    job["datasets"] = {"train": {"shards": str(bars / "bars.tar"), "target": "json:a.year"}}
    training = trial_of(job).task.training
    assert training.objective.mean + training.objective.std == pytest.approx(
        (TARGETS[:, 0].mean(), TARGETS[:, 0].std())
    )
    job["datasets"]["train"]["target"] = "json:b"
    with pytest.raises(UserError, match=r"No sample's \.json has a number in `b`"):
        trial_of(job)


@pytest.mark.parametrize(
    "retype",
    [
        lambda text: text.replace(",", ";").replace(".png", "#").replace(".", ",").replace("#", ".png"),
        lambda text: "\ufeff" + text.replace("\n", "\r\n").replace(",", ", "),
        lambda text: text.replace(",", "\t").replace("\t20", "\t2,0"),
    ],
)
def test_a_table_as_a_spreadsheet_saves_it_gives_the_same_targets(bars, tmp_path, retype):
    (table := tmp_path / "table.csv").write_text(retype((bars / "table.csv").read_text()))
    clean, retyped = (trial_of(regression_job(bars, tmp_path / "run", each)).task.datasets[0] for each in (None, table))
    assert targets_by_file(retyped) == targets_by_file(clean) and retyped.identity() == clean.identity()


@pytest.mark.parametrize(
    ("cell", "every", "outcome"),
    [
        ("", 50, 156),
        ("n/a", 5, r"20% of the images \(32 of 160\).*allow_left_out"),
        ("12 kg", 50, "line 2: year is '12 kg'"),
        ("inf", 50, "year is 'inf'"),
        ('"1,200"', 1, "may mark thousands or decimals"),
        ("7", 1, "the same year"),
    ],
)
def test_cells_that_are_no_plain_numbers(bars, tmp_path, cell, every, outcome):
    rows = [f"{i}.png,{TARGETS[i, 0] if i % every else cell},{'train' if i < 160 else 'val'}" for i in range(COUNT)]
    (table := tmp_path / "table.csv").write_text("\n".join(["file,year,split", *rows]))
    job = regression_job(bars, tmp_path / "run", table, ["year"])
    if isinstance(outcome, int):
        assert trial_of(job).task.training.sampler.samples == outcome
    else:
        with pytest.raises(UserError, match=outcome):
            trial_of(job)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"augment": {"mixup": 0.2}}, "mix classes"),
        ({"label_smoothing": 0.1}, "would do nothing"),
        ({"loss": "softmax"}, "`loss` cannot be softmax"),
        ({"calibrate": "val"}, "is for a classifier"),
        ({"objective": "classify"}, "objective: regress"),
    ],
)
def test_keys_for_classes_are_refused(bars, tmp_path, keys, message):
    with pytest.raises(UserError, match=message):
        trial_of(regression_job(bars, tmp_path, **keys))


def test_init_takes_fractions_for_amounts_and_asks_about_whole_numbers(bars, tmp_path, local_run, monkeypatch):
    monkeypatch.chdir(tmp_path)
    weights = str(Path(__file__).parents[1] / "stored/1/run/stages/pretrain/1/weights")
    shutil.copytree(bars / "images", "photos")
    init("photos", str(bars / "table.csv"), weights)
    job = load_job("job.yaml")
    assert [(each.target, each.split) for each in job.datasets.values()] == [
        (("year", "level"), name) for name in job.datasets
    ]
    assert local_run("job.yaml", "stages.finetune.steps=2")["stages"]["finetune"]["metrics"]["val/count"] == 40

    Path("photos/labels.csv").write_text("file,age\n" + "".join(f"{i}.png,{20 + WIDTHS[i]}\n" for i in range(COUNT)))
    with pytest.raises(UserError, match=r"look like amounts.*--target"):
        init("photos", None, weights, Path("ages.yaml"))
    init("photos", None, weights, Path("ages.yaml"), target=["age"])
    assert trial_of("ages.yaml", "finetune").task.card.class_names == ("age",)
