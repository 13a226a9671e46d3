"""Serves MLflow's UI to those who have a token. Any user of a machine can reach a port on loopback.

MLflow's application runs in this process, behind the check, so it has no port of its own and the token is passed to
no other process.
"""

import os
import secrets
import socket
import warnings
from contextlib import suppress
from pathlib import Path

import uvicorn
from starlette.requests import HTTPConnection
from starlette.responses import PlainTextResponse, RedirectResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from vitrail.jobs.output import mlflow_store

_REFUSAL = "Open the link that `vitrail ui` printed, with its token. Each start of it prints a new one.\n"


class TokenGate:
    """Lets a request through if it has the token in a cookie, or as a bearer token, as MLflow's clients send it."""

    def __init__(self, app: ASGIApp, token: str, port: int) -> None:
        self._app, self._token = app, token
        self._cookie = f"vitrail-ui-{port}"  # a browser shares its cookies among all the ports of a host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request = HTTPConnection(scope)
        bearer = request.headers.get("authorization", "").removeprefix("Bearer ")
        answer: ASGIApp
        if self._is_token(request.query_params.get("token", "")):
            answer = self._exchange_for_cookie()
        elif self._is_token(request.cookies.get(self._cookie, "")) or self._is_token(bearer):
            answer = self._app
        else:
            answer = PlainTextResponse(_REFUSAL, status_code=403)
        await answer(scope, receive, send)

    def _is_token(self, candidate: str) -> bool:
        return secrets.compare_digest(candidate.encode(errors="replace"), self._token.encode())

    def _exchange_for_cookie(self) -> Response:
        """Return a redirect that takes the token out of the address bar."""
        response = RedirectResponse("/", status_code=303)
        response.set_cookie(self._cookie, self._token, httponly=True, samesite="lax")
        return response


def serve(file: Path, listener: socket.socket, token: str) -> None:
    """Serve the store in `file` on a listening socket, until Ctrl-C."""
    os.chdir(file.parent)  # MLflow keeps artifacts below the working folder
    os.environ.update(mlflow_store.SERVER_ENVIRONMENT | _server_settings(mlflow_store.sqlite_uri(file)))
    warnings.simplefilter("ignore")
    with suppress(KeyboardInterrupt):
        from mlflow.server.fastapi_app import app  # it reads the environment as it is imported

        gate = TokenGate(app, token, listener.getsockname()[1])
        # An access log would hold the token.
        config = uvicorn.Config(gate, log_level="warning", access_log=False, lifespan="off", ws="none")
        uvicorn.Server(config).run([listener])


def _server_settings(uri: str) -> dict[str, str]:
    """Return the variables by which `mlflow server` hands its default options to its application."""
    return {
        "_MLFLOW_SERVER_FILE_STORE": uri,
        "_MLFLOW_SERVER_REGISTRY_STORE": uri,
        "_MLFLOW_SERVER_ARTIFACT_ROOT": "mlflow-artifacts:/",
        "_MLFLOW_SERVER_ARTIFACT_DESTINATION": f"./{mlflow_store.SERVED_ARTIFACTS}",
        "_MLFLOW_SERVER_SERVE_ARTIFACTS": "true",
        "_MLFLOW_SGI_NAME": "uvicorn",
    }
