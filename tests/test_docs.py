"""The manual agrees with the product."""

import re
import typing
from pathlib import Path

import pytest
import yaml

from vitrail.jobs.commands.main import app
from vitrail.jobs.settings import schema
from vitrail.jobs.settings.jobfile import load_job

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
EXAMPLES = [
    pytest.param(block, id=f"{page.name}-{number}")
    for page in PAGES
    for number, block in enumerate(re.findall(r"```yaml\n(.*?)```", page.read_text(), re.DOTALL))
]


@pytest.mark.parametrize("block", EXAMPLES)
def test_a_job_example_loads(block, tmp_path):
    """A fragment is given the rest of a job: the datasets and the stages that it names."""
    given = yaml.safe_load(block)
    if not {"name", "datasets", "stages"} <= given.keys():
        plain = {"kind": "pretrain", "model": "ViT-B/16", "train": "train", "steps": 1}
        if not given.keys() <= set(schema.JobFile.known_keys()):
            given = {"stages": {"pretrain": plain | given}}
        given = {"name": "example", "stages": {"pretrain": plain}} | given
        named = (
            each for stage in given["stages"].values() for key in ("train", "eval") for each in listed(stage.get(key))
        )
        given["datasets"] = dict.fromkeys(named, "data") | given.get("datasets", {})
        block = yaml.safe_dump(given, sort_keys=False)
    (tmp_path / "job.yaml").write_text(block)
    assert load_job(tmp_path / "job.yaml").stages


def listed(value):
    return [value] if isinstance(value, str) else list(value or ())


def test_every_job_key_is_documented():
    words = {
        word for code in re.findall("`([^`\n]+)`", (ROOT / "docs/job-file.md").read_text()) for word in code.split(".")
    }
    sections = [each for each in vars(schema).values() if typing.get_origin(each) is None and isinstance(each, type)]
    keys = {key for section in sections if issubclass(section, schema.Section) for key in section.known_keys()}
    assert len(keys) > 70 and keys - words == set()


def test_every_command_is_documented():
    documented = set(re.findall(r"`vitrail ([a-z]+)", (ROOT / "docs/commands.md").read_text()))
    assert documented == {command.callback.__name__ for command in app.registered_commands}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, _, anchor in (link.partition("#") for link in re.findall(r"\]\((?!http)([^)]+)\)", page.read_text())):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings], anchor
