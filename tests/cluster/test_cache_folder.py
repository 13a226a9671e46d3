"""A node whose cache cannot be written, as in a container with a read-only root."""

import os
import tempfile

import pytest

from tests.jobs.executor import LocalRun
from tests.jobs.samples import digits_job
from tests.pipeline import numbered
from vitrail.cluster import storage
from vitrail.errors import UserError


@pytest.fixture
def spare(tmp_path, monkeypatch):
    """The folder to fall back on. The cache lies below a file, which stops root too."""
    (tmp_path / "file").touch()
    monkeypatch.setenv("VITRAIL_CACHE", str(tmp_path / "file" / "cache"))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    return tmp_path / f"vitrail-cache-{os.getuid()}"


def test_a_job_on_s3_runs_with_its_index_in_a_private_temporary_folder(spare, bucket, tmp_path, monkeypatch):
    monkeypatch.delenv("VITRAIL_CACHE_GB")
    job = digits_job(tmp_path, tmp_path / "run", batch_size=8, steps=2, eval=[])
    numbered.dataset(f"{bucket}/train", [20, 20])
    job["datasets"] = {"train": f"{bucket}/train"}
    assert LocalRun()(job)["status"] == "finished"
    assert any(spare.iterdir()) and spare.stat().st_mode & 0o777 == 0o700
    assert not (spare / "shards").exists()


def test_a_temporary_folder_that_leads_elsewhere_is_not_used(spare, tmp_path):
    spare.symlink_to(tmp_path)
    with pytest.raises(UserError, match="Set VITRAIL_CACHE"):
        storage.cache_folder()


def test_a_tilde_that_no_shell_has_expanded_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("VITRAIL_CACHE", "~/fast")
    assert storage.cache_folder() == tmp_path / "fast"
