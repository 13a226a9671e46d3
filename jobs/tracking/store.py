"""Where MLflow keeps its runs, and how its programs are started. Nothing here imports MLflow."""

import os
import sys
from pathlib import Path
from urllib.parse import quote, unquote

from vitrail.cluster import storage

_SQLITE = "sqlite:///"

# By default MLflow reports usage, fetches a catalogue from GitHub and prints advice.
QUIET = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_MODEL_CATALOG_URI": "",
    "MLFLOW_DISABLE_AGENT_HINT": "true",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
}
# The server's job runners take several processes and serve nothing that Vitrail logs.
SERVER_ENVIRONMENT = QUIET | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "PYTHONWARNINGS": "ignore"}


def tracking_uri(configured: str | None) -> str:
    """The job's own URI, else `MLFLOW_TRACKING_URI`, else the embedded store. A SQLite path is made absolute."""
    uri = configured or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(embedded_file())
    file = sqlite_file(uri)
    return uri if file is None else sqlite_uri(file) + "".join(uri.partition("?")[1:])


def embedded_file() -> Path:
    return Path(storage.resolve(os.environ.get("VITRAIL_HOME") or "~/.local/share/vitrail"), "mlflow.db")


def sqlite_uri(file: Path) -> str:
    return _SQLITE + "".join(quote(letter) if letter in "%?" else letter for letter in str(file))


def sqlite_file(uri: str) -> Path | None:
    """The database that a `sqlite:///` URI names; None for any other URI."""
    if not uri.startswith(_SQLITE):
        return None
    return Path(storage.resolve(unquote(uri.removeprefix(_SQLITE).partition("?")[0])))


def server_command(file: Path, port: int) -> list[str]:
    """`mlflow server` on loopback, in one worker. Start it in the database's folder, where it keeps artifacts."""
    options = ["--backend-store-uri", sqlite_uri(file), "--host", "127.0.0.1", "--port", str(port), "--workers", "1"]
    # MLflow passes Ctrl-C on to a worker that already has it, and with a lifespan the second one prints a traceback.
    return [sys.executable, "-m", "mlflow", "server", *options, "--uvicorn-opts", "--log-level warning --lifespan off"]
