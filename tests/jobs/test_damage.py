"""A job goes on from what is sound, and ends with the weights that it would have had."""

import errno
import shutil
from pathlib import Path

import pytest

from tests.jobs.samples import digits_job, finetune
from tests.jobs.test_extension import first_step, job
from tests.model.test_checkpoint import failing, flip
from tests.outputs import data_files
from vitrail.errors import UserError
from vitrail.model.training import checkpoint, checkpoint_store
from vitrail.model.weights.store import open_weights


def damage_newest(stage):
    newest = checkpoint_store.latest(f"{stage['folder']}/checkpoints")
    flip(Path(data_files(newest)[0]), 8000)
    return newest


def test_damaged_weights_are_refused_and_made_again_past_a_damaged_checkpoint(digits, tmp_path, local_run, caplog):
    settings = digits_job(digits, tmp_path, checkpoint_every=5)
    stage = local_run(settings)["stages"]["pre"]
    digest, newest = open_weights(stage["weights"]).digest, damage_newest(stage)
    flip(Path(stage["weights"], "model.safetensors"), -1)
    settings["stages"]["tune"] = finetune(steps=1)
    with pytest.raises(UserError, match=r"model.safetensors is damaged .* delete its folder and run the job"):
        local_run(settings)
    shutil.rmtree(stage["weights"])
    with caplog.at_level("INFO"):
        assert local_run(settings)["status"] == "finished"
    assert f"{newest.location} is damaged" in caplog.text and "Resuming after step 5." in caplog.text
    assert open_weights(stage["weights"]).digest == digest


def test_a_job_finishes_though_no_checkpoint_can_be_saved(digits, tmp_path, local_run, caplog, monkeypatch):
    monkeypatch.setattr(checkpoint.Snapshot, "write", failing(OSError(errno.EIO, "Input/output error")))
    assert local_run(digits_job(digits, tmp_path, checkpoint_every=5))["status"] == "finished"
    assert "step 5 was not saved: [Errno 5] Input/output error" in caplog.text


def test_a_longer_run_does_not_go_on_from_a_damaged_checkpoint(digits, tmp_path, local_run, caplog):
    shorter = local_run(job(digits, tmp_path, steps=10, checkpoint_every=4, keep_checkpoints=3))["stages"]["pre"]
    last = checkpoint_store.latest(f"{shorter['folder']}/checkpoints", upto=6)
    flip(Path(data_files(last)[0]), 8000)
    assert first_step(local_run, job(digits, tmp_path, steps=14))[0] == 5
    assert f"{last.location} is damaged" in caplog.text
