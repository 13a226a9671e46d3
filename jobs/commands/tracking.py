"""`vitrail sync` and `vitrail ui`."""

import logging
import os
import secrets
import socket
from typing import Annotated

import typer

from vitrail.errors import UserError
from vitrail.jobs.output.mlflow_store import UI_PORT

logger = logging.getLogger(__name__)


def sync(output: Annotated[str, typer.Argument(help="A job's output: a folder or a URL.")]) -> None:
    """Catch MLflow up from a job's output, after an outage or a crash."""
    from vitrail.cluster import storage
    from vitrail.jobs.tracking.sync import sync as catch_up

    content = catch_up(storage.resolve(output)).snapshot()
    print(f"MLflow at {content['tracking']['uri']} is up to date: run {content['mlflow_run_id']}")


def ui(port: Annotated[int, typer.Option(min=1, max=65535, help="The port, on loopback.")] = UI_PORT) -> None:
    """Serve the MLflow UI for the embedded store, until Ctrl-C. Only the printed link opens it."""
    from vitrail.jobs.output import mlflow_store
    from vitrail.jobs.tracking.ui import serve

    file = mlflow_store.embedded_file()
    if not file.exists():
        raise UserError(f"There is no embedded store at {file} yet. Run a job first, such as `vitrail demo`.")
    try:
        listener = socket.create_server(("127.0.0.1", port))
    except OSError as error:
        raise UserError(f"Cannot listen on port {port}: {os.strerror(error.errno or 0)}. Try --port.") from None
    mlflow_store.close_embedded_artifacts()
    token = secrets.token_urlsafe(32)
    print(f"http://127.0.0.1:{port}/?token={token}", flush=True)
    logger.info("Serving %s. It starts in some seconds, with the runs under Model training. Ctrl-C ends it.", file)
    with listener:
        serve(file, listener, token)
