"""The driver's side, against a real server that is well, down, failing or silent."""

import collections
import contextlib
import http.server
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import urllib.error
import urllib.request

import psutil
import pytest
from mlflow import MlflowClient

from tests import servers
from tests.jobs.tracking.test_logged_model import finish
from tests.jobs.tracking.test_runs import all_runs, copy, expected, losses, run_of
from tests.outputs import Output, log_losses
from vitrail.cluster import storage
from vitrail.errors import RunError, UserError
from vitrail.jobs.output import lease, mlflow_store
from vitrail.jobs.tracking import logged_model, mirror
from vitrail.jobs.tracking.sync import sync


class Front(http.server.BaseHTTPRequestHandler):
    """Stands before the real server. Its `fault` is None, `failing`, `silent`, `forgetful` or `slow`."""

    def relay(self):
        front = self.server
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        front.credentials.add(self.headers.get("Authorization"))
        if front.fault == "silent":
            front.closing.wait()
            return
        if front.fault == "slow" and self.path.endswith(".safetensors"):  # as while it passes the file on to S3
            time.sleep(1.5)
            front.delayed = True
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


@pytest.fixture
def sigterms():
    """Those that would have ended this process."""
    seen = collections.UserList()
    seen.handler = lambda number, _: seen.append(number)
    before = signal.signal(signal.SIGTERM, seen.handler)
    yield seen
    signal.signal(signal.SIGTERM, before)


def copiers():
    found = []
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.NoSuchProcess):
            found += [child] if "vitrail.jobs.tracking.copier" in child.cmdline() else []
    return found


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
        [copier] = copiers()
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


def test_a_copier_that_is_killed_or_frozen_is_replaced(tmp_path, sigterms, server, experiment, caplog, monkeypatch):
    monkeypatch.setattr(mirror, "PATIENCE", 120)
    monkeypatch.setattr(mirror, "FROZEN_SECONDS", 0.3)
    output, client = Output(tmp_path, {"pretrain": "pretrain"}, server, experiment), MlflowClient(server)

    def terminate_while_the_exit_waits():
        servers.wait_for(lambda: signal.getsignal(signal.SIGTERM) is not sigterms.handler, "the exit", 10, 0.01)
        signal.raise_signal(signal.SIGTERM)

    with mirror.mirrored(output.summary, server, experiment):
        folder = output.start("pretrain")
        log_losses(folder, range(1, 2500))
        servers.wait_for(copiers, "a copier", pause=0.01)
        copiers()[0].kill()
        servers.wait_for(lambda: output.entry(folder)["mlflow_run_id"], "the run", pause=0.01)
        copiers()[0].suspend()  # amid the steps
        log_losses(folder, range(2000, 2500), shift=1e-7)
        log_losses(folder, [2500])
        output.end(folder)
        output.end()
        threading.Thread(target=terminate_while_the_exit_waits).start()
    assert signal.getsignal(signal.SIGTERM) is sigterms.handler and not sigterms
    assert losses(client, output, folder) == expected(range(1, 2501))
    assert [run.info.status for run in all_runs(client, output)] == ["FINISHED", "FINISHED"]
    assert [warning.partition("MLflow ")[2] for warning in warnings(caplog)] == [
        "was ended by signal 9. Another takes over.",
        "is frozen. Another takes over.",
    ]
    assert not copiers()


def test_a_copier_that_cannot_start_is_given_up_at_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "executable", "/bin/false")
    with pytest.raises(RunError, match="the process that copies to it ended with status 1"):
        sync(Output(tmp_path, {}).location)


def test_an_upload_has_longer_than_other_requests(tmp_path, front, server, experiment, monkeypatch):
    monkeypatch.setattr(logged_model, "_PACKING_SECONDS", 0)
    monkeypatch.setattr(logged_model, "_all_but_python", lambda _, names: names)  # or each module is a request
    monkeypatch.setattr("vitrail.jobs.tracking.client._SLOWEST_UPLOAD", 100)  # so that these weights count as large
    output, packed = Output(tmp_path, {"pretrain": "pretrain"}, front.url, experiment), logged_model.log_model

    def log_model(*arguments):
        monkeypatch.setenv(mlflow_store.TIMEOUT_VARIABLE, "1")
        packed(*arguments)
        assert os.environ.pop(mlflow_store.TIMEOUT_VARIABLE) == "1"

    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    monkeypatch.setattr("vitrail.jobs.tracking.runs.log_model", log_model)
    finish(output, output.start("pretrain", log_model=True))
    front.fault = "slow"
    copy(output)
    client = MlflowClient(server)
    [model] = client.search_logged_models([run_of(client, output).info.experiment_id])
    assert model.status == "READY" and front.delayed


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


def test_the_driver_imports_no_mlflow_and_its_copier_dies_with_it_even_if_frozen(tmp_path):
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
        servers.wait_for(psutil.Process(driver.pid).children, "a copier", pause=0.01)
        [copier] = psutil.Process(driver.pid).children()
        servers.wait_for(lambda: copier.num_threads() > 1, "it to read the summary", pause=0.01)
        copier.suspend()
        driver.kill()

    def gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return copier.status() == psutil.STATUS_ZOMBIE
        return True

    servers.wait_for(gone, "the copier to end", 30)


def test_the_uri_is_the_jobs_then_the_environments_then_the_embedded_store(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VITRAIL_HOME", "home")
    assert mlflow_store.tracking_uri(None) == f"sqlite:///{storage.resolve('home')}/mlflow.db"
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///runs.db?timeout=5")
    assert mlflow_store.tracking_uri(None) == f"sqlite:///{tmp_path}/runs.db?timeout=5"
    assert mlflow_store.tracking_uri("http://127.0.0.1:5000") == "http://127.0.0.1:5000"
