import errno
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from tests.proxy import proxy
from tests.servers import wait_for
from vitrail.cluster import storage
from vitrail.errors import UserError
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


def test_an_outage_longer_than_a_heartbeat_lasts_does_not_free_the_output(minio, bucket, monkeypatch):
    for name, value in {"HEARTBEAT": 0.3, "REQUEST": 0.5, "STALE": 1}.items():
        monkeypatch.setattr(lease, f"{name}_SECONDS", value)
    told = threading.Event()
    with proxy(minio) as network:
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        with lease.hold(bucket, told.set):
            network.error, began = 500, time.time()
            wait_for(lambda: time.time() - began > 1.5, "the heartbeat to go stale")
            monkeypatch.setattr(lease, "REQUEST_SECONDS", 1e-6)  # the second driver finds the store back first
            wait_for(lambda: time.time() - began > 2.1, "the beat under way to end")
            network.error = None
            assert not lease.is_held(bucket)
            threading.Timer(0.5, setattr, [lease, "REQUEST_SECONDS", 10]).start()
            with pytest.raises(UserError, match="in use by another driver"), lease.hold(bucket, print):
                pass
        assert not told.is_set() and storage.names(f"{bucket}/attempts") == ["1"]


@pytest.mark.parametrize("lacks", [["link"], ["link", "replace"]])
def test_a_mounted_bucket_has_one_driver_too(tmp_path, monkeypatch, lacks):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    for name in lacks:
        monkeypatch.setattr(os, name, unsupported)
    test_one_driver_at_a_time(str(tmp_path))
    with pytest.raises(FileExistsError):
        storage.create(f"{tmp_path}/attempts/1", b"")
    (tmp_path / "attempts/3").touch()  # made, and not yet filled
    assert lease.is_held(str(tmp_path))
    os.utime(tmp_path / "attempts/3", (0, 0))
    with lease.hold(str(tmp_path), print) as attempt:
        assert attempt == 4
