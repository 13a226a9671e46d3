"""The manual agrees with the product."""

import dataclasses
import re
import typing
from pathlib import Path

import pytest
import yaml

from vitrail import job_keys, job_schema
from vitrail.jobs.commands.main import app
from vitrail.jobs.settings.job import JobSettings
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.stages import KINDS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples_in(page):
    """An indented block goes on where the one before it ended."""
    example = ""
    for block in re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL):
        example = example + block if block.startswith("  ") else block
        yield example


EXAMPLES = [
    pytest.param(block, id=f"{page.name}-{number}") for page in PAGES for number, block in enumerate(examples_in(page))
]


@pytest.mark.parametrize("block", EXAMPLES)
def test_a_job_example_loads(block, tmp_path):
    """A fragment is given the rest of a job: the datasets and the stages that it names."""
    given = yaml.safe_load(block)
    if not {"name", "datasets", "stages"} <= given.keys():
        plain = {"kind": "pretrain", "model": "ViT-B/16", "train": "train", "steps": 1}
        if not given.keys() <= set(job_schema.known_keys(JobSettings)):
            given = {"stages": {"pretrain": plain | given}}
        given = {"name": "example", "stages": {"pretrain": plain}} | given
        stages = list(given["stages"].values())
        users = stages + [probe for stage in stages for probe in stage.get("probes", {}).values()]
        named = (each for user in users for key in ("train", "eval") for each in listed(user.get(key)))
        given["datasets"] = dict.fromkeys(named, "data") | given.get("datasets", {})
        block = yaml.safe_dump(given, sort_keys=False)
    (tmp_path / "job.yaml").write_text(block)
    assert load_job(tmp_path / "job.yaml").stages


def listed(value):
    return [value] if isinstance(value, str) else list(value or ())


def keys_of(annotation, prefix=""):
    """The full paths of the keys under a type. What lies under a name of the user's choosing starts afresh."""
    for mark in typing.get_args(annotation):
        if isinstance(mark, job_keys.ByKind):
            return {key for section in mark.sections.values() for key in keys_of(section, prefix)}
    if not dataclasses.is_dataclass(annotation):
        prefix = "" if typing.get_origin(annotation) is dict else prefix
        inner = [each for each in typing.get_args(annotation) if not dataclasses.is_dataclass(type(each))]
        return {key for each in inner for key in keys_of(each, prefix)}
    return {
        path
        for key, field, _ in job_keys.keys(annotation)
        for path in keys_of(field.type, f"{prefix}{key}.") or [prefix + key]
    }


def test_every_job_key_has_a_row_in_a_table():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/job-file.md").read_text(), re.MULTILINE)
    listed = {key for row in rows for key in re.findall("`([^`]+)`", row)}
    keys = {key for section in (JobSettings, *KINDS.values()) for key in keys_of(section)}
    assert len(keys) > 70 and keys - listed == set()


def test_every_command_is_documented():
    documented = set(re.findall(r"`vitrail ([a-z]+)", (ROOT / "docs/commands.md").read_text()))
    assert documented == {command.name for command in app.registered_commands}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", prose)):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
