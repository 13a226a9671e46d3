import shutil
import uuid

import pytest

from tests.mlflow_server import mlflow_server
from tests.outputs import Output
from vitrail.jobs.output import mlflow_store
from vitrail.jobs.tracking.client import open_client
from vitrail.jobs.tracking.mirror import mirror_once


@pytest.fixture(scope="package")
def first_use(tmp_path_factory):
    """An output that was mirrored to a SQLite store that did not exist before, from another working folder."""
    folder = tmp_path_factory.mktemp("first use")
    output = Output(folder / "out", {}, mlflow_store.sqlite_uri(folder / "new 100% home" / "mlflow.db"), "first")
    output.end()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(output.location)
        mirror_once(output.summary, output.uri, output.experiment)
        open_client(output.uri)  # a process's first client decides where artifacts go, and a bare one picks ./mlruns
    return output


@pytest.fixture(scope="package")
def served_home(first_use, tmp_path_factory):
    folder = tmp_path_factory.mktemp("served 100% home")
    shutil.copy(mlflow_store.sqlite_file(first_use.uri), folder)  # saves the migrations
    return folder


@pytest.fixture(scope="package")
def server(served_home):
    with mlflow_server(served_home) as url:
        yield url


@pytest.fixture
def experiment():
    return uuid.uuid4().hex


@pytest.fixture
def keep_working_folder(monkeypatch):
    """For tests that make passes in this process: opening a SQLite store moves to its folder."""
    monkeypatch.chdir(".")
