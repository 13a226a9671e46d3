"""The JSON Schema takes every job that the project shows, and finds the usual slips."""

import json
from pathlib import Path

import jsonschema
import pytest
import yaml

from tests.test_docs import examples_in
from vitrail.jobs.commands.recipes import FOLDER, recipes, schema
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.settings.schema import job_schema

ROOT = Path(__file__).parents[2]
STAGE = {"kind": "finetune", "from": "./weights", "train": "data", "epochs": 1}


@pytest.fixture(scope="module")
def validator():
    jsonschema.Draft7Validator.check_schema(job_schema())
    return jsonschema.Draft7Validator(job_schema())


def problems(validator, job):
    return [jsonschema.exceptions.best_match([error]).message[:200] for error in validator.iter_errors(job)]


def job_with(**keys):
    return {"name": "job", "datasets": {"data": "shards"}, "stages": {"tune": STAGE | keys}}


def test_every_recipe_and_every_example_of_the_manual_is_valid(validator):
    texts = [file.read_text() for file in FOLDER.glob("*.yaml")]
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        texts += examples_in(page)
    assert len(texts) > 40
    for given in map(yaml.safe_load, texts):
        is_part_of_a_stage = not any(key in validator.schema["properties"] for key in given)
        job = job_with(kind="pretrain", **given) if is_part_of_a_stage else job_with() | given
        assert problems(validator, job) == [], given


@pytest.mark.parametrize(
    "keys",
    [
        {"lora": 8, "ema": False, "resolution": [64, 128], "eval": "data", "workers": 2, "micro_batch_size": "auto"},
        {"objective": {"factory": "mine:Loss"}, "optimizer": {"lr": "1e-3"}, "augment": {"randaugment": True}},
        {"objective": "regress", "train": ["data"], "dropout": None},
    ],
)
def test_short_forms_are_valid(validator, keys):
    load_job(job_with(**keys))
    assert problems(validator, job_with(**keys)) == []


@pytest.mark.parametrize(
    "keys",
    [
        *({"epoch": 3}, {"kind": "tune"}, {"epochs": "many"}, {"dropout": 2}, {"optimizer": {"rate": 1}}),
        *({"objective": "dinosaur"}, {"lora": {"rnak": 8}}, {"model": "ViT-B/16"}, {"head": "old"}),
    ],
)
def test_slips_are_found(validator, keys):
    assert problems(validator, job_with(**keys))


def test_a_recipe_points_to_the_schema_that_the_command_prints(tmp_path, capsys):
    for _ in range(2):
        recipes("pretrain-mae", tmp_path)
    first_line = (tmp_path / "pretrain-mae.yaml").read_text().splitlines()[0]
    capsys.readouterr()
    schema()
    pointed_to = tmp_path / first_line.removeprefix("# yaml-language-server: $schema=")
    assert json.loads(pointed_to.read_text()) == json.loads(capsys.readouterr().out)
