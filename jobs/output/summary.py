"""`summary.json`: where each stage of a job stands, and what it scored."""

import copy
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.jobs.output import saved_job
from vitrail.jobs.output.uptime import figures

FORMAT = 1
FILE = "summary.json"

Entry = dict[str, Any]  # the job's, a stage's or a trial's part of the file


def pending(**fields: Any) -> Entry:
    """Return the entry of a stage or trial that has not started."""
    return {"status": "pending", "reused": False, "mlflow_run_id": None, "metrics": {}, **figures([]), **fields}


def read(output: str) -> Entry | None:
    """Return an output's summary, or None if it has none. Another program's file of that name is refused."""
    if not storage.exists(location := storage.join(output, FILE)):
        return None
    content = storage.read_json(location, FORMAT)
    if not content.keys() >= {"name", "id", "status", "tracking", "stages"}:
        raise UserError(f"{storage.redact(location)} was not written by Vitrail. Move it, or choose another `output`.")
    return content


class Summary:
    """The file's content, rewritten atomically at each change. Threads may share it."""

    def __init__(self, output: str, content: Entry) -> None:
        self.output = output
        self._content = content
        self._lock = threading.RLock()
        self.is_ours: Callable[[], bool] = lambda: True  # a driver that has been superseded must leave the file alone

    @classmethod
    def open(cls, output: str) -> Self:
        """Load an output's summary, or raise `UserError` if it has none."""
        if (content := read(output)) is None:
            raise UserError(f"{output} is not a job's output: it has no {FILE}.")
        return cls(output, content)

    @classmethod
    def begin(
        cls, output: str, name: str, kinds: Mapping[str, str], uri: str, experiment: str, job_file: str = saved_job.FILE
    ) -> Self:
        """Write the summary of a job that is starting. An output keeps its `id`, and so its MLflow run, for ever."""
        previous = read(output) or {}
        summary = cls(output, {})
        with summary.edit() as content:
            content.update(
                format=FORMAT,
                name=name,
                id=previous.get("id", uuid.uuid4().hex),
                status="running",
                job_file=job_file,
                tracking={"uri": storage.redact(uri), "experiment": experiment},
                mlflow_run_id=None,
                stages={stage: pending(kind=kind) for stage, kind in kinds.items()},
            )
        return summary

    def snapshot(self) -> Entry:
        """Return a deep copy of the content."""
        with self._lock:
            return copy.deepcopy(self._content)

    @contextmanager
    def edit(self) -> Iterator[Entry]:
        """Yield the content to be changed in place, and save it when the block ends."""
        with self._lock:
            yield self._content
            if self.is_ours():
                storage.write_json(storage.join(self.output, FILE), FORMAT, self._content)

    def note(self, stage: str | None = None, folder: str | None = None, **fields: Any) -> None:
        """Set fields of the trial in `folder`; with no folder, of `stage`; with neither, of the job."""
        with self.edit() as content:
            if folder is not None:
                targets = [entry for entry in entries(content) if entry.get("folder") == folder]
            else:
                targets = [content if stage is None else content["stages"][stage]]
            for entry in targets:
                entry.update(fields)

    def mark_stopped(self) -> None:
        """Record that nothing is running any more. What was running is pending again: the job resumes it."""
        with self.edit() as content:
            for entry in [content, *entries(content)]:
                if entry["status"] == "running":
                    entry.update(status="pending", stopped=True)


def entries(content: Mapping[str, Any]) -> Iterator[Entry]:
    """Yield every stage's entry, each followed by its trials' entries."""
    for stage in content["stages"].values():
        yield stage
        yield from stage.get("trials", ())


def has_started(entry: Mapping[str, Any]) -> bool:
    """Return whether the entry is of a trial that has begun to run, even if it was then stopped."""
    return bool(entry.get("folder") and (entry["status"] != "pending" or entry.get("stopped")))


def trial_folder(output: str, entry: Mapping[str, Any]) -> str:
    """Return where a trial lies now: an output may have been moved or downloaded since its summary was written."""
    return storage.join(output, *entry["folder"].split("/")[-3:])
