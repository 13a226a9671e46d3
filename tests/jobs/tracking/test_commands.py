"""`vitrail report`, `sync` and `ui` as a user runs them, and the UI in a real browser."""

import os
import socket
import subprocess
import sys

import psutil
import pytest
import requests
from mlflow import MlflowClient

from tests.browser import chromium
from tests.outputs import Output, log_losses
from tests.screenshot import show_job, vitrail_ui
from vitrail.errors import UserError
from vitrail.jobs.commands.tracking import sync, ui
from vitrail.jobs.output import mlflow_store


@pytest.fixture(scope="module")
def link(served_home):
    """What `vitrail ui` prints. It must log neither its token nor a traceback, and Ctrl-C must end it quietly."""
    log = served_home / "ui.log"
    with log.open("w") as file, vitrail_ui(env=os.environ | {"VITRAIL_HOME": str(served_home)}, stderr=file) as link:
        yield link
    assert "Traceback" not in log.read_text() and link.partition("token=")[2] not in log.read_text()


def test_the_ui_admits_only_those_who_have_its_link(link, monkeypatch):
    url, _, token = link.partition("/?token=")
    search = f"{url}/api/2.0/mlflow/experiments/search?max_results=1"
    for page in (url, search, f"{url}/get-artifact?path=batch.png", f"{url}/?token=", f"{url}/?token=é{token}"):
        assert requests.get(page, timeout=60).status_code == 403
    with requests.Session() as session:
        assert token not in session.get(link, timeout=60).url
        assert session.get(search, timeout=60).json()["experiments"]
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", token)
    assert MlflowClient(url).search_experiments()

    [command] = [child for child in psutil.Process().children() if "ui" in child.cmdline()]
    processes = [command, *command.children(recursive=True)]
    listening = [each.laddr for p in processes for each in p.net_connections() if each.status == psutil.CONN_LISTEN]
    assert [f"http://{host}:{port}" for host, port in listening] == [url]
    assert not any(token in f"{each.cmdline()} {each.environ()}" for each in processes)


def test_the_ui_shows_the_job_its_stages_and_a_loss_chart(served_home, link, experiment, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("VITRAIL_HOME", str(served_home))
    kinds = {"pretrain": "pretrain", "pets": "finetune"}
    output = Output(tmp_path, kinds, mlflow_store.tracking_uri(None), experiment, name="b16")
    for shift, stage in enumerate(kinds):
        log_losses(output.start(stage), range(1, 50), shift)
    sync(output.location)
    run_id = output.entry()["mlflow_run_id"]
    assert capfd.readouterr() == (f"MLflow at {output.uri} is up to date: run {run_id}\n", "")

    assert link.startswith("http://127.0.0.1:")
    with chromium() as browser:
        show_job(browser, link, run_id, "train/loss")
        names = [each.text for each in browser.find_elements("css selector", ".ag-row a[href*='/runs/']")]
        assert sorted(names) == ["b16", "pets", "pretrain"]
        assert browser.find_elements("css selector", "h4[title='train/loss']")
        curves = browser.execute_script("return document.querySelector('.js-plotly-plot').data.map(line => line.y)")
        assert {(curve[0], len(curve)) for curve in curves if curve} == {(1, 49), (2, 49)}


def test_the_ui_names_a_missing_store_and_a_taken_port(tmp_path, monkeypatch):
    monkeypatch.setenv("VITRAIL_HOME", str(tmp_path))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        with pytest.raises(UserError, match="no embedded store"):
            ui(taken.getsockname()[1])
        (tmp_path / "mlflow.db").touch()
        with pytest.raises(UserError, match=r"already in use\. Try --port"):
            ui(taken.getsockname()[1])


def test_a_report_is_attached_to_the_jobs_run(server, experiment, tmp_path):
    output = Output(tmp_path, {}, server, experiment)
    done = subprocess.run([sys.executable, "-m", "vitrail.jobs", "report", tmp_path], capture_output=True, text=True)
    assert (done.returncode, done.stdout.split()) == (0, [f"{tmp_path}/report.html", f"{tmp_path}/report.csv"])
    attached = MlflowClient(server).list_artifacts(output.entry()["mlflow_run_id"])
    assert {file.path: file.file_size for file in attached} == {
        name: (tmp_path / name).stat().st_size for name in ("job.yaml", "report.csv", "report.html")
    }
