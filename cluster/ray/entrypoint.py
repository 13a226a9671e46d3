"""How a submitted job starts, and where it can leave word for whoever submitted it.

Ray hands the entry point to a shell, so it is a constant: all that varies is in the uploaded files.
"""

import json
import os
import sys
from pathlib import Path
from typing import Any

STOP_SECONDS = 360  # between SIGTERM and SIGKILL. Ray's default of 3 is too short to save a checkpoint.

_CONFIG = "RAY_JOB_CONFIG_JSON_ENV_VAR"
# What the key `worker_process_setup_hook` becomes. The key itself takes effect only once the driver has started.
_HOOK = "__RAY_WORKER_PROCESS_SETUP_HOOK_ENV_VAR"


def command(module: str) -> str:
    """Return the shell command that runs `module` with the cluster's own Python."""
    # With `exec` no shell is left to die of SIGTERM first.
    return f'exec "${{JOB_PYTHON:-python}}" -m {module}'


def runtime_env(working_dir: str) -> dict[str, Any]:
    """Return the runtime environment of a submitted job whose uploaded files are at `working_dir`."""
    variables = {"RAY_JOB_STOP_WAIT_TIME_S": str(STOP_SECONDS), _HOOK: f"{__name__}.{name_interpreter.__name__}"}
    return {"working_dir": working_dir, "env_vars": variables}


def name_interpreter() -> None:
    """Set JOB_PYTHON to this interpreter, since the `python` on the PATH need not be the one that has Ray.

    Ray calls this in the worker that starts the job's shell.
    """
    os.environ["JOB_PYTHON"] = sys.executable


def enter() -> str:
    """In the driver: free the job's one set-up hook for `connect`, and return the submission's ID."""
    config = json.loads(os.environ[_CONFIG])
    config["runtime_env"]["env_vars"].pop(_HOOK, None)
    os.environ[_CONFIG] = json.dumps(config)
    return str(config["metadata"]["job_submission_id"])


def log_folder(working_dir: Path) -> Path:
    """Return the folder whose files the dashboard serves.

    Uploads, such as `working_dir`, lie in <session>/runtime_resources/working_dir_files/.
    """
    return working_dir.parents[2] / "logs"
