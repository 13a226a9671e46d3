"""An image that does not decode counts once, however often and by whichever worker it is read."""

import io

import pytest
from PIL import Image

from tests.jobs import local
from tests.jobs.samples import digits_job, task_of
from vitrail.jobs.output import journal
from vitrail.jobs.task import Paused
from vitrail.pipeline.pack.writer import write_shards


def pause_and_resume(world, task):
    with pytest.raises(Paused):
        local.run(task, world, pause_after=3)
    local.run(task, world)


def test_two_bad_images_are_two_after_ten_epochs_on_two_workers(tmp_path):
    Image.new("RGB", (8, 8)).save(png := io.BytesIO(), "PNG")
    samples = [(f"s{i}", png.getvalue()[: 45 if i in (3, 9) else None], "png", i % 2) for i in range(64)]
    write_shards(samples, str(tmp_path / "train"))
    task = task_of(digits_job(tmp_path, tmp_path, eval=[], steps=20, log_every=2), tmp_path / "run")
    local.together(2, pause_and_resume, task)
    assert journal.history(task.folder)["data/bad_samples"] == dict.fromkeys(range(2, 21, 2), 2)
