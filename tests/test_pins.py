"""A stage that an earlier release ran keeps its identity, its files' names and its result."""

import json
from pathlib import Path

import pytest
import torch.nn.functional as F

from tests import pins
from tests.jobs.conftest import local_run  # noqa: F401
from vitrail.model.families.vit import network

PINNED = json.loads((Path(__file__).parent / "stored/1/pins.json").read_text())


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return pins.write_data(tmp_path_factory.mktemp("pins"))


def test_every_stage_kind_family_and_optimiser(local_run, data, tmp_path, monkeypatch):  # noqa: F811
    # The first release's masks were torch's. With those, the rest of a stage that has dropout is pinned too.
    monkeypatch.setattr(network, "dropout", lambda x, rate, keys: F.dropout(x, rate, keys is not None))
    stages, results = pins.of_small_job(local_run, data, tmp_path)
    assert stages == PINNED["stages"]
    for title, expected in PINNED["results"].items():
        assert {name: results[title][name] for name in expected} == pytest.approx(expected, abs=1e-4), title


@pytest.mark.parametrize("name", PINNED["recipes"])
def test_every_recipe(name, data, tmp_path):
    assert pins.of_recipe(name, data, tmp_path) == PINNED["recipes"][name]
