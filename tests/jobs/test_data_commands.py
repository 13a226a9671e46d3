"""`pack`, `index` and `inspect` as a user types them."""

import json
import shutil

import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from tests.pipeline.archives import picture, plain, put, tree, write_tar
from vitrail.errors import UserError
from vitrail.jobs.commands import data

app = typer.Typer()
for command in (data.pack, data.index, data.inspect):
    app.command()(command)


def vitrail(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)))


def printed(*arguments):
    result = vitrail(*arguments)
    assert result.exception is None
    return result.stdout


def test_cifar_from_class_folders_to_a_contact_sheet(cifar_folders, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert "train: 5,000 samples, 10 classes, 3 shards" in printed("pack", cifar_folders, "out", "--shard-size", 2000)
    facts = json.loads(printed("inspect", "out/train", "--json"))
    assert (facts["samples"], facts["shards"], facts["classes"], facts["class_counts"]) == (5000, 3, 10, [500] * 10)
    assert (facts["class_names"][0], facts["width"]["max"], facts["class_sorted"]) == ("airplane", 32, False)
    text = printed("inspect", "out", "--split", "test", "--verify", "--png", "sheet.png")
    for line in ("samples     1,000", "truck (100)", "cls (1,000), jpg (1,000)", "bad images  0"):
        assert line in text
    assert Image.open("sheet.png").width > 8 * 128
    shutil.rmtree("out/train/_vitrail")
    assert [line.partition(",")[0] for line in printed("index", "out").splitlines()] == ["test: 1", "train: 5"]


def test_inspect_takes_fields_and_writes_nothing_beside_the_shards(tmp_path):
    members = [("a.in.png", picture(0)), ("a.json", '{"y": "red\\u001b[31m"}')]
    shard = write_tar(tmp_path / "0.tar", members)
    assert r"red\x1b[31m (1)" in printed("inspect", shard, "--image", "in.png", "--label", "json:y")
    assert list(tmp_path.iterdir()) == [shard]


def test_verify_lists_every_bad_image(tmp_path):
    images = {"good": picture(0), "empty": b"", "cut": picture(1, (64, 64), "JPEG")[:900], "also": picture(2)}
    shard = write_tar(tmp_path / "0.tar", [m for k, v in images.items() for m in ((f"{k}.jpg", v), (f"{k}.cls", "0"))])
    result = vitrail("inspect", shard, "--verify", "--png", tmp_path / "sheet.png")
    assert isinstance(result.exception, UserError)
    assert "2 of 4 images" in str(result.exception)
    listed = [line.split("\t")[:2] for line in result.stdout.splitlines() if "\t" in line]
    assert listed == [[str(shard), "empty"], [str(shard), "cut"]]
    facts = json.loads(vitrail("inspect", shard, "--verify", "--json").stdout)
    assert [bad["key"] for bad in facts["bad_samples"]] == ["empty", "cut"]


@pytest.mark.parametrize("command", ["index", "inspect"])
def test_bad_shards_can_be_skipped(tmp_path, command):
    write_tar(tmp_path / "0.tar", plain([0, 1]))
    assert "1.tar is missing" in str(vitrail(command, tmp_path / "{0..1}.tar").exception)
    assert "2" in printed(command, tmp_path / "{0..1}.tar", "--skip-bad-shards").split()


def test_pack_shows_what_it_found_and_a_dry_run_does_only_that(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tree(tmp_path / "src", {name: picture(0) for name in ("train/a.png", "train/b.png", "val/c.png")})
    put(tmp_path / "l.csv", "photo;kinds\na;cat dog\nb;cat\nc;dog\n")
    options = ("--labels", "l.csv", "--key", "photo", "--label", "kinds", "--label-separator", "space")
    found = printed("pack", "src", "out", *options, "--dry-run")
    assert found.startswith("Found 3 images, with 2 classes, multi-label, from") and not (tmp_path / "out").exists()
    rows = [line.split() for line in found.splitlines()[1:]]
    assert rows == [["train", "val"], ["cat", "2", "0"], ["dog", "1", "1"], ["(all)", "2", "1"]]
    assert printed("pack", "src", "out", *options).startswith(found)
    assert "with no labels" in printed("pack", "src/train", "bare", "--label", "none")
    assert "the samples have no labels" in printed("inspect", "bare", "--verify", "--png", "sheet.png")
    assert json.loads(printed("inspect", "out/val", "--label", "none", "--json"))["classes"] == 0
