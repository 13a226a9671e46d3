"""A stage that an earlier release ran keeps its identity, its files' names and its result."""

import json
from pathlib import Path

import pytest

from tests import pins
from tests.jobs.conftest import local_run  # noqa: F401

PINNED = json.loads((Path(__file__).parent / "stored/1/pins.json").read_text())


def test_every_stage_kind_family_and_optimiser(local_run, tmp_path):  # noqa: F811
    stages, results = pins.of_small_job(local_run, pins.write_data(tmp_path / "data"), tmp_path / "out")
    assert stages == PINNED["stages"]
    for title, expected in PINNED["results"].items():
        if not pins.STAGES[title.split()[0]].get("dropout"):  # that release drew other masks
            assert {name: results[title][name] for name in expected} == pytest.approx(expected, abs=1e-4), title
