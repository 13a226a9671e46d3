"""Opening a tracking store, and the limits on what it takes."""

import json
import os
import re
import sqlite3
import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList

from vitrail.cluster import storage
from vitrail.jobs.output.mlflow_store import (
    TIMEOUT,
    TIMEOUT_VARIABLE,
    client_problem,
    close_embedded_artifacts,
    embedded_file,
    registry_uri,
    sqlite_file,
    sqlite_uri,
)
from vitrail.jobs.settings.document import flattened

T = TypeVar("T")

LONGEST_VALUE = 500  # what the oldest servers take, and about what the UI can show
_SLOWEST_UPLOAD = 10**6  # bytes a second
_FOR_TRAINING = {"mlflow.experimentKind": "custom_model_development"}  # or the UI opens on its pages for LLM traces


def open_client(uri: str) -> MlflowClient:
    """Return a client for the store at `uri`. For SQLite, create the file if need be and change to its folder."""
    if file := sqlite_file(uri):
        file.parent.mkdir(parents=True, exist_ok=True)
        os.chdir(file.parent)  # MLflow keeps artifacts under ./mlruns
        if not file.exists():
            _create(file)
        if file == embedded_file():
            close_embedded_artifacts()
    elif problem := client_problem(uri):
        raise MlflowException(problem)
    return MlflowClient(uri, registry_uri=registry_uri(uri))


@contextmanager
def uploading(size: int, answer: Callable[..., None], spare: int = 0) -> Iterator[None]:
    """Give the block's requests, and the driver's wait, time for `size` bytes and `spare` seconds more.

    A server that stores artifacts for its clients answers only once it has passed the whole file on.
    """
    seconds = spare + size // _SLOWEST_UPLOAD
    previous_timeout = os.environ.get(TIMEOUT_VARIABLE) or str(TIMEOUT)
    if not seconds:
        yield
        return
    os.environ[TIMEOUT_VARIABLE] = str(int(previous_timeout) + seconds)  # read at each request
    answer(busy=seconds)
    try:
        yield
    finally:
        os.environ[TIMEOUT_VARIABLE] = previous_timeout
        answer(busy=0)


def _create(file: Path) -> None:
    """Make a store under another name: MLflow cannot recover from a migration that was killed or raced."""
    import sqlalchemy

    def unsynced(connection: sqlite3.Connection, _: object) -> None:
        connection.executescript("PRAGMA synchronous = OFF; PRAGMA journal_mode = MEMORY")

    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, file.name)
        sqlalchemy.event.listen(sqlalchemy.Engine, "connect", unsynced)
        try:
            MlflowClient(sqlite_uri(draft))
        finally:
            sqlalchemy.event.remove(sqlalchemy.Engine, "connect", unsynced)
        with suppress(FileExistsError):
            storage.create(str(file), draft.read_bytes())


def experiment_id(client: MlflowClient, name: str) -> str:
    """Return the id of the named experiment, creating it if there is none."""
    if (experiment := client.get_experiment_by_name(name)) is None:
        try:
            return str(client.create_experiment(name, tags=_FOR_TRAINING))
        except MlflowException:
            if (experiment := client.get_experiment_by_name(name)) is None:  # else another job was first
                raise
    if experiment.lifecycle_stage == "deleted":
        raise MlflowException(f"its experiment {name!r} was deleted. Restore it, or change tracking.experiment")
    return str(experiment.experiment_id)


def every(search: Callable[..., PagedList[T]], *arguments: Any) -> Iterator[T]:
    """Yield the items on all the pages of an MLflow search."""
    token = None
    while True:
        page = search(*arguments, page_token=token)
        yield from page
        token = page.token
        if not token:
            return


def valid_name(name: str) -> str:
    """Return `name` in a form that MLflow takes for a metric, parameter or tag: a harmless relative path."""
    parts = re.sub(r"[^\w\-. /]", "_", name[:240]).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)


def short_text(value: object) -> str:
    """Return a value as text with no secrets, cut to `LONGEST_VALUE` characters."""
    text = storage.redact(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False))
    if len(text) <= LONGEST_VALUE:
        return text
    ending = f"... ({len(text):,} characters)"
    return text[: LONGEST_VALUE - len(ending)] + ending


def texts(values: Mapping[str, Any]) -> dict[str, str]:
    """Flatten nested values into names and short texts that MLflow takes."""
    return {valid_name(key): short_text(value) for key, value in flattened(values).items()}
