"""Job files, and what runs them."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

from vitrail.errors import RunError, UserError

__all__ = ["RunError", "UserError", "run"]


def run(
    job: str | os.PathLike[str] | Mapping[str, Any],
    overrides: Sequence[str] = (),
    *,
    address: str | None = None,
    restart: Sequence[str] = (),
) -> dict[str, Any]:
    """Run or resume a job as `vitrail run` does, and return the content of its `summary.json`.

    `job` is the path of a job file, or a mapping with a file's content. Raises `UserError` for a mistake in the
    settings or the data, and `RunError` for another failure whose cause is known.
    """
    from vitrail.jobs.driver.runner import run_job
    from vitrail.jobs.log import printed_by_default
    from vitrail.jobs.settings.jobfile import load_job

    overrides, restart = ([value] if isinstance(value, str) else value for value in (overrides, restart))
    with printed_by_default():
        return run_job(load_job(job, overrides), address=address, restart=restart)
