"""No command overwrites a file that it did not make, and running one again over its own files just works."""

import os
import shutil
import stat
from pathlib import Path

import pytest
import yaml
from PIL import Image

from tests.jobs.samples import MAE, digits_job, save, summary_of, task_of
from vitrail.errors import UserError
from vitrail.jobs.commands.recipes import recipes
from vitrail.jobs.output import saved_job
from vitrail.jobs.planning.peek import draw, save_picture
from vitrail.jobs.report.page import write_report
from vitrail.jobs.tracking.layout import wanted_runs


def test_an_output_beside_the_job_file_leaves_it_alone(local_run, digits, tmp_path):
    job = save(digits_job(digits, ".", steps=1), tmp_path / "job.yaml")
    job.write_text(text := "# my notes\n" + job.read_text())
    (tmp_path / "job-as-run.yaml").write_text("mine too")
    other = shutil.copy(job, tmp_path / "other.yaml")
    for file, steps in ((job, 1), (other, 2), (job, 1)):
        summary = local_run(file, f"stages.pre.steps={steps}")
        assert summary["job_file"] == "job-as-run-2.yaml"
        assert yaml.safe_load((tmp_path / summary["job_file"]).read_text())["stages"]["pre"]["steps"] == steps
    assert (job.read_text(), (tmp_path / "job-as-run.yaml").read_text()) == (text, "mine too")
    assert summary["stages"]["pre"]["reused"]
    attached = wanted_runs(str(tmp_path), summary | {"stages": {}}, None)[0].files
    assert attached == {"job.yaml": str(tmp_path / "job-as-run-2.yaml")}


def test_the_saved_job_is_replaced_until_the_user_edits_it_or_runs_it(local_run, digits, tmp_path):
    job, saved = digits_job(digits, tmp_path, steps=1), tmp_path / "job.yaml"
    local_run(job)
    assert local_run(job, "name=second")["job_file"] == local_run(saved)["job_file"] == "job.yaml"
    text = saved.read_text()
    assert "name: second" in text
    assert local_run(saved, "name=third")["job_file"] == "job-as-run.yaml"
    edited = tmp_path / "job-as-run.yaml"
    edited.write_text(note := edited.read_text() + "# the best so far\n")
    local_run(job)
    assert (saved.read_text(), edited.read_text()) == (text, note)


def test_an_earlier_releases_saved_job_is_its_own(tmp_path):
    output = shutil.copytree(Path(__file__).parents[1] / "stored/1/run", tmp_path / "run")
    assert saved_job.save(str(output), "name: new\n", summary_of(output), None) == "job.yaml"
    assert (output / "job.yaml").read_text() == "name: new\n"


@pytest.mark.parametrize("content", ['{"accuracy": 0.9}', '{"format": 1, "rows": []}', "[1]", "not JSON"])
def test_another_programs_summary_is_refused_and_nothing_is_written(local_run, digits, tmp_path, content):
    (tmp_path / "summary.json").write_text(content)
    with pytest.raises(UserError, match="not written by Vitrail"):
        local_run(digits_job(digits, tmp_path))
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("summary.json", content)]


@pytest.mark.parametrize("name", ["report.html", "report.csv"])
def test_a_report_replaces_only_a_report(local_run, digits, tmp_path, monkeypatch, name):
    monkeypatch.setattr("vitrail.jobs.report.page.inside_views", lambda *_: [])  # slow, and beside the point
    local_run(digits_job(digits, tmp_path, steps=1))
    (tmp_path / name).write_text("mine")
    with pytest.raises(UserError, match=f"{name} exists, and Vitrail did not write it"):
        write_report([str(tmp_path)])
    assert [file.read_text() for file in tmp_path.glob("report.*")] == ["mine"]
    (tmp_path / name).unlink()
    assert write_report([str(tmp_path)]) == write_report([str(tmp_path)])


def test_peek_draws_only_over_a_drawing(digits, tmp_path):
    task, file = task_of(digits_job(digits, tmp_path, batch_size=4), tmp_path), tmp_path / "a.png"
    file.write_bytes(draw(task, 1))  # as earlier releases wrote it
    for step in (2, 3):
        before = file.read_bytes()
        save_picture(task, step, str(file))
        assert file.read_bytes() != before
    Image.effect_noise((64, 64), 50).convert("RGB").save(file, compress_level=1)
    for mine in (file.read_bytes(), b"text"):
        file.write_bytes(mine)
        with pytest.raises(UserError, match="Vitrail did not draw it"):
            save_picture(task, 1, str(file))
        assert file.read_bytes() == mine


def test_a_recipe_may_be_copied_out_twice(tmp_path, capsys):
    for _ in range(2):
        recipes("transfer-pets", tmp_path)
    assert capsys.readouterr().out.split() == [str(tmp_path / "transfer-pets.yaml")] * 2


@pytest.fixture
def photos(digits, tmp_path):
    """Shards that everyone may read, under the usual umask."""
    before = os.umask(0o022)
    folder = shutil.copytree(digits, tmp_path / "photos")
    for path in (folder, *folder.rglob("*")):
        path.chmod(0o755 if path.is_dir() else 0o644)
    yield folder
    os.umask(before)


def modes_of_copies(output):
    files = [*output.rglob("*.png"), *output.rglob("breakdowns/*"), *output.glob("report.html")]
    return {file.name.partition("-")[0]: stat.S_IMODE(file.stat().st_mode) for file in files}


@pytest.mark.parametrize(("folder_mode", "expected"), [(0o755, 0o644), (0o700, 0o600)])
def test_copies_of_images_are_as_readable_as_the_images(local_run, photos, tmp_path, folder_mode, expected):
    photos.chmod(folder_mode)
    job = digits_job(photos, output := tmp_path / "out", steps=1)
    job["stages"]["mae"] = job["stages"]["pre"] | {"objective": MAE, "eval": []}
    local_run(job)
    write_report([str(output)])
    save_picture(task_of(job, output), 1, str(output / "peek.png"))
    names = ("batch.png", "reconstructions", "test", "report.html", "peek.png")
    assert modes_of_copies(output) == dict.fromkeys(names, expected)


def test_copies_are_closed_once_their_images_are(local_run, photos, tmp_path, monkeypatch):
    monkeypatch.setattr("vitrail.jobs.report.page.inside_views", lambda *_: [])
    job = digits_job(photos, output := tmp_path / "out", steps=1)
    local_run(job)
    photos.chmod(0o700)
    write_report([str(output)])
    assert modes_of_copies(output)["report.html"] == 0o600
    local_run(job)
    assert set(modes_of_copies(output).values()) == {0o600}
