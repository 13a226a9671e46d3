"""Real servers on this machine, for tests and benchmarks."""

import contextlib
import http.server
import json
import os
import shutil
import socket
import ssl
import subprocess
import threading
import time
import urllib.request
import uuid
from pathlib import Path

import pytest

TOOLS = Path(__file__).parents[1] / ".tools" / "bin"


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, what, seconds=120, pause=0.1):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, f"waited {seconds} s for {what}"
        time.sleep(pause)
    return value


def answers(url, authority=None):
    trust = ssl.create_default_context(cafile=authority) if authority else None
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2, context=trust):
        return True
    return False


@contextlib.contextmanager
def minio(folder, host="127.0.0.1", certificate=None):
    """Serve `folder` as S3, and yield the AWS variables that reach it. With a `tls.Certificate`, it serves HTTPS."""
    program = shutil.which("minio", path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    if not program:
        pytest.skip("needs MinIO: run `make tools`")
    address, user, password = f"{host}:{free_port()}", "vitrail", uuid.uuid4().hex
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [program, "server", "--quiet", "--address", address, str(folder)]
    url, authority = f"http://{address}", None
    if certificate:
        url, authority = f"https://{address}", str(certificate.authority)
        command += ["--certs-dir", str(certificate.public.parent)]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: answers(f"{url}/minio/health/cluster", authority), "MinIO")
            yield {
                "AWS_ENDPOINT_URL": url,
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_DEFAULT_REGION": "us-east-1",
                **({"AWS_CA_BUNDLE": authority} if authority else {}),
            }
        finally:
            server.kill()


def temporary_keys(bucket, prefix, actions=("ListBucket", "GetObject", "PutObject", "DeleteObject")):
    """AWS variables with keys from MinIO's token service that allow `actions` under one prefix, and nothing else."""
    import botocore.session

    arn = bucket.replace("s3://", "arn:aws:s3:::")
    listing = {"Resource": [arn], "Condition": {"StringLike": {"s3:prefix": [f"{prefix}/*"]}}}
    objects = {"Resource": [f"{arn}/{prefix}/*"]}
    rules = [{"Effect": "Allow", "Action": [f"s3:{a}"], **(listing if a == "ListBucket" else objects)} for a in actions]
    policy = json.dumps({"Version": "2012-10-17", "Statement": rules})
    sts = botocore.session.get_session().create_client("sts", endpoint_url=os.environ["AWS_ENDPOINT_URL"])
    keys = sts.assume_role(RoleArn="arn:aws:iam:::role/any", RoleSessionName="test", Policy=policy)["Credentials"]
    return {
        "AWS_ACCESS_KEY_ID": keys["AccessKeyId"],
        "AWS_SECRET_ACCESS_KEY": keys["SecretAccessKey"],
        "AWS_SESSION_TOKEN": keys["SessionToken"],
    }


@contextlib.contextmanager
def web(answer, certificate=None):
    """A web server's URL. `answer(request)` gives the status and the body, and perhaps headers, for each request."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def respond(self):
            status, body, *headers = answer(self)
            self.send_response(status)
            for name, value in {"Content-Length": len(body), **dict(*headers)}.items():
                self.send_header(name, str(value))
            self.end_headers()
            with contextlib.suppress(OSError):
                self.wfile.write(body * (self.command != "HEAD"))

        do_GET = do_HEAD = do_PUT = respond

        def log_message(self, *_):
            pass

    class Server(http.server.ThreadingHTTPServer):
        request_queue_size = 256

    with Server(("127.0.0.1", 0), Handler) as server:
        if certificate:
            secure = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            secure.load_cert_chain(certificate.public, certificate.private)
            server.socket = secure.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"{'https' if certificate else 'http'}://127.0.0.1:{server.server_address[1]}"
        finally:
            server.shutdown()


def file_in(folder, request, ranges=True):
    """An `answer` for `web` from a folder's files."""
    file = Path(folder, request.path.partition("?")[0].lstrip("/"))
    if not file.is_file():
        return 404, b""
    if ranges and (span := request.headers["Range"]):
        first, last = map(int, span.removeprefix("bytes=").split("-"))
        return (206, file.read_bytes()[first : last + 1]) if first < file.stat().st_size else (416, b"")
    return 200, file.read_bytes()


def new_bucket():
    from vitrail.cluster import storage

    url = f"s3://test-{uuid.uuid4().hex[:12]}"
    fs, path = storage.filesystem(url)
    fs.mkdir(path)
    return url
