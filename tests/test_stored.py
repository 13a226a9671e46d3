"""What earlier releases stored still opens, and still means the same."""

import json
import shutil
from pathlib import Path

import pytest
import torch

import vitrail.model
from tests.jobs.conftest import local_run  # noqa: F401
from tests.jobs.samples import curve
from vitrail.jobs.output.summary import Summary
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.sources.shards import Source

STORED = Path(__file__).parent / "stored"


@pytest.fixture(params=sorted(folder.name for folder in STORED.iterdir() if folder.is_dir()))
def sample(request, tmp_path):
    return Path(shutil.copytree(STORED / request.param, tmp_path / "sample"))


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


def test_the_finished_stage_is_reused_and_the_other_resumes(sample, expected, local_run):  # noqa: F811
    pretrain, finetune = local_run(sample / "job.yaml")["stages"].values()
    assert pretrain["reused"] and len(local_run.tasks) == 1 and finetune["folder"].endswith("finetune/1")
    assert list(curve(finetune["folder"]).values()) == pytest.approx(expected["losses"], abs=1e-4)
    assert {name: finetune["metrics"][name] for name in expected["metrics"]} == pytest.approx(
        expected["metrics"], abs=1e-4
    )
