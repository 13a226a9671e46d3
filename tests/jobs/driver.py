"""The real command in a process of its own, and ways to hurt it."""

import collections
import contextlib
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil

from tests.nodes import is_alive
from tests.servers import wait_for
from vitrail.cluster import storage
from vitrail.model.training import checkpoint_store

COMMAND = [sys.executable, "-m", "vitrail.jobs"]
REPOSITORY = Path(__file__).parents[2]
ROLES = {  # by their command lines
    "worker": "^ray::RayTrainWorker",
    "reader": "^ray::(Read|IDLE)",
    "mailbox": "^ray::Mailbox",
    "controller": "^ray::(TrainController|SynchronizationActor)",
    "raylet": r"^\S*/raylet ",
    "head": r"^\S*/gcs_server ",
    "agent": r"Agent|agent.*\.py",
    "MLflow's client": "tracking",
    "fork server": "^vitrail-fork-server",
}


def environment(**variables):
    """Workers can import `tests.jobs.networks`, and each uses one thread."""
    return os.environ | {"PYTHONPATH": str(REPOSITORY), "VITRAIL_THREADS": "1", **variables}


def vitrail(*arguments, cwd=None, **variables):
    command = [*COMMAND, *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, env=environment(**variables), capture_output=True, text=True, timeout=600)


def saved_step(output, stage="pre", number=1):
    commit = checkpoint_store.latest(storage.join(str(output), "stages", stage, str(number), "checkpoints"))
    return commit.step if commit else 0


class Driver:
    """`vitrail run`, started in the background. Whatever is left of it is killed when the block ends."""

    def __init__(self, *arguments, popen=subprocess.Popen, **variables):
        self._log = tempfile.NamedTemporaryFile("w+")  # noqa: SIM115
        command, env = [*COMMAND, "run", *map(str, arguments)], environment(**variables)
        self.process = popen(command, env=env, stdout=self._log, stderr=self._log, start_new_session=True)
        self._known = {psutil.Process(self.process.pid)}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill_everything()
        print(self.log)
        self._log.close()

    @property
    def log(self):
        return Path(self._log.name).read_text()

    def family(self):
        """The live processes that the driver has started, and the driver."""
        for process in list(self._known):
            with contextlib.suppress(psutil.NoSuchProcess):
                self._known |= set(process.children(recursive=True))
        self._known = set(filter(is_alive, self._known))
        return self._known

    def roles(self):
        """Its live processes, by what they do."""
        found = collections.defaultdict(list)
        for process in sorted(self.family(), key=lambda process: process.pid):
            with contextlib.suppress(psutil.Error):
                title = " ".join(process.cmdline())
                role = next((role for role, words in ROLES.items() if re.search(words, title)), "other")
                found["driver" if process.pid == self.process.pid else role].append(process)
        return found

    def workers(self):
        return self.roles()["worker"]

    def terminate_everything(self):
        """As Slurm, systemd and a pre-empted machine do."""
        for process in sorted(self.family(), key=lambda process: -process.pid):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.terminate()

    def wait_until(self, condition, what, pause=0.02):
        wait_for(lambda: condition() or self.process.poll() is not None, what, 300, pause)
        assert self.process.poll() is None, f"the job ended before {what}"

    def finish(self, status=0):
        assert self.process.wait(600) == status

    def kill_driver(self):
        self.family()
        self.process.kill()
        self.process.wait()

    def freeze(self):
        frozen = set()
        while fresh := self.family() - frozen:
            for process in fresh:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.suspend()
            frozen |= fresh
        return frozen

    def thaw(self, frozen):
        for process in frozen:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def kill_everything(self):
        for process in self.freeze():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
