"""Real servers on this machine, for tests and benchmarks."""

import contextlib
import os
import shutil
import socket
import subprocess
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


def answers(url):
    with contextlib.suppress(OSError), urllib.request.urlopen(url, timeout=2):
        return True
    return False


@contextlib.contextmanager
def minio(folder, host="127.0.0.1"):
    """Serve `folder` as S3, and yield the AWS variables that reach it."""
    program = shutil.which("minio", path=f"{TOOLS}{os.pathsep}{os.environ['PATH']}")
    if not program:
        pytest.skip("needs MinIO: install conda-forge's minio-server")
    address, user, password = f"{host}:{free_port()}", "vitrail", uuid.uuid4().hex
    settings = {"MINIO_ROOT_USER": user, "MINIO_ROOT_PASSWORD": password, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    command = [program, "server", "--quiet", "--address", address, str(folder)]
    with subprocess.Popen(command, env=os.environ | settings, stdout=subprocess.DEVNULL) as server:
        try:
            wait_for(lambda: answers(f"http://{address}/minio/health/cluster"), "MinIO")
            yield {
                "AWS_ENDPOINT_URL": f"http://{address}",
                "AWS_ACCESS_KEY_ID": user,
                "AWS_SECRET_ACCESS_KEY": password,
                "AWS_DEFAULT_REGION": "us-east-1",
            }
        finally:
            server.kill()


def new_bucket():
    from vitrail.cluster import storage

    url = f"s3://test-{uuid.uuid4().hex[:12]}"
    fs, path = storage.filesystem(url)
    fs.mkdir(path)
    return url
