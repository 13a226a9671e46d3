"""The job as it was last run, kept in its output under a name that no file of the user's has."""

import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from vitrail.cluster import storage

FILE = "job.yaml"


def name_in(summary: Mapping[str, Any]) -> str:
    """Return the saved job's file name. A summary that gives none has it as `job.yaml`."""
    return str(summary.get("job_file", FILE))


def as_yaml(content: Mapping[str, Any]) -> str:
    """Return a job's content in the one layout that saved jobs have."""
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True, default_style=None)


def save(output: str, text: str, summary: Mapping[str, Any] | None, source: Path | None) -> str:
    """Write a job's text in its output, and return the file's name.

    `summary` is that of the last run, if any, and `source` is the file that the job was read from. Only the last
    run's copy is replaced, and not once the user has made it their own, by editing it or by running it.
    """
    last = name_in(summary) if summary else None
    spares = (f"job-as-run-{number}.yaml" for number in itertools.count(2))
    for name in itertools.chain([last] if last else [], [FILE, "job-as-run.yaml"], spares):
        location = storage.join(output, name)
        if not storage.exists(location):
            break
        saved_content = _saved_content(storage.read(location))
        if saved_content == yaml.safe_load(text):
            return name
        is_being_run = source is not None and not storage.is_remote(location) and os.path.samefile(source, location)
        if name == last and not is_being_run and saved_content:
            break
    storage.write(location, text.encode())
    return name


def _saved_content(data: bytes) -> dict[str, Any] | None:
    """Return a file's content if it is laid out exactly as a saved job is, with no comment in it."""
    try:
        content = yaml.safe_load(data)
    except (yaml.YAMLError, ValueError):
        return None
    is_saved_job = isinstance(content, dict) and "format" in content and as_yaml(content).encode() == data
    return content if is_saved_job else None
