"""The rights on a job's data and output: the driver's first, and then each node's."""

import os
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from vitrail.cluster import storage
from vitrail.errors import UserError, counted
from vitrail.jobs.preflight.asking import Agent, ask
from vitrail.jobs.preflight.checks import Check, Finding, by_node, cause, combined
from vitrail.pipeline.index.reader import Index
from vitrail.pipeline.loading.ranges import fetch

STORAGE_SECONDS = 8
SAMPLES = 8


def try_output(output: str, mark: str | None = None) -> None:
    """Raise unless this process can write to the output, and sees the file `mark` that the driver put there.

    A folder that lacks the mark is another folder, and is left alone.
    """
    with storage.patience(STORAGE_SECONDS):
        if mark and not storage.is_remote(output) and not storage.exists(mark):
            raise UserError(f"it does not see the driver's {output}. Use S3, or a folder that all nodes mount.")
        storage.check_writable(output)
        if mark and not storage.exists(mark):
            raise UserError(f"its {output} is not the driver's. Give all nodes the same AWS_ENDPOINT_URL.")


def output(location: str, agents: Mapping[str, Agent]) -> Check:
    """Check that the driver and every node can use the output at `location`."""
    try:
        with _marked(location) as mark:
            done, errors = ask(agents, try_output, lambda _: (location, mark))
    except (OSError, UserError) as error:
        return Check("output", "failed", cause(error))
    findings = by_node({name: ("failed", text) for name, text in errors.items()})
    works = f"{location} can be listed, written, read and cleared by the driver and {counted(len(done), 'node')}."
    return combined("output", findings or [("ok", works)])


@contextmanager
def _marked(folder: str) -> Iterator[str]:
    """Put an empty file in `folder` and yield its location. Afterwards remove it, and any folders made for it."""
    mark = storage.join(folder, f".doctor-{uuid.uuid4().hex}")
    new = [] if storage.is_remote(folder) else [parent for parent in Path(mark).parents if not parent.exists()]
    with storage.patience(STORAGE_SECONDS):
        try:
            storage.write(mark, b"")
            yield mark
        finally:
            storage.remove(mark)
            with suppress(OSError):  # something else has been put there meanwhile
                for made in new:
                    os.rmdir(made)


def try_index(shard: str, index: Index) -> None:
    """Read a few samples from end to end of a dataset, as a worker does."""
    with storage.patience(STORAGE_SECONDS):
        storage.check_readable(shard)
        if not storage.exists(index.files.folder):
            raise UserError(f"it does not see the index {index.folder}. Keep it on S3, or where all nodes mount it.")
        for _ in fetch(index, np.unique(np.linspace(0, index.samples - 1, SAMPLES).astype(np.int64))):
            pass


def data(indexes: Mapping[str, Index], agents: Mapping[str, Agent]) -> list[Finding]:
    """Return findings on whether every node can read each dataset."""
    findings: list[Finding] = []
    for index in dict.fromkeys(indexes.values()):
        names = ", ".join(name for name, other in indexes.items() if other == index)
        done, errors = ask(agents, try_index, lambda _: (index.shard_url(0), index))  # noqa: B023
        failed = by_node({node: ("failed", f"{names}: {text}") for node, text in errors.items()})
        findings += failed or [("ok", f"{names}: read by the driver and {counted(len(done), 'node')}.")]
    return findings
