"""Credentials that are late, expire or fall short. The credential service is a mock on loopback."""

import errno
import json
import os
import sys

import pytest

from tests import servers
from tests.pipeline import numbered
from tests.proxy import proxy
from vitrail.cluster import storage
from vitrail.cluster.ray import worker_setup
from vitrail.cluster.storage import retries
from vitrail.errors import UserError
from vitrail.jobs.output import lease
from vitrail.pipeline.index.indexing import open_index
from vitrail.pipeline.sources.shards import Source

ALL = {"ListBucket", "GetObject", "PutObject", "DeleteObject"}


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def role(bucket, monkeypatch, tmp_path):
    """A machine with no keys, whose role may use `own/`. Its credential service gives the statuses in this list."""
    keys, statuses = servers.temporary_keys(bucket, "own"), []
    names = ("AccessKeyId", "SecretAccessKey", "Token")
    document = dict(zip(names, keys.values(), strict=True)) | {"Code": "Success", "Expiration": "2099-01-01T00:00:00Z"}

    def answer(request):
        if request.path.endswith("/security-credentials/"):
            return (statuses.pop(0) if statuses else 200), b"role"
        return 200, json.dumps(document).encode() if request.path.endswith("/role") else b"token"

    storage.write(f"{bucket}/own/file", b"own")
    storage.write(f"{bucket}/lent/file", b"lent")
    monkeypatch.setattr(retries, "FIRST_PAUSE", 0.01)
    with servers.web(answer) as url:
        set_all(monkeypatch, {f"KEPT_{name}": value for name, value in servers.temporary_keys(bucket, "lent").items()})
        set_all(monkeypatch, {"AWS_EC2_METADATA_SERVICE_ENDPOINT": url, "HOME": str(tmp_path)})
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "false")
        monkeypatch.delenv("AWS_ACCESS_KEY_ID")
        monkeypatch.delenv("AWS_SECRET_ACCESS_KEY")
        yield statuses


def test_a_throttled_credential_service_is_asked_again(role, bucket):
    role += [429, 503]
    assert storage.read(f"{bucket}/own/file") == b"own" and not role


def test_a_machine_with_no_role_is_told_so_and_can_get_one_later(role, bucket, monkeypatch):
    monkeypatch.setattr(retries, "FIRST_CONTACT_SECONDS", 0)
    monkeypatch.setattr(retries, "_stores", {})
    role.append(404)
    with pytest.raises(UserError, match=f"{bucket}/own/file: no AWS credentials"):
        storage.read(f"{bucket}/own/file")
    assert storage.read(f"{bucket}/own/file") == b"own"


def as_worker(monkeypatch, driver, node):
    """The variables of a worker that has run the driver's set-up."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "path", list(sys.path))
        patch.setattr(os, "environ", dict(driver))
        set_up = worker_setup.setup_hook()
        patch.setattr(os, "environ", found := dict(node))
        set_up()
    return found


def test_a_worker_keeps_its_role_and_falls_back_on_the_drivers_temporary_keys(role, bucket, monkeypatch):
    lent = {name.removeprefix("KEPT_"): value for name, value in os.environ.items() if name.startswith("KEPT_")}
    set_all(monkeypatch, as_worker(monkeypatch, driver=lent, node={}))
    assert "AWS_ACCESS_KEY_ID" not in os.environ
    assert [storage.read(f"{bucket}/{prefix}/file") for prefix in ("own", "lent", "own")] == [b"own", b"lent", b"own"]
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    assert storage.read(f"{bucket}/lent/file") == b"lent"


def test_a_worker_outlives_the_drivers_temporary_keys(role, bucket, monkeypatch):
    expired = []

    def store(request):
        if "DRIVERKEY" not in request.headers["Authorization"]:
            return 206, b"role"
        return (400, b"<Error><Code>ExpiredToken</Code></Error>") if expired else (206, b"lent")

    lent = {"AWS_ACCESS_KEY_ID": "DRIVERKEY", "AWS_SECRET_ACCESS_KEY": "x", "AWS_SESSION_TOKEN": "y"}
    with servers.web(store) as url:
        set_all(monkeypatch, as_worker(monkeypatch, driver=lent | {"AWS_ENDPOINT_URL": url}, node={}))
        role.append(429)
        assert storage.read_ranges([(f"{bucket}/file", 0, 4)]) == [b"lent"]
        expired.append(True)
        assert storage.read_ranges([(f"{bucket}/file", 0, 4)]) == [b"role"]


def test_what_workers_get_from_the_driver(monkeypatch):
    shared = ["NCCL_DEBUG", "TORCH_NCCL_TRACE_BUFFER_SIZE", "AZURE_STORAGE_ACCOUNT_KEY", "GOOGLE_CLOUD_PROJECT"]
    shared += ["AWS_ACCESS_KEY_ID", "HF_TOKEN", "VITRAIL_STORAGE_SECONDS"]
    own = ["NCCL_SOCKET_IFNAME", "NCCL_IB_HCA", "GOOGLE_APPLICATION_CREDENTIALS", "AWS_ROLE_ARN"]
    driver = dict.fromkeys([*shared, *own, "EDITOR"], "driver")
    assert as_worker(monkeypatch, driver, {}) == dict.fromkeys(shared + own, "driver")
    node = dict.fromkeys([*shared, *own, "AWS_SESSION_TOKEN"], "node")
    assert as_worker(monkeypatch, driver, node) == dict.fromkeys(shared, "driver") | dict.fromkeys(own, "node")


@pytest.fixture
def profile(tmp_path):
    """The variables of a driver whose home has the AWS profile `lab`."""
    (tmp_path / "driver/.aws").mkdir(parents=True)
    settings = f"region = eu-west-3\nendpoint_url = {os.environ.get('AWS_ENDPOINT_URL', 'http://127.0.0.1:9')}\n"
    (tmp_path / "driver/.aws/config").write_text(f"[profile lab]\n{settings}")
    return {"HOME": str(tmp_path / "driver"), "AWS_PROFILE": "lab"}


def test_a_node_without_the_drivers_profile_reaches_its_store_by_its_role(role, bucket, profile, monkeypatch, tmp_path):
    monkeypatch.delenv("AWS_ENDPOINT_URL")
    set_all(monkeypatch, as_worker(monkeypatch, profile, node={"HOME": str(tmp_path)}))
    assert "AWS_PROFILE" not in os.environ and os.environ["AWS_DEFAULT_REGION"] == "eu-west-3"
    assert "AWS_ENDPOINT_URL" in os.environ
    assert storage.read(f"{bucket}/own/file") == b"own"


def test_a_node_that_has_the_drivers_profile_uses_it(profile, monkeypatch):
    assert as_worker(monkeypatch, profile, node={"HOME": profile["HOME"], "AWS_PROFILE": "other"}) == profile


def test_what_leads_nowhere_on_a_node_does_not_hide_its_role(monkeypatch, tmp_path):
    names = ["GOOGLE_APPLICATION_CREDENTIALS", "AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_CONFIG_FILE", "AWS_CA_BUNDLE"]
    driver = dict.fromkeys(names, str(tmp_path / "file")) | {"AWS_CONTAINER_CREDENTIALS_RELATIVE_URI": "/v2/task"}
    assert as_worker(monkeypatch, driver, {}) == {}
    (tmp_path / "file").touch()
    monkeypatch.chdir(tmp_path)
    assert as_worker(monkeypatch, dict.fromkeys(names, "file"), {}) == dict.fromkeys(names, str(tmp_path / "file"))


@pytest.mark.parametrize("call", [storage.exists, storage.read, storage.names, lambda url: storage.write(url, b"")])
def test_an_expired_token_is_named_at_once(minio, bucket, monkeypatch, call):
    with proxy(minio) as network:
        monkeypatch.setenv("AWS_ENDPOINT_URL", network.url)
        network.error = 400
        with pytest.raises(UserError, match=f"{bucket}/file: the AWS credentials have expired"):
            call(f"{bucket}/file")
        assert network.counts["requests"] <= 3  # a HEAD gives no reason, so more is asked


def test_rights_to_one_prefix_are_enough(bucket, monkeypatch):
    set_all(monkeypatch, servers.temporary_keys(bucket, "runs/mine"))
    output = f"{bucket}/runs/mine"
    assert not storage.exists(output) and not storage.exists(f"{output}/file") and storage.names(output) == []
    with pytest.raises(FileNotFoundError):
        storage.read(f"{output}/file")
    with lease.hold(output, print), storage.staged(f"{output}/deep/file") as draft:
        draft.write_bytes(b"1")
    storage.copy(f"{output}/deep/file", f"{output}/copy")
    storage.remove(f"{output}/deep")
    assert storage.exists(output) and storage.names(output) == ["attempts", "copy"]
    with pytest.raises(PermissionError):
        storage.exists(f"{bucket}/runs/other")


@pytest.mark.parametrize("missing", sorted(ALL))
def test_a_missing_right_on_the_output_is_named_before_the_job_starts(bucket, monkeypatch, missing):
    set_all(monkeypatch, servers.temporary_keys(bucket, "run", ALL - {missing}))
    with pytest.raises(UserError, match=f"{bucket}/run: .*s3:{missing}"), lease.hold(f"{bucket}/run", print):
        pass


def test_a_wrong_bucket_or_a_folder_that_cannot_be_written_is_named(bucket, tmp_path):
    with pytest.raises(UserError, match=r"s3://no-such-bucket/run: .*bucket does not exist"):
        storage.check_writable("s3://no-such-bucket/run")
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=f"Cannot write to {tmp_path}/file/run: {os.strerror(errno.ENOTDIR)}"):
        storage.check_writable(f"{tmp_path}/file/run")
    storage.check_writable(f"{tmp_path}/new/run")
    storage.check_writable(f"{bucket}/run")
    assert os.listdir(tmp_path) == ["file"] and not storage.exists(f"{bucket}/run")


def test_shards_that_can_be_listed_but_not_read_are_found_without_a_step(bucket, monkeypatch):
    numbered.dataset(f"{bucket}/data", [2])
    set_all(monkeypatch, servers.temporary_keys(bucket, "data", ["ListBucket"]))
    with pytest.raises(UserError, match=rf"{bucket}/data/0\.tar.*s3:GetObject"):
        open_index(Source((f"{bucket}/data",)), write_under=None)
