"""Stores behind TLS, where botocore sends an upload in another way than over plain HTTP."""

import hashlib
import os

import pytest

from tests import servers, tls
from tests.jobs.executor import LocalRun
from tests.jobs.samples import augmented_job, curve
from vitrail.cluster import storage
from vitrail.cluster.storage import s3
from vitrail.errors import UserError
from vitrail.jobs.driver.stopping import Stopped


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    return tls.certificate(tmp_path_factory.mktemp("tls"))


@pytest.fixture(scope="module")
def secure_minio(certificate, tmp_path_factory):
    with servers.minio(tmp_path_factory.mktemp("minio"), certificate=certificate) as variables:
        yield variables


@pytest.fixture
def secure_bucket(secure_minio, monkeypatch):
    for name, value in secure_minio.items():
        monkeypatch.setenv(name, value)
    assert os.environ["AWS_ENDPOINT_URL"].startswith("https://")
    return servers.new_bucket()


def test_a_job_on_s3_over_tls_stops_resumes_and_gives_the_curve_of_a_disk(secure_bucket, drawn, tmp_path):
    job, run = augmented_job(drawn, tmp_path / "run", steps=8), LocalRun()
    run(job)
    for split in ("train", "test"):
        job["datasets"][split] = f"{secure_bucket}/{split}"
        for shard in (drawn / split).glob("*.tar"):
            storage.write(f"{secure_bucket}/{split}/{shard.name}", shard.read_bytes())
    job["output"], run.pause_after = f"{secure_bucket}/run", 3
    with pytest.raises(Stopped):
        run(job)
    assert run(job)["status"] == "finished"
    assert curve(f"{secure_bucket}/run/stages/pre/1") == curve(tmp_path / "run/stages/pre/1")


def test_an_upload_in_parts_arrives_whole(secure_bucket):
    data = bytes(range(251)) * (2 * s3.PART_BYTES // 250)
    with storage.staged(f"{secure_bucket}/large") as draft:
        draft.write_bytes(data)
    assert storage.read(f"{secure_bucket}/large") == data


@pytest.fixture
def strict_store(certificate, monkeypatch):
    """The bodies that a store has accepted. Like several real ones, it takes only a plain body with its SHA-256."""
    accepted = []

    def answer(request):
        if request.headers["Content-Encoding"] or any("checksum" in name.lower() for name in request.headers):
            return 501, b"<Error><Code>NotImplemented</Code></Error>"
        if request.headers["Expect"]:
            request.wfile.write(b"HTTP/1.1 100 Continue\r\n\r\n")
        body = request.rfile.read(int(request.headers["Content-Length"] or 0))
        if request.headers["X-Amz-Content-SHA256"] != hashlib.sha256(body).hexdigest():
            return 400, b"<Error><Code>InvalidArgument</Code></Error>"
        if request.command == "PUT":
            accepted.append(body)
        return 200, b""

    with servers.web(answer, certificate) as url:
        variables = {"AWS_ENDPOINT_URL": url, "AWS_CA_BUNDLE": str(certificate.authority)}
        for name, value in (variables | {"AWS_ACCESS_KEY_ID": "key", "AWS_SECRET_ACCESS_KEY": "secret"}).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("VITRAIL_STORAGE_SECONDS", "60")
        yield accepted


def test_a_store_that_refuses_chunked_bodies_and_new_checksums_is_served(strict_store):
    storage.write("s3://bucket/written", b"first")
    with storage.staged("s3://bucket/staged") as draft:
        draft.write_bytes(b"second")
    assert strict_store == [b"first", b"second"]
    assert storage.read("s3://bucket/written") == b""


def test_an_unknown_authority_is_named_with_the_remedy_and_not_waited_for(strict_store, monkeypatch):
    monkeypatch.delenv("AWS_CA_BUNDLE")
    with pytest.raises(UserError, match=r"s3://bucket/file: .*not trusted \(unable to get .* Set AWS_CA_BUNDLE"):
        storage.write("s3://bucket/file", b"data")
    with pytest.raises(UserError, match=r"/file: .*not trusted \(unable to get .* Set SSL_CERT_FILE"):
        storage.read(f"{os.environ['AWS_ENDPOINT_URL']}/file")
    assert strict_store == []
