"""A real `mlflow server` on this machine."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

from tests import servers
from vitrail.jobs.output import mlflow_store


@contextlib.contextmanager
def mlflow_server(folder, port=None, host="127.0.0.1"):
    """Serve the store in `folder`, and yield its URL. Enter again with the same folder and port to restart it."""
    folder, port = Path(folder), port or servers.free_port()
    folder.mkdir(parents=True, exist_ok=True)
    url, log = f"http://{host}:{port}", folder / "server.log"
    command = [
        sys.executable,
        "-m",
        "mlflow",
        "server",
        "--backend-store-uri",
        mlflow_store.sqlite_uri(folder / "mlflow.db"),
    ]
    command += ["--host", host, "--port", str(port), "--allowed-hosts", f"{host}:*,localhost:*", "--workers", "1"]
    command += ["--uvicorn-opts", "--log-level warning --lifespan off"]
    with (
        log.open("a") as output,
        subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | mlflow_store.SERVER_ENVIRONMENT,
            stdout=output,
            stderr=output,
            process_group=0,
        ) as server,
    ):
        try:
            servers.wait_for(lambda: server.poll() is not None or servers.answers(f"{url}/health"), "MLflow", 300)
            assert server.poll() is None, log.read_text()
            yield url
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(server.pid, signal.SIGKILL)
    servers.wait_for(lambda: not servers.answers(f"{url}/health"), "MLflow to end")
