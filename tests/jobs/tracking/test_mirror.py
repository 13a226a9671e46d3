"""The driver's side, against a real server that is well, down, failing or silent."""

import contextlib
import http.server
import logging
import subprocess
import sys
import threading
import urllib.error
import urllib.request

import psutil
import pytest
from mlflow import MlflowClient

from tests import servers
from tests.jobs.tracking.test_runs import all_runs, expected, losses, run_of
from tests.outputs import Output, log_losses
from vitrail.cluster import storage
from vitrail.cluster.errors import RunError, UserError
from vitrail.jobs.output import lease
from vitrail.jobs.tracking import mirror, store
from vitrail.jobs.tracking.sync import sync


class Front(http.server.BaseHTTPRequestHandler):
    """Stands before the real server. Its `fault` is None, `failing`, `silent` or `forgetful`."""

    def relay(self):
        front = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        front.credentials.add(self.headers.get("Authorization"))
        if front.fault == "silent":
            front.closing.wait()
            return
        status, answer = 500, b"<html>\nOops\n</html>"
        if front.fault != "failing":
            headers = {"Content-Type": self.headers.get("Content-Type", "application/json")}
            request = urllib.request.Request(front.target + self.path, body or None, headers, method=self.command)
            try:
                response = urllib.request.urlopen(request)
            except urllib.error.HTTPError as error:
                response = error
            with response:
                status, answer = response.status, response.read()
        # The request arrives, and the answer to the first that creates a run or logs a metric is lost.
        kind = "create" if self.path.endswith("runs/create") else "metrics" if b'"metrics"' in body else None
        if front.fault == "forgetful" and kind and kind not in front.lost:
            front.lost.add(kind)
            return
        self.send_response(status)
        self.end_headers()
        self.wfile.write(answer)

    do_GET = do_POST = do_PUT = do_PATCH = relay

    def log_message(self, *_):
        pass


@pytest.fixture
def front(server):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Front) as front:
        vars(front).update(target=server, fault=None, lost=set(), credentials=set(), closing=threading.Event())
        front.url = f"http://127.0.0.1:{front.server_port}"
        threading.Thread(target=front.serve_forever, daemon=True).start()
        yield front
        front.closing.set()
        front.shutdown()


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_steps_arrive_while_the_job_runs_through_an_outage(
    bucket, front, server, experiment, caplog, capfd, monkeypatch
):
    monkeypatch.setattr(mirror, "PATIENCE", 120)  # this machine may be slow
    output, client = Output(f"{bucket}/out", {"pretrain": "pretrain"}, front.url, experiment), MlflowClient(server)
    front.fault = "failing"
    with mirror.mirrored(output.summary, output.uri, experiment):
        folder = output.start("pretrain")
        log_losses(folder, [1, 2])
        servers.wait_for(lambda: warnings(caplog), "the warning")
        assert output.entry()["mlflow_run_id"] is None
        [copier] = (child for child in psutil.Process().children() if "vitrail.jobs.tracking.copier" in child.cmdline())
        copier.terminate()  # as a cluster does to every process of a job that it stops
        front.fault = "forgetful"
        servers.wait_for(lambda: len(front.lost) == 2 and output.entry(folder)["mlflow_run_id"], "the run")
        assert run_of(client, output, folder).info.status == "RUNNING"
        log_losses(folder, [3])
        output.end(folder)
        output.end()
    assert losses(client, output, folder) == expected([1, 2, 3])
    assert [run.info.status for run in all_runs(client, output)] == ["FINISHED", "FINISHED"]
    [warning] = warnings(caplog)
    assert "500" in warning and f"vitrail sync {output.location}" in warning and "\n" not in warning
    assert capfd.readouterr() == ("", "")


def test_a_silent_server_is_left_behind_and_sync_catches_up(tmp_path, front, server, experiment, caplog, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE", 1)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "3600")
    uri = front.url.replace("://", "://ann:hunter2@")
    output, client = Output(tmp_path, {"pretrain": "pretrain"}, uri, experiment), MlflowClient(server)
    front.fault = "silent"
    before = psutil.Process().children()
    with mirror.mirrored(output.summary, uri, experiment):
        log_losses(output.start("pretrain"), [1, 2])
    [warning] = warnings(caplog)
    assert "did not finish answering" in warning and "hunter2" not in warning
    assert psutil.Process().children() == before

    front.fault, front.credentials = None, set()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    sync(output.location)  # the summary still says `running`, as after a kill
    assert front.credentials == {"Basic YW5uOmh1bnRlcjI="}
    assert (output.entry("pretrain")["status"], output.entry("pretrain")["stopped"]) == ("pending", True)
    assert [run.info.status for run in all_runs(client, output)] == ["KILLED", "KILLED"]
    assert losses(client, output, "pretrain") == expected([1, 2])
    assert not lease.is_held(output.location)


def test_sync_fails_in_one_line_when_the_server_is_down(tmp_path):
    output = Output(tmp_path, {}, f"http://127.0.0.1:{servers.free_port()}")
    with pytest.raises(RunError, match=r"^MLflow at http://127.0.0.1:\d+ was not .*: .{,20}Connection refused$"):
        sync(output.location)


def test_sync_leaves_a_live_output_and_a_wrong_folder_alone(tmp_path):
    with pytest.raises(UserError, match="is not a job's output"):
        sync(str(tmp_path))
    assert not list(tmp_path.iterdir())
    output = Output(tmp_path, {})
    with lease.hold(output.location, lambda: None), pytest.raises(UserError, match="in use by another driver"):
        sync(output.location)
    assert output.entry()["status"] == "running"


def test_the_driver_imports_no_mlflow_and_its_copier_dies_with_it(tmp_path):
    output = Output(tmp_path, {}, f"http://127.0.0.1:{servers.free_port()}")
    script = (
        "import sys; from vitrail.jobs.output.summary import Summary\n"
        "from vitrail.jobs.tracking.mirror import mirrored\n"
        "with mirrored(Summary.open(sys.argv[1]), sys.argv[2], 'x'):\n"
        "    print('mlflow' in sys.modules, flush=True); input()"
    )
    command = [sys.executable, "-c", script, output.location, output.uri]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        assert driver.stdout.readline() == b"False\n"
        [copier] = psutil.Process(driver.pid).children()
        driver.kill()

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return copier.status() == psutil.STATUS_ZOMBIE
        return True

    servers.wait_for(gone, "the copier to end", 30)


def test_the_uri_is_the_jobs_then_the_environments_then_the_embedded_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VITRAIL_HOME", "home")
    assert store.tracking_uri(None) == f"sqlite:///{storage.resolve('home')}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///runs.db?timeout=5")
    assert store.tracking_uri(None) == f"sqlite:///{tmp_path}/runs.db?timeout=5"
    assert store.tracking_uri("http://127.0.0.1:5000") == "http://127.0.0.1:5000"
