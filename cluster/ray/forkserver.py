"""A process that imports Ray and torch once, so that each process of an embedded Ray starts as a fork of it.

Those imports are most of a worker's start. Here they overlap the driver's own start, and a lost worker's replacement,
the readers and Ray Train's controller need none. A fork that cannot be had costs time only: see `launcher`.
"""

import gc
import importlib
import json
import os
import runpy
import secrets
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from vitrail.cluster.ray import launcher, termination

TITLE = "vitrail-fork-server"
POLL_SECONDS = 0.5


class ForkServer:
    """The driver's handle on the fork server. `variables` are those that `modules` may read as they are imported."""

    def __init__(self, modules: Sequence[str], variables: Mapping[str, str]) -> None:
        self.name = f"{TITLE}-{secrets.token_hex(16)}"
        self._modules, self._variables = modules, variables
        self._child: subprocess.Popen[bytes] | None = None
        self.process: psutil.Process | None = None

    def start(self) -> None:
        """Start the server, unless it is at work or has given up. It takes requests at once, and answers when ready."""
        if self._child and self.process:
            status = self._child.poll()
            if status is None:
                if self.process.status() != psutil.STATUS_STOPPED:
                    return  # it is at work
            elif status >= 0:
                return  # it ended by itself, and not by a signal, so it has given up
        self.close()
        with socket.socket(socket.AF_UNIX) as listener, termination.withheld_from_children():
            listener.bind(f"\0{self.name}")
            listener.listen(socket.SOMAXCONN)
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, str(listener.fileno()), str(os.getpid()), *self._modules],
                env=os.environ | dict(self._variables),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,  # a module that does not import fails again in the worker, which reports it
                pass_fds=[listener.fileno()],
                start_new_session=True,
            )
        self.process = psutil.Process(self._child.pid)

    def close(self) -> None:
        """Kill the server, if it was started."""
        if self._child:
            self._child.kill()
            self._child.wait()


def has_opened_a_gpu() -> bool:
    """Return whether this process has a GPU's device open, after which its forks could not use CUDA.

    No import that we know of opens one.
    """
    opened = (os.path.realpath(f"/proc/self/fd/{number}") for number in os.listdir("/proc/self/fd"))
    return any(path.startswith(("/dev/nvidia", "/dev/kfd", "/dev/dxg")) for path in opened)


def _serve(listener: socket.socket, driver: int) -> Any:
    """Fork for each request, for as long as the driver lives. This returns only in a fork, with its request."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # so that forks leave no zombies
    listener.settimeout(POLL_SECONDS)
    while os.getppid() == driver:
        with suppress(OSError), listener.accept()[0] as connection:
            if launcher.is_same_user(connection) and os.fork() == 0:
                listener.close()
                with suppress(OSError, ValueError), connection.makefile("rb") as lines:
                    request = json.loads(lines.readline())
                    connection.sendall(b"\n")
                    if lines.readline():
                        return request
                os._exit(0)
    os._exit(0)


def _become_worker(arguments: list[str], environment: dict[str, str], folder: str) -> None:
    """Run a Ray worker here, as Ray's own `setup_worker.py` does for an environment of variables, without `exec`."""
    from ray._private.runtime_env.context import RuntimeEnvContext
    from ray._private.utils import update_envs
    from ray._private.workers.setup_worker import parser
    from ray._raylet import AuthenticationTokenLoader, Config  # type: ignore[attr-defined]

    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # when a process ends, the raylet kills its group
    os.chdir(folder)
    os.environ.update(environment)
    sys.path[:] = dict.fromkeys([*environment["PYTHONPATH"].split(os.pathsep), *sys.path])  # now with the job's folder
    options, rest = parser.parse_known_args(arguments)
    update_envs(RuntimeEnvContext.deserialize(options.serialized_runtime_env_context or "{}").env_vars)
    Config.initialize("")  # the token is newer than the server
    AuthenticationTokenLoader.instance().reset_cache()
    sys.argv = rest[next(i for i, argument in enumerate(rest) if argument.endswith(".py")) :]
    runpy.run_path(sys.argv[0], run_name="__main__")


def main() -> None:
    """Run the server. Its arguments are the socket's descriptor, the driver's process ID and the modules to import."""
    descriptor, driver, *modules = sys.argv[1:]
    gc.disable()  # what is imported lives for ever, and a collection in a fork would copy all its pages
    from ray._raylet import setproctitle  # type: ignore[attr-defined]

    setproctitle(TITLE)  # its first call must find the environment where the process began with it
    for module in modules:
        importlib.import_module(module)
    gc.freeze()
    gc.enable()
    if not has_opened_a_gpu():
        _become_worker(**_serve(socket.socket(fileno=int(descriptor)), int(driver)))


if __name__ == "__main__":
    main()
