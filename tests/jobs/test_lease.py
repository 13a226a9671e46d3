import json
import subprocess
import sys
import threading
import time

import pytest

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.jobs.output import lease


@pytest.fixture(params=["disk", "s3"])
def output(request, tmp_path):
    return str(tmp_path) if request.param == "disk" else request.getfixturevalue("bucket")


def test_one_driver_at_a_time(output):
    with lease.hold(output, lambda: None) as attempt:
        assert attempt == 1 and lease.is_held(output)
        with pytest.raises(UserError, match="in use by another driver"), lease.hold(output, lambda: None):
            pass
    assert not lease.is_held(output)
    with lease.hold(output, lambda: None) as attempt:
        assert attempt == 2


def test_a_dead_process_on_this_host_holds_nothing(tmp_path):
    code = "import os, sys; from vitrail.jobs.output import lease\nwith lease.hold(sys.argv[1], print): os._exit(9)"
    assert subprocess.run([sys.executable, "-c", code, tmp_path]).returncode == 9
    assert (tmp_path / "attempts/1").exists() and not lease.is_held(str(tmp_path))


@pytest.mark.parametrize(("age", "held"), [(5, True), (90, False)])
def test_another_host_holds_it_while_its_heartbeat_is_fresh(tmp_path, age, held):
    owner = {"host": "elsewhere", "pid": 1, "started": 0, "heartbeat": time.time() - age, "released": False}
    storage.write(f"{tmp_path}/attempts/1", json.dumps({"format": 1, **owner}).encode())
    assert lease.is_held(str(tmp_path)) == held


def test_a_superseded_driver_is_told(output, monkeypatch):
    monkeypatch.setattr(lease, "HEARTBEAT_SECONDS", 0.05)
    monkeypatch.setattr(lease, "WATCH_SECONDS", 0.05)
    told = threading.Event()
    with lease.hold(output, told.set):
        monkeypatch.setattr(lease, "STALE_SECONDS", -1)
        with lease.hold(output, lambda: None):
            assert told.wait(10)
