"""Stores other than `s3://`. `make chaos` also runs a job on emulators of Google's and Azure's, if installed."""

import base64
import contextlib
import importlib.util
import os
import shutil
import socket
import subprocess
import sys

import fsspec
import pytest
import s3fs

from tests import servers
from tests.jobs.executor import LocalRun
from tests.jobs.samples import curve, digits_job, trial_of
from tests.pipeline import numbered
from tests.proxy import proxy
from vitrail.cluster import storage
from vitrail.errors import Outage, UserError
from vitrail.jobs.driver.stopping import Stopped
from vitrail.model.training import checkpoint_store


class Other(s3fs.S3FileSystem):
    """A client that Vitrail knows nothing of, and that keeps listings unless it is told not to."""

    protocol, retries = "other", 1

    def __init__(self, **options):
        super().__init__(config_kwargs={"retries": {"total_max_attempts": 1}}, **options)


@pytest.fixture
def other(bucket):
    fsspec.register_implementation("other", Other, clobber=True)
    yield bucket.replace("s3://", "other://")
    Other.clear_instance_cache()


@pytest.mark.parametrize("scheme", ["s3a", "other"])
def test_what_another_process_writes_is_seen(bucket, other, scheme):
    folder = bucket.replace("s3://", f"{scheme}://") + "/checkpoints"
    for count in (1, 2):
        storage.write(f"{bucket}/checkpoints/step-{count}/file", b"")
        assert len(storage.names(folder)) == count and storage.exists(f"{folder}/step-{count}/file")
    storage.remove(f"{folder}/step-1")
    assert storage.names(folder) == ["step-2"]


def test_any_client_is_retried_and_never_hangs(minio, other, monkeypatch):
    with proxy(minio, failures=0.3) as network:
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        storage.check_writable(other)
        storage.write(f"{other}/file", b"0123456789")
        assert storage.read_ranges([(f"{other}/file", 1, 3)] * 4) == [b"12"] * 4
        assert network.counts["requests"] > 9
        network.frozen = True
        with pytest.raises(Outage, match=f"{other}/file"), storage.patience(0.1):
            storage.read(f"{other}/file")


@pytest.mark.parametrize(("scheme", "package"), [("gs", "gcsfs"), ("az", "adlfs")])
@pytest.mark.parametrize("key", ["output", "data"])
def test_a_store_whose_client_is_missing_is_refused_before_the_job_starts(tmp_path, monkeypatch, scheme, package, key):
    monkeypatch.setitem(sys.modules, package, None)
    job = digits_job(tmp_path, f"{scheme}://bucket/run" if key == "output" else tmp_path)
    job["datasets"]["train"] = f"{scheme}://bucket/train"
    with pytest.raises(UserError, match=f"{scheme}:// URLs need `pip install {package}`"):
        trial_of(job)


@contextlib.contextmanager
def emulator(command, port, package, **variables):
    if not (importlib.util.find_spec(package) and shutil.which(command[0])):
        pytest.skip(f"needs {package} and {command[0]}")

    def listens():
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen(command, env=os.environ | variables, stdout=subprocess.DEVNULL) as server:
        try:
            servers.wait_for(listens, command[0])
            with proxy(f"http://127.0.0.1:{port}") as network:
                yield network
        finally:
            server.kill()


@pytest.fixture
def gs(monkeypatch):
    port = servers.free_port()
    command = ["gcp-storage-emulator", "start", "--host=127.0.0.1", f"--port={port}", "--in-memory", "--quiet"]
    with (
        emulator([*command, "--default-bucket=test"], port, "gcsfs") as network,
        servers.web(lambda request: (404, b"")) as metadata,  # gcsfs asks the machine's service where it runs
    ):
        for name in ("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"):
            monkeypatch.setenv(name, metadata.removeprefix("http://"))
        monkeypatch.setenv("STORAGE_EMULATOR_HOST", network.url)
        monkeypatch.setenv("GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT", "false")  # that needs a service with no emulator
        monkeypatch.setitem(fsspec.config.conf, "gs", {"token": "anon"})
        yield "gs://test", network


@pytest.fixture
def az(monkeypatch):
    port, key = servers.free_port(), base64.b64encode(os.urandom(32)).decode()
    command = ["azurite-blob", f"--blobPort={port}", "--inMemoryPersistence", "--disableTelemetry"]
    with emulator([*command, "--skipApiVersionCheck"], port, "adlfs", AZURITE_ACCOUNTS=f"me:{key}") as network:
        account = f"DefaultEndpointsProtocol=http;AccountName=me;AccountKey={key};BlobEndpoint={network.url}/me;"
        monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", account)
        storage.filesystem("az://test")[0].mkdir("test")
        yield "az://test", network


@pytest.mark.chaos
@pytest.mark.parametrize("store", ["gs", "az"])
def test_a_job_stops_and_resumes_on_an_emulator(request, tmp_path, store):
    root, network = request.getfixturevalue(store)
    for place in (root, tmp_path):
        numbered.dataset(f"{place}/train", [20, 20]), numbered.dataset(f"{place}/test", [10], first=40)
    job, run = digits_job(tmp_path, tmp_path / "run", batch_size=8, checkpoint_every=2), LocalRun()
    run(job)
    job |= {"output": f"{root}/run", "datasets": {name: f"{root}/{name}" for name in ("train", "test")}}
    run.pause_after = 7
    with pytest.raises(Stopped):
        run(job)
    assert checkpoint_store.latest(f"{root}/run/stages/pre/1/checkpoints").step == 7
    network.failures = 0.03
    assert run(job)["status"] == "finished" and network.counts["refused"]
    assert curve(f"{root}/run/stages/pre/1") == curve(tmp_path / "run/stages/pre/1")
    with pytest.raises(UserError, match=f"Cannot write to {store}://absent/run"):
        storage.check_writable(f"{store}://absent/run")
    network.frozen = True
    assert not storage.answers(root, 1)
    network.frozen, network.failures = False, 0
    assert storage.answers(root, 30)
    if store == "az":  # Google's emulator has no conditional writes
        with pytest.raises(FileExistsError):
            storage.create(f"{root}/run/attempts/1", b"mine")
