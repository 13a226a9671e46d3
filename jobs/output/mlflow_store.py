"""Where MLflow keeps its runs, and which stores it can use. Nothing here imports MLflow."""

import importlib.metadata
import importlib.util
import os
import re
from pathlib import Path
from urllib.parse import quote, unquote

from vitrail.cluster import storage
from vitrail.errors import UserError

UI_PORT = 5000
_SQLITE = "sqlite:///"
_UNITY_CATALOG = "databricks-uc"
_LONGEST_EXPERIMENT = 500
_SERVICES = ("http", "https", "postgresql", "mysql", "mssql", "databricks", _UNITY_CATALOG, "uc")

ARTIFACTS, SERVED_ARTIFACTS = "mlruns", "mlartifacts"  # beside a SQLite store: MLflow's client's, and its server's

TIMEOUT_VARIABLE, TIMEOUT = "MLFLOW_HTTP_REQUEST_TIMEOUT", 20  # seconds for a request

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
    """Return the job's own URI, else `MLFLOW_TRACKING_URI`, else the embedded store's. SQLite paths become absolute."""
    uri = escaped(configured or os.environ.get("MLFLOW_TRACKING_URI") or sqlite_uri(embedded_file()))
    file = sqlite_file(uri)
    return uri if file is None else sqlite_uri(file) + "".join(uri.partition("?")[1:])


def escaped(uri: str) -> str:
    """Return a server's URL with its password percent-encoded, and make any URI's secrets known to `storage.redact`.

    After a bare `/` in a password, the user's name would be taken for the host.
    """
    shown, parts = storage.redact_url(uri), re.fullmatch(r"(https?://)([^:/?#]*):(.*)@(.*)", uri, re.DOTALL)
    if parts is None or shown.startswith(f"{parts[1]}{parts[2]}:{parts[3]}@"):  # a port, and a path with an `@`
        return uri
    if re.match(r"\d+(/[^?]*)?\?[\w.-]+=", parts[3]):  # a port, and a query with one
        return uri
    return f"{parts[1]}{parts[2]}:{quote(parts[3], safe='%')}@{parts[4]}"


def embedded_file() -> Path:
    """Return the path of the SQLite store that is used when no URI is given."""
    return Path(storage.resolve(os.environ.get("VITRAIL_HOME") or "~/.local/share/vitrail"), "mlflow.db")


def close_embedded_artifacts() -> None:
    """Let no other user into the embedded store's artifacts, which show the images of every job."""
    for name in (ARTIFACTS, SERVED_ARTIFACTS):
        storage.make_folder(str(embedded_file().with_name(name)), storage.OWNER)


def sqlite_uri(file: Path) -> str:
    """Return the `sqlite:///` URI of a database file."""
    return _SQLITE + "".join(quote(letter) if letter in "%?" else letter for letter in str(file))


def sqlite_file(uri: str) -> Path | None:
    """Return the database file that a `sqlite:///` URI names, or None for any other URI."""
    if not uri.startswith(_SQLITE):
        return None
    return Path(storage.resolve(unquote(uri.removeprefix(_SQLITE).partition("?")[0])))


def is_on_this_machine(uri: str) -> bool:
    """Return whether the URI names a file or a folder. Databricks and SageMaker's `arn:` are services with no `://`."""
    is_service = storage.is_remote(uri) or is_databricks(uri) or uri.startswith("arn:")
    return uri.startswith(("sqlite:", "file:")) or not is_service


def is_databricks(uri: str) -> bool:
    """Return whether the URI is `databricks` or `databricks://<profile>`."""
    return uri.partition("://")[0] == "databricks"


def registry_uri(uri: str) -> str:
    """Return `MLFLOW_REGISTRY_URI`, else the tracking store's own registry, which on Databricks is Unity Catalog."""
    own = uri.replace("databricks", _UNITY_CATALOG, 1) if is_databricks(uri) else uri
    return os.environ.get("MLFLOW_REGISTRY_URI") or own


def uses_unity_catalog(uri: str) -> bool:
    """Return whether the models of this tracking store are registered in Unity Catalog."""
    return registry_uri(uri).partition("://")[0] == _UNITY_CATALOG


def check_uri(uri: str, key: str) -> None:
    """Refuse a URI that no MLflow could use. `key` says where it was given."""
    match = re.match(r"([A-Za-z][\w.-]*)(\+\w+)?:", uri)
    scheme = match[1].lower() if match else ""
    if (file := sqlite_file(uri)) and file.name != ":memory:" and not file.is_dir():
        return
    if is_databricks(uri) or scheme == "arn" or (scheme in _SERVICES and "://" in uri):
        return
    if scheme in ("", "file") and os.environ.get("MLFLOW_ALLOW_FILE_STORE", "").lower() in ("true", "1"):
        return
    if scheme not in importlib.metadata.entry_points(group="mlflow.tracking_store").names:
        raise UserError(
            f"{key}: MLflow cannot keep runs in {storage.redact_url(uri)}. Give a server, as in http://host:5000, "
            "or a database, as in sqlite:///mlflow.db, or leave it out for the embedded store."
        )


def client_problem(uri: str) -> str | None:
    """Return why MLflow's client on this machine can never reach a store, if that is so."""
    if uri.startswith(("http://", "https://")) and "?" in uri:  # MLflow would add each request's path to the query
        return (
            "MLflow's client cannot send a URL's query. Give credentials in MLFLOW_TRACKING_USERNAME and "
            "MLFLOW_TRACKING_PASSWORD, or in MLFLOW_TRACKING_TOKEN"
        )
    if uri.startswith("arn:") and not importlib.util.find_spec("sagemaker_mlflow"):
        return "SageMaker's MLflow needs a plug-in where the driver runs: pip install sagemaker-mlflow"
    return None


def check_experiment(uri: str, name: str) -> None:
    """Raise `UserError` if the store would refuse this name for an experiment."""
    if is_databricks(uri) and not name.startswith("/"):
        raise UserError(
            f"tracking.experiment: Databricks takes only an absolute path in the workspace, such as /Shared/{name}."
        )
    if not name.strip() or len(name) > _LONGEST_EXPERIMENT:
        raise UserError(f"tracking.experiment: MLflow takes a name of 1 to {_LONGEST_EXPERIMENT} characters.")


def check_model_name(uri: str, name: str, key: str) -> None:
    """Raise `UserError` if the registry would refuse this model name, which it would do only after the training."""
    if not re.fullmatch(r"(?!\.$|\.\.|\s*$)[^/:]{1,256}", name):
        raise UserError(
            f"{key}: MLflow's registry refuses `{name:.60}`. A name has up to 256 characters, no `/` or `:`, "
            "and more than dots or spaces at its start, such as team-vit."
        )
    if uses_unity_catalog(uri) and not re.fullmatch(r"[^.\s]+\.[^.\s]+\.[^.\s]+", name):
        raise UserError(
            f"{key}: Unity Catalog takes <catalog>.<schema>.<model>, not `{name}`. "
            "For the workspace's own registry, set MLFLOW_REGISTRY_URI=databricks."
        )
