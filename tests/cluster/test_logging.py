"""Ray's messages go to a file."""

import logging
from pathlib import Path

import pytest

from vitrail.cluster.ray.logging import diverted


def test_a_line_is_appended_at_once(tmp_path, capfd):
    (file := tmp_path / "ray.log").write_text("earlier\n")
    with diverted(file):
        logging.getLogger("ray").error("a worker is lost")
        assert file.read_text().startswith("earlier\n") and file.read_text().endswith("ray: a worker is lost\n")
    assert capfd.readouterr().err == ""


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
def test_a_log_on_a_full_disk_raises_and_prints_nothing(capfd):
    with diverted(Path("/dev/full")) as log:
        logging.getLogger("ray").error("a worker is lost")
        log.write("a worker's last words\n")
    assert capfd.readouterr().err == ""
