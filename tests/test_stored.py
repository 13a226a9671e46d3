"""What earlier releases stored still opens, and still means the same."""

import json
import logging
import re
import shutil
from pathlib import Path

import pytest
import torch

import vitrail.model
from tests.jobs.conftest import local_run  # noqa: F401
from tests.jobs.samples import curve
from vitrail.errors import UserError
from vitrail.jobs.commands.job import plan
from vitrail.jobs.output.summary import Summary
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.sources.shards import Source

STORED = Path(__file__).parent / "stored"
KEYS_THAT_KEEP = {
    "1": {"finetune": ["optimizer.weight_decay=0", "optimizer.layer_decay=1", "augment.crop_area=[0.05,1]"]},
    "2": {
        "bare": [
            *["resolution=384", "batch_size=512", "augment.crop_area=[0.05,1]", "augment.interpolation=bilinear"],
            *["optimizer.name=sgd", "optimizer.lr=0.01", "optimizer.weight_decay=0", "optimizer.layer_decay=1.0"],
        ],
        "onward": ["head_bias=-10.0", "optimizer.lr=0.001", "augment.crop_area=[0.05,1]"],
        "tags": [
            *["eval_resize=center", "loss=softmax"],
            *["optimizer.name=sgd", "optimizer.lr=0.01", "optimizer.weight_decay=0", "optimizer.layer_decay=1.0"],
        ],
    },
}


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir() if folder.is_dir()))
def sample(request, tmp_path):
    return Path(shutil.copytree(STORED / request.param, tmp_path / request.param))


@pytest.fixture
def expected(sample):
    return json.loads((sample / "expected.json").read_text())


def test_the_index_opens_as_it_is(sample, expected, tmp_path):
    index = open_index(Source((str(sample / "shards"),)), write_under=str(tmp_path / "rebuilt"))
    assert not (tmp_path / "rebuilt").exists() and index.digest == expected["digest"]
    assert index.keys([0, 11]) == ["00", "11"] and index.labels([0, 11]).tolist() == [[0], [2]]


def test_the_weights_give_the_same_logits(sample, expected):
    network = vitrail.model.load(str(sample / "run/stages/pretrain/1/weights")).eval()
    logits = network(torch.linspace(-1, 1, 3 * 8 * 8).reshape(1, 3, 8, 8))
    assert logits[0].tolist() == pytest.approx(expected["logits"], abs=1e-6)


def test_the_summary_and_the_journal_open(sample, expected):
    stages = Summary.open(str(sample / "run")).snapshot()["stages"]
    assert (stages["pretrain"]["status"], stages["finetune"]["stopped"]) == ("finished", True)
    assert list(curve(sample / "run/stages/finetune/1").values()) == expected["losses"][:3]


def printed_keys(text):
    return re.findall(r"^  ((?:stages|datasets)\.\S+=\S+)$", text, re.MULTILINE)


def planned(sample, capsys, *overrides):
    plan(sample / "job.yaml", list(overrides))
    return capsys.readouterr().out


def test_plan_names_the_old_defaults_of_only_the_stages_that_leaned_on_them(sample, capsys):
    right = {f"stages.{stage}.{key}" for stage, keys in KEYS_THAT_KEEP[sample.name].items() for key in keys}
    if sample.name == "2":
        right |= {"datasets.fit.slice_by=position", "datasets.held.slice_by=position"}
    assert set(printed_keys(text := planned(sample, capsys))) == right
    assert "pretrain: reused." in text


def test_with_those_keys_finished_stages_are_reused_and_the_other_resumes(sample, expected, local_run, capsys):  # noqa: F811
    keys = printed_keys(planned(sample, capsys))
    assert "Defaults have changed" not in planned(sample, capsys, *keys)
    *finished, finetune = local_run(sample / "job.yaml", *keys)["stages"].values()
    assert all(stage["reused"] and stage["folder"].endswith("/1") for stage in finished)
    assert sum(bool(task.training) for task in local_run.tasks) == 1 and finetune["folder"].endswith("finetune/1")
    assert list(curve(finetune["folder"]).values()) == pytest.approx(expected["losses"], abs=1e-4)
    assert {name: finetune["metrics"][name] for name in expected["metrics"]} == pytest.approx(
        expected["metrics"], abs=1e-4
    )


@pytest.mark.parametrize("sample", ["1"], indirect=True)
def test_an_unfinished_stage_does_not_go_on_under_other_defaults(sample, local_run):  # noqa: F811
    with pytest.raises(UserError, match="the keys that `vitrail plan` prints"):
        local_run(sample / "job.yaml")


@pytest.mark.parametrize("sample", ["2"], indirect=True)
def test_run_names_the_keys_too_and_leaves_the_old_results_alone(sample, local_run, capsys, caplog):  # noqa: F811
    keys = printed_keys(planned(sample, capsys))
    old_weights = sample / "run/stages/bare/1/weights/model.safetensors"
    before = old_weights.read_bytes()
    with caplog.at_level(logging.WARNING):
        stages = local_run(sample / "job.yaml")["stages"]
    assert printed_keys(caplog.text) == keys and old_weights.read_bytes() == before
    folders = {name: Path(stage["folder"]).name for name, stage in stages.items()}
    assert folders == {"pretrain": "1", "bare": "2", "onward": "2", "tags": "2", "finetune": "1"}
    assert "Defaults have changed" not in planned(sample, capsys)
    assert all(stage["reused"] for stage in local_run(sample / "job.yaml", *keys)["stages"].values())


@pytest.mark.parametrize("sample", ["2"], indirect=True)
def test_a_key_that_did_nothing_can_be_taken_out_of_a_stored_stage(sample, capsys):
    file = sample / "run/stages/pretrain/1/trial.json"
    record = json.loads(file.read_text())
    record["identity"]["optimizer.momentum"] = 0.5  # as `momentum: 0.5` with AdamW was recorded
    file.write_text(json.dumps(record))
    assert "pretrain: reused." in planned(sample, capsys)
