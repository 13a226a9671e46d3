"""The retry policy, against a real S3 server behind a network that fails."""

import itertools
import logging
import os
import threading
import time

import pytest

from tests import servers
from tests.proxy import FAULTS, proxy
from vitrail.cluster import storage
from vitrail.cluster.storage import retries, s3
from vitrail.errors import Outage, UserError


@pytest.fixture(autouse=True)
def short_pauses(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.01)
    monkeypatch.setattr(retries, "LONGEST_PAUSE", 0.2)


@pytest.fixture(scope="module")
def one_proxy(minio):
    with proxy(minio) as between:
        yield between


@pytest.fixture
def network(one_proxy, bucket, monkeypatch):
    storage.write(f"{bucket}/file", b"0123456789")
    monkeypatch.setenv("AWS_ENDPOINT_URL", one_proxy.url)
    one_proxy.counts.clear()
    yield one_proxy
    one_proxy.error, one_proxy.frozen = None, False


def stage(bucket, data=b"staged"):
    with storage.staged(f"{bucket}/new") as draft:
        draft.write_bytes(data)


CALLS = {
    "exists": lambda bucket: storage.exists(f"{bucket}/file"),
    "exists-bucket": storage.exists,
    "names": storage.names,
    "read": lambda bucket: storage.read(f"{bucket}/file"),
    "read_ranges": lambda bucket: storage.read_ranges([(f"{bucket}/file", i, i + 1) for i in range(3)]),
    "begin_read": lambda bucket: storage.begin_read(f"{bucket}/file", 2, 5).result(),
    "open_file": lambda bucket: storage.open_file(f"{bucket}/file").read(),
    "local_copy": lambda bucket: storage.local_copy(f"{bucket}/file", "1"),
    "write": lambda bucket: storage.write(f"{bucket}/new", b"written"),
    "staged": stage,
    "create": lambda bucket: storage.create(f"{bucket}/created", b"created"),
    "copy": lambda bucket: storage.copy(f"{bucket}/file", f"{bucket}/copy"),
    "check_writable": storage.check_writable,
    "remove": lambda bucket: storage.remove(f"{bucket}/file"),
}


@pytest.mark.parametrize(("fault", "value"), [("error", 500), ("error", 503), ("frozen", True)])
def test_every_call_ends_in_an_outage_and_works_afterwards(network, bucket, fault, value):
    setattr(network, fault, value)
    for call in CALLS.values():
        with pytest.raises(Outage, match=f"{bucket}.*: storage failed for [0-9] s"), storage.patience(0.05):
            call(bucket)
    assert not storage.answers(bucket, 0.05)
    setattr(network, fault, None)
    assert storage.answers(bucket, 10) and storage.answers("s3://no-such-bucket/x", 10)
    assert storage.read(f"{bucket}/file") == b"0123456789" or fault == "frozen"  # then its requests may yet arrive


def test_every_call_outlasts_errors_and_cut_answers(network, bucket, monkeypatch):
    faults = itertools.cycle(fault for each in FAULTS for fault in (each, None, None))
    monkeypatch.setattr(network, "next_fault", lambda: next(faults))
    results = {name: call(bucket) for name, call in CALLS.items()}
    assert results["read"] == results["open_file"] == results["local_copy"].read_bytes() == b"0123456789"
    assert results["read_ranges"] == [b"0", b"1", b"2"] and results["names"] == ["file"] and results["exists"]
    assert results["begin_read"] == b"234"
    assert storage.names(bucket) == ["copy", "created", "new"] and storage.read(f"{bucket}/new") == b"staged"


@pytest.mark.parametrize("status", [500, 503])
def test_no_other_layer_retries(network, bucket, monkeypatch, status):
    storage.exists(bucket)
    network.counts.clear()
    monkeypatch.setattr(retries, "FIRST_PAUSE", 60)
    network.error = status
    with pytest.raises(Outage), storage.patience(0.7):
        storage.read_ranges([(f"{bucket}/file", 0, 5)])
    assert network.counts["requests"] <= 2  # the first, and a last one at the deadline


def test_a_read_that_is_cancelled_gives_up_its_place(bucket, minio, monkeypatch):
    with proxy(minio) as network:  # the shared one would count the frozen request among the next test's
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        network.frozen = True
        read = storage.begin_read(f"{bucket}/file", 0, 5)
        servers.wait_for(lambda: retries._stores[bucket]._active, "the request", 5, 0.01)
        assert read.cancel()
        servers.wait_for(lambda: not retries._stores[bucket]._active, "its end", 5, 0.01)


def test_a_large_file_is_retried_part_by_part(network, bucket, monkeypatch, tmp_path):
    monkeypatch.setattr(s3, "PART_BYTES", 5 * 2**20)
    data = os.urandom(11 * 2**20)
    faults = iter([None, "refused", "dropped"])  # two of its three parts
    monkeypatch.setattr(network, "next_fault", lambda: network.counts.update(["requests"]) or next(faults, None))
    stage(bucket, data)
    assert network.counts["requests"] == 1 + 3 + 2 + 1
    fs, path = storage.filesystem(f"{bucket}/new")
    fs.get_file(path, str(tmp_path / "got"))
    assert (tmp_path / "got").read_bytes() == storage.local_copy(f"{bucket}/new", "1").read_bytes() == data


def test_an_upload_that_stops_going_is_dropped_and_named(bucket, minio, monkeypatch, caplog):
    for name, value in {"SILENCE_SECONDS": 0.3, "SLOWEST_TRANSFER": 1e9, "WARN_SILENT": 0.1}.items():
        monkeypatch.setattr(retries, name, value)
    with proxy(minio) as network:
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        relay = network.RequestHandlerClass.relay
        stuck = iter([True])  # the first connection is never read from

        def first_hangs(self, client, server):
            if next(stuck, False):
                servers.wait_for(lambda: network.closed, "the end")
            monkeypatch.setattr(retries, "SILENCE_SECONDS", 30)
            relay(self, client, server)

        monkeypatch.setattr(network.RequestHandlerClass, "relay", first_hangs)
        with storage.patience(60):
            storage.write(f"{bucket}/new", bytes(12 * 2**20))
    (record,) = [record for record in caplog.records if record.levelno == logging.WARNING]
    assert record.name == "vitrail.cluster.storage.retries" and f"{bucket}/new" in record.message
    assert "no answer" in record.message


def test_fewer_requests_go_at_once_while_a_server_throttles(monkeypatch):
    room, counts = threading.Semaphore(4), {"served": 0, "refused": 0}

    def four_at_a_time(request):
        if not (admitted := room.acquire(blocking=False)):
            counts["refused"] += 1
            return 503, b""
        time.sleep(0.01)
        room.release()
        counts["served"] += admitted
        return 206, b"x"

    with servers.web(four_at_a_time) as url:
        assert storage.read_ranges([(f"{url}/file", i, i + 1) for i in range(300)]) == [b"x"] * 300
        assert retries._stores[url].limit < 32
        assert counts["refused"] < 250  # about 75, and over 500 with the limit held at 64
        for _ in range(64):
            room.release()
        storage.read_ranges([(f"{url}/file", i, i + 1) for i in range(640)])
        assert retries._stores[url].limit == retries.CONNECTIONS


def test_an_outage_is_told_once_and_so_is_its_end(network, bucket, monkeypatch, caplog):
    monkeypatch.setattr(retries, "WARN_FAILING", 0)
    caplog.set_level(logging.INFO, "vitrail")
    network.error = 503
    with pytest.raises(Outage, match="reduce your request rate"), storage.patience(1):
        CALLS["read_ranges"](bucket)
    network.error = None
    storage.exists(bucket)
    warning, good_news = caplog.messages
    assert warning.startswith(f"{bucket}/file: storage has failed") and good_news == f"{bucket} answers again."


def test_a_server_that_was_never_there_is_given_up_sooner(monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0.1)
    with pytest.raises(Outage, match="Connect call failed"):
        storage.read(f"http://127.0.0.1:{servers.free_port()}/file")


@pytest.mark.parametrize("text", ["soon", "0", "-1", "inf", "nan"])
def test_patience_must_be_a_number_of_seconds(bucket, monkeypatch, text):
    monkeypatch.setenv("VITRAIL_STORAGE_SECONDS", text)
    with pytest.raises(UserError, match="VITRAIL_STORAGE_SECONDS is"):
        storage.names(bucket)
