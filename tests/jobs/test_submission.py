"""What is uploaded, what is refused and what `status` shows, with no cluster."""

import contextlib
import http.server
import io
import json
import socket
import subprocess
import sys
import threading
import zipfile

import pytest

from tests.servers import free_port
from vitrail.cluster import jobs_api
from vitrail.errors import RunError, UserError
from vitrail.jobs.settings.jobfile import load_job
from vitrail.jobs.submission import evict, progress, send, upload


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def test_the_code_that_a_factory_reaches_is_taken_and_nothing_else(tmp_path):
    wanted = {
        "model.py": "import json, torch, vitrail.model\nfrom parts import layers\ndef build():\n  import late, absent",
        "late.py": "import model\nraise SystemExit('not to be run')",
        "parts/__init__.py": "",
        "parts/layers.py": "from . import deep\nimport sizes",
        "parts/deep/norm.py": "this is not Python",
        "sizes.py": "",
    }
    clutter = ["train.py", "data/make.py", "parts/w.pt", "parts/.ipynb_checkpoints/a.py", "parts/._layers.py", ".env"]
    write(tmp_path, wanted | dict.fromkeys([*clutter, "parts/venv/pyvenv.cfg", "parts/venv/lib/six.py"], ""))
    (tmp_path / "parts" / "loop").symlink_to(tmp_path / "parts")
    found = upload.named_code(["model:build", "torch.nn:Linear"], tmp_path)
    assert found == {name: tmp_path / name for name in wanted}


def test_code_that_is_missing_or_too_large_is_refused(tmp_path, monkeypatch):
    with pytest.raises(UserError, match="no module `nets`"):
        upload.named_code(["nets.vit:build"], tmp_path)
    write(tmp_path, {"big.py": "#" * 2000})
    monkeypatch.setattr(upload, "MOST_BYTES", 1000)
    with pytest.raises(UserError, match="Install it"):
        upload.named_code(["big:build"], tmp_path)


def test_the_upload_is_a_whole_vitrail_which_can_upload_itself(tmp_path):
    """Unpacked, it is laid out as an installed wheel is: real folders, where a checkout has symlinks."""
    package = upload.archive(upload.own_code())
    zipfile.ZipFile(io.BytesIO(package)).extractall(tmp_path)
    assert (tmp_path / "vitrail/jobs/report/base.html").is_file() and not (tmp_path / "vitrail/model").is_symlink()
    script = "import sys, vitrail.jobs.submission.upload as c; assert c.__file__.startswith(sys.argv[1]); "
    script += "sys.stdout.buffer.write(c.archive(c.own_code()))"
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], cwd=tmp_path) == package


def job(*overrides):
    stage = {"kind": "pretrain", "model": "ViT-Ti/16", "train": "d", "steps": 1}
    return load_job({"name": "j", "output": "/runs/j", "datasets": {"d": "/data"}, "stages": {"s": stage}}, overrides)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("output=runs/j", "output: a relative path"),
        ("datasets.d=~/shards", "datasets.d: a relative path"),
        ("output=s3://key:hunter2@bucket/j", "s3://bucket/j.* credentials"),
        ("tracking.uri=http://me:hunter2@127.0.0.1:1", "MLFLOW_TRACKING_PASSWORD"),
        ("tracking.uri=sqlite:////home/me/mlflow.db", "tracking.uri: .* on this machine"),
    ],
)
def test_what_cannot_work_elsewhere_is_refused_before_connecting(monkeypatch, override, message):
    monkeypatch.setattr(send, "is_this_machine", lambda _: False)
    with pytest.raises(UserError, match=message) as caught:
        send.submit(job(override), f"http://127.0.0.1:{free_port()}")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "uri", ["arn:aws:sagemaker:us-east-1:000000000000:mlflow-tracking-server/t", "databricks", "databricks://profile"]
)
def test_a_hosted_mlflow_is_no_file_store(monkeypatch, uri):
    monkeypatch.setattr(send, "is_this_machine", lambda _: False)
    with pytest.raises(UserError, match="Check --address"):  # it got as far as the dashboard
        send.submit(job(f"tracking.uri={uri}", "tracking.experiment=/Shared/j"), f"http://127.0.0.1:{free_port()}")


def test_this_machine_is_told_from_others():
    assert all(map(send.is_this_machine, ["localhost", "127.0.0.1", "::1", socket.gethostname()]))
    assert not any(map(send.is_this_machine, ["192.0.2.1", "head.invalid"]))


@contextlib.contextmanager
def web_server(status, body):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(status(self.headers))
            self.end_headers()
            self.wfile.write(body[self.path] if isinstance(body, dict) else body)

        def log_message(self, *_):
            pass

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_tunnel_to_a_remote_head_does_not_pass_for_this_machine():
    answer = b'{"ray_version": "2.61.0", "data": {"result": {"result": [{"node_ip": "192.0.2.1"}]}}}'
    with web_server(lambda _: 200, answer) as address, pytest.raises(UserError, match="on this machine"):
        send.submit(job("tracking.uri=sqlite:////home/me/mlflow.db"), address)


def test_addresses_that_are_no_dashboard(monkeypatch):
    monkeypatch.setattr(jobs_api, "GREETING_SECONDS", 0.3)
    for address in ["auto", "ray://127.0.0.1:10001", "127.0.0.1:port", "http://", "http://me:hunter2@127.0.0.1:1"]:
        with pytest.raises(UserError, match="--address") as caught:
            jobs_api.JobsApi(address)
        assert "hunter2" not in str(caught.value)
    with web_server(lambda _: 200, b"<html>") as address, pytest.raises(UserError, match="not a Ray dashboard"):
        jobs_api.JobsApi(address)
    with socket.create_server(("127.0.0.1", 0)) as silent, pytest.raises(UserError, match="timed out"):
        jobs_api.JobsApi(f"127.0.0.1:{silent.getsockname()[1]}")


def test_a_token_file_as_an_editor_saves_it(tmp_path, monkeypatch):
    (tmp_path / "token").write_bytes(b"\xef\xbb\xbfabc\r\n")
    monkeypatch.delenv("RAY_AUTH_TOKEN", raising=False)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    guarded = web_server(lambda sent: 200 if sent["Authorization"] == "Bearer abc" else 403, b'{"ray_version": "2"}')
    unguarded = web_server(lambda sent: 401 if "Authorization" in sent else 200, b'{"ray_version": "2"}')
    for server in (guarded, unguarded):
        with server as address:
            assert jobs_api.JobsApi(address).ray_version == "2"


def test_a_head_that_is_evicted_signals_its_own_running_drivers_and_waits(tmp_path):
    script = "trap 'sleep 0.2; touch \"$0\"; exit' TERM; echo; while :; do sleep 0.05; done"
    cases = {"ours": ("RUNNING", "127.0.0.1"), "ended": ("FAILED", "127.0.0.1"), "elsewhere": ("RUNNING", "192.0.2.1")}
    jobs = [{"status": "RUNNING", "driver_info": None}]  # it has not joined Ray yet
    with contextlib.ExitStack() as stack:
        drivers = {}
        for name, (status, host) in cases.items():
            driver = stack.enter_context(
                subprocess.Popen(["sh", "-c", script, tmp_path / name], stdout=subprocess.PIPE)
            )
            stack.callback(driver.kill)
            driver.stdout.readline()
            drivers[name] = driver
            jobs.append({"status": status, "driver_info": {"node_ip_address": host, "pid": str(driver.pid)}})
        answers = {"/api/version": b'{"ray_version": "2"}', "/api/jobs/": json.dumps(jobs).encode()}
        evict.evict(stack.enter_context(web_server(lambda _: 200, answers)))
        assert [path.name for path in tmp_path.iterdir()] == ["ours"]
        assert drivers["ended"].poll() is drivers["elsewhere"].poll() is None


def submitted(status, exit_code=None, message=""):
    return jobs_api.Submission("j-1", status, message, exit_code, 1000, None, None, {"output": "s3://runs/j"})


def running(data_wait):
    progress = {"step": 40, "steps": 900, "images_per_second": 12345.6, "seconds_left": 3725, "loss": 2.5}
    return {"status": "running", "metrics": {}, "progress": progress | {"data_wait": data_wait}}


REPORT = {
    "time": 1050,
    "accepted": True,
    "summary": {
        "stages": {
            "pre": {"status": "finished", "reused": True, "steps": 7, "metrics": {"val/top1": 0.5, "val/count": 9}},
            "tune": {
                "status": "running",
                "metrics": {},
                "trials": [running(0.4) | {"label": "a"}, running(0.01) | {"label": "b"}],
            },
        }
    },
}


def test_status_has_step_speed_time_left_and_bottleneck():
    lines = [" ".join(line.split()) for line in progress.describe(submitted("running"), REPORT, 1060).split("\n")]
    assert lines[:2] == ["j-1: running for 0:01:00", "output: s3://runs/j"]
    assert lines[-4:] == [
        "pre reused 7 val/top1 50.0%",
        "tune running",
        "a running 40/900 12,346 1:02:05 data (waits 40%) loss 2.5000",
        "b running 40/900 12,346 1:02:05 model (waits 1%) loss 2.5000",
    ]
    assert "last reported 0:10:00 ago" in progress.describe(submitted("running"), REPORT, 1650)


def test_a_killed_drivers_stages_are_not_shown_as_running():
    job = submitted("failed", -9, "last available logs:\nstep 40\n")
    shown = progress.describe(job, REPORT, 1060)
    assert "running" not in shown and "12,346" not in shown and "ended with status -9" in shown
    with pytest.raises(RunError, match="vitrail logs j-1"):
        progress.raise_failure(None, job)


def test_an_unknown_id_asks_for_the_address():
    with pytest.raises(UserError, match="--address"):
        progress.cluster_of("../nothing", None)
