"""The fork server and its launcher, with scripts in the place of Ray's worker and of its `setup_worker.py`."""

import json
import os
import subprocess
import sys
from contextlib import closing

import psutil
import pytest

from tests.nodes import is_alive
from tests.servers import wait_for
from vitrail.cluster.ray import embedded, launcher

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")

WORKER = """
import json, os, pathlib, sys
import beside_the_job
facts = {"preloaded": "wave" in sys.modules, "parent": os.getppid(), "folder": os.getcwd(), "arguments": sys.argv[2:]}
facts |= {name: os.environ.get(name) for name in ("LATE", "OF_THE_TASK", "GOMP_SPINCOUNT")}
pathlib.Path("facts.tmp").write_text(json.dumps(facts))
os.rename("facts.tmp", sys.argv[1])
"""
SETUP = "import pathlib, sys; pathlib.Path(sys.argv[-2]).write_text('\"as Ray would\"')"


@pytest.fixture
def server():
    with closing(embedded.fork_server(["wave"])) as server:
        server.start()
        yield server


def launch(server, folder, name="facts.json"):
    """What the process that the raylet asks for finds."""
    for file, code in {"default_worker.py": WORKER, "setup_worker.py": SETUP, "beside_the_job.py": ""}.items():
        (folder / file).write_text(code)
    context = json.dumps({"env_vars": {"OF_THE_TASK": "its own"}})
    arguments = [f"--serialized-runtime-env-context={context}", folder / "default_worker.py", name, "--worker-id=7"]
    env = os.environ | {launcher.VARIABLE: server.name, "LATE": "set since", "PYTHONPATH": str(folder)}
    subprocess.run([sys.executable, launcher.__file__, *arguments], env=env, cwd=folder, check=True)
    wait_for((folder / name).exists, "the process")
    return json.loads((folder / name).read_text())


def test_a_fork_has_the_servers_imports_and_all_else_as_the_raylet_gives_it(server, tmp_path):
    assert launch(server, tmp_path) == {
        "preloaded": True,
        "parent": server.process.pid,
        "folder": str(tmp_path),
        "arguments": ["--worker-id=7"],
        "LATE": "set since",
        "OF_THE_TASK": "its own",
        "GOMP_SPINCOUNT": "2000",
    }
    wait_for(lambda: not server.process.children(), "the fork to be reaped")


def test_without_its_server_a_process_starts_as_usual_until_the_server_is_started_again(server, tmp_path):
    server.process.kill()
    wait_for(lambda: not is_alive(server.process), "its end")
    assert launch(server, tmp_path, "first") == "as Ray would"
    server.start()
    assert launch(server, tmp_path, "second")["parent"] == server.process.pid


def test_a_server_whose_imports_fail_is_not_tried_again(tmp_path):
    with closing(embedded.fork_server(["no_such_module"])) as server:
        server.start()
        failed = server.process
        assert launch(server, tmp_path) == "as Ray would"
        wait_for(lambda: not is_alive(failed), "its end")
        server.start()
        assert server.process is failed


def test_a_request_that_was_given_up_starts_no_second_process(server, tmp_path, monkeypatch):
    launch(server, tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setattr(launcher, "PATIENCE_SECONDS", 0.2)
    server.process.suspend()
    assert not launcher.ask(server.name, [str(tmp_path / "default_worker.py"), "late"])
    server.process.resume()
    assert launch(server, tmp_path, "next")["preloaded"]
    wait_for(lambda: not server.process.children(), "the forks' end")
    assert not (tmp_path / "late").exists()


def test_a_server_follows_a_killed_driver():
    code = "from vitrail.cluster.ray.embedded import *; s = fork_server([]); s.start(); print(s.process.pid); input()"
    with subprocess.Popen([sys.executable, "-uc", code], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as driver:
        server = psutil.Process(int(driver.stdout.readline()))
        driver.kill()
    wait_for(lambda: not is_alive(server), "the server's end")
