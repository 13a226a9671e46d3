"""All the checks of a job, on made-up nodes that share this process."""

import json
import shutil
import socket

import pytest
from typer.testing import CliRunner

from tests.jobs.doctor.machines import Here, machine, raising
from tests.jobs.samples import digits_job, save
from tests.servers import free_port
from vitrail.cluster import storage
from vitrail.errors import RunError
from vitrail.jobs.commands.main import app
from vitrail.jobs.doctor import access, decoding, examine, remote, tracking
from vitrail.jobs.doctor.preparation import prepare
from vitrail.jobs.preflight.checks import Check
from vitrail.jobs.settings.job import Tracking
from vitrail.jobs.settings.jobfile import load_job
from vitrail.pipeline.index import indexing

GPU = {"held_gpu": lambda: "0", "open_gpu": lambda *_: "H100", "disagreement": lambda _: 0.0}


@pytest.fixture
def checks(tmp_path_factory, monkeypatch):
    """By name. Node b's agents answer as `odd` says."""
    monkeypatch.setattr(decoding, "ROUND_SECONDS", 0.002)
    monkeypatch.setattr(decoding, "SLOW_SHARE", 0.01)

    def of(job, machines=None, everywhere=None, **odd):
        started = []

        def start(where, gpu):
            usual = {"meeting_place": lambda _: "", "all_reduce": lambda *_: (1.0, "")}
            usual["product_rate"] = lambda _: (550.0 if gpu else 1e-6, True)
            started.append(Here(where, **usual | GPU | (everywhere or {}) | (odd if where.name == "b" else {})))
            return started[-1]

        prepared = job and prepare(load_job(job), str(tmp_path_factory.mktemp("scratch")))
        found = [*examine.on_nodes(prepared, machines or [machine("a"), machine("b")], start)]
        assert all(agent.closed for agent in started)
        return {check.name: check for check in found + ([prepared.check] if prepared else [])}

    return of


def having(status, checks):
    return sorted(name for name, check in checks.items() if check.status == status)


def test_a_sound_job_passes_and_leaves_nothing_and_the_gpu_checks_are_skipped_aloud(checks, digits, tmp_path):
    found = checks(digits_job(digits, tmp_path / "runs/job"))
    assert not having("failed", found) and not list(tmp_path.iterdir())
    assert {"job", "workers", "versions", "data", "output", "all-reduce", "decode"} <= set(having("ok", found))
    assert {"gpu-rate", "gpu-agreement", "compiler"} <= set(having("skipped", found))
    assert all("GPU" in found[name].detail for name in having("skipped", found))


def test_with_no_job_the_machines_alone_are_tried(checks):
    found = checks(None)
    assert {"data", "output"} <= set(having("skipped", found)) and found["decode"].status == "ok"


def test_an_output_that_cannot_be_written_does_not_hide_the_rest(checks, digits, tmp_path):
    (tmp_path / "file").touch()
    found = checks(digits_job(digits, tmp_path / "file/job"))
    assert having("failed", found) == ["output"] and "Choose another place" in found["output"].detail
    assert found["data"].status == found["job"].status == "ok"


def test_a_wrong_bucket_is_named(checks, digits, bucket):
    job = digits_job(digits, f"{bucket}/job")
    assert checks(job)["output"].status == "ok" and not storage.filesystem(bucket)[0].find(bucket)
    job["output"], job["datasets"]["test"] = f"{bucket}x/job", f"{bucket}x/test"
    found = checks(job)
    assert having("failed", found) == ["data", "output"] and found["job"].status == "skipped"
    assert all(f"{bucket}x" in found[name].detail and "bucket" in found[name].detail for name in ("data", "output"))


def test_a_node_with_a_disk_of_its_own_is_named_and_nothing_is_written_there(checks, digits, tmp_path):
    def elsewhere(*paths):
        return access.try_output(*(path.replace("shared", "own") for path in paths))

    found = checks(digits_job(digits, tmp_path / "shared"), try_output=elsewhere)
    assert found["output"].detail.startswith("b: it does not see") and not list(tmp_path.iterdir())


def test_a_node_that_cannot_read_the_data_is_named(checks, digits, tmp_path):
    found = checks(digits_job(digits, tmp_path), try_index=lambda shard, index: access.try_index(f"{shard}x", index))
    assert having("failed", found) == ["data"] and found["data"].detail.startswith("b: test: Cannot read")


def test_a_silent_node_is_named_once_and_the_others_are_still_tried(checks, digits, tmp_path):
    found = checks(digits_job(digits, tmp_path), facts=raising(RunError("no answer came in time")))
    assert having("failed", found) == ["nodes"] and found["nodes"].detail.startswith("b: no answer")
    assert "2 processes on 1 node" in found["all-reduce"].detail


def test_a_draining_node_is_not_asked_and_a_job_for_cpus_opens_no_gpu(checks, digits, tmp_path):
    job = digits_job(digits, tmp_path) | {"resources": {"device": "cpu"}}
    never = raising(AssertionError())
    found = checks(job, [machine("a", gpus=2), machine("b", draining=True)], {"held_gpu": never}, facts=never)
    assert not having("failed", found) and found["nodes"].detail.startswith("b: it is being drained")
    assert found["driver"].status == "skipped" and "gloo" in found["all-reduce"].detail


def test_a_store_that_is_down_is_waited_for_once(checks, digits, tmp_path, monkeypatch):
    monkeypatch.setattr(access, "STORAGE_SECONDS", 0.2)
    url = f"http://127.0.0.1:{free_port()}"
    found = checks(digits_job(digits, tmp_path) | {"datasets": {"train": f"{url}/a.tar", "test": f"{url}/b.tar"}})
    assert having("failed", found) == ["data"] and found["data"].detail.count(".tar") == 1


def test_the_object_store_is_held_to_what_workers_would_take(checks, digits, tmp_path):
    found = checks(digits_job(digits, tmp_path) | {"workers": 2}, [machine("a"), machine("b", store=2**31)])
    assert found["shared-memory"].detail.startswith("b: ") and "need 3,072 MiB" in found["shared-memory"].detail


def test_a_job_that_is_too_large_fails_unless_an_autoscaler_may_help(checks, digits, tmp_path):
    job = digits_job(digits, tmp_path) | {"workers": 5}
    assert "set workers=4" in (found := checks(job))["workers"].detail and having("failed", found) == ["workers"]
    found = checks(job, [machine("a", cpus=0, launched=True)])
    assert found["workers"].status == "warning" and found["decode"].status == "skipped" and not having("failed", found)


def test_a_large_dataset_is_not_indexed(checks, tmp_path, monkeypatch):
    from vitrail.jobs.demo import write_digits

    write_digits(tmp_path)
    for number in (1, 2):
        shutil.copy(tmp_path / "train/shard-000000.tar", tmp_path / f"train/more-{number}.tar")
    monkeypatch.setattr(indexing, "IN_PROCESS_BYTES", 0)
    monkeypatch.setattr(indexing, "TASK_BYTES", 1)
    found = checks(digits_job(tmp_path, tmp_path / "out"))
    assert found["data"].status == "warning" and "train has no index yet" in found["data"].detail


@pytest.mark.parametrize(
    ("resources", "per_core", "words"),
    [
        ({}, {"a": 500, "b": 500}, "The job needs about 3,"),
        ({}, {"a": 500, "b": 200}, "b: decoding gives 4"),
        ({}, {"a": 500, "b": 2}, "b is slower: 0%"),
        ({"decode_nodes": {"role": "decode"}}, {"b": 500}, "decode_nodes: decoding gives 5"),
    ],
)
def test_decoding_is_set_against_what_the_gpus_would_take(checks, digits, tmp_path, resources, per_core, words):
    job = digits_job(digits, tmp_path, model="ViT-B/16", resolution=224, batch_size=512) | {"resources": resources}
    machines = [machine("a", cpus=10, gpus=1), machine("b", cpus=8, gpus=1, labels={"role": "decode"})]
    rates = {name: {"measure": lambda _, rate=rate: decoding.Rate(rate, 64)} for name, rate in per_core.items()}
    check = checks(job, machines, rates.get("a"), **rates["b"])["decode"]
    assert words in check.detail and check.status == ("ok" if "needs" in words else "warning")


def test_a_dead_mlflow_fails_and_its_password_is_not_shown():
    check = tracking.check(Tracking(f"http://user:hunter2@127.0.0.1:{free_port()}"))
    assert check.status == "failed" and "Connection refused" in check.detail and "hunter2" not in check.detail


def test_an_mlflow_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(tracking, "CHILD_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        check = tracking.check(Tracking(f"http://127.0.0.1:{silent.getsockname()[1]}"))
    assert check.status == "failed" and "no answer" in check.detail


def test_an_embedded_store_is_not_made_but_its_place_is_tried(tmp_path):
    assert tracking.check(Tracking(f"sqlite:///{tmp_path}/new/mlflow.db")).status == "ok"
    assert not list(tmp_path.iterdir())
    (tmp_path / "file").touch()
    assert tracking.check(Tracking(f"sqlite:///{tmp_path}/file/mlflow.db")).status == "failed"


def test_a_heads_log_gives_its_whole_lines():
    line = remote.MARK + json.dumps({"name": "nodes", "status": "ok", "detail": "1 node."})
    assert remote.checks_in(f"Ray says\n{line}\n{line[:-5]}") == [Check("nodes", "ok", "1 node.")]


@pytest.mark.parametrize(("status", "code"), [("warning", 0), ("skipped", 0), ("failed", 2)])
def test_only_a_failure_exits_with_2(monkeypatch, status, code):
    monkeypatch.setattr(examine, "examine", lambda *_: [Check("a", "ok", "Fine."), Check("b", status, "\x1b[2J")])
    result = CliRunner().invoke(app, ["doctor", "--json"])
    assert result.exit_code == code
    assert json.loads(result.stdout)["checks"][1] == {"name": "b", "status": status, "detail": "\x1b[2J"}
    result = CliRunner().invoke(app, ["doctor"], color=True)
    assert result.exit_code == code and "\x1b[2J" not in result.stdout and f"1 ok, 1 {status}." in result.stdout


def test_a_bad_job_file_and_a_dead_dashboard_are_failed_checks_too(tmp_path):
    bad = str(save({"name": "job", "stagse": {}}, tmp_path / "job.yaml"))
    for arguments, name in ([bad], "job"), (["--address", f"http://127.0.0.1:{free_port()}"], "head"):
        result = CliRunner().invoke(app, ["doctor", "--json", *arguments])
        [check] = json.loads(result.stdout)["checks"]
        assert (result.exit_code, check["name"], check["status"]) == (2, name, "failed")
