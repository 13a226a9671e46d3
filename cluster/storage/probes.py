"""Find out quickly whether a store answers, and whether we may do there what a job needs to."""

import errno
import os
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from vitrail.cluster.storage import files
from vitrail.cluster.storage.locations import HTTP, is_remote, join, scheme
from vitrail.cluster.storage.redaction import redact_url
from vitrail.cluster.storage.retries import describe, patience
from vitrail.errors import Outage, UserError


def answers(location: str, seconds: float) -> bool:
    """Return whether the store that holds a location answers within `seconds`. A refusal is an answer."""
    try:
        with patience(seconds):
            files.read_ranges([(join(location, ".probe"), 0, 1)])
    except Outage:
        return False
    except (OSError, UserError):
        pass
    return True


def check_readable(file: str) -> None:
    """Raise a `UserError` unless a file that is not empty can be read."""
    with _trying("read", file, "s3:GetObject"):
        files.read_ranges([(file, 0, 1)])


def check_writable(folder: str) -> None:
    """Raise a `UserError` unless we may write, list, read and delete in a folder. It is left as it was."""
    if scheme(folder) in (*HTTP, "hf"):
        raise UserError(f"Cannot write to {redact_url(folder)}: {scheme(folder)}:// URLs are for reading only.")
    probe = join(folder, f".probe-{uuid.uuid4().hex}")
    made = [] if is_remote(folder) else [path for path in Path(probe).parents if not os.path.exists(path)]
    try:
        with _trying("write to", folder, "s3:PutObject"):
            files.write(probe, b"Vitrail wrote this file to try its rights. It can be deleted.\n")
        try:
            with _trying("list", folder, "s3:ListBucket"):
                files.names(folder)
            with _trying("read from", folder, "s3:GetObject"):
                files.read(probe)
        except UserError:
            with suppress(OSError):
                files.remove_file(probe)
            raise
        with _trying("delete from", folder, "s3:DeleteObject"):
            files.remove_file(probe)
    finally:
        for path in made:
            with suppress(OSError):  # something else has been put there since
                path.rmdir()


@contextmanager
def _trying(verb: str, location: str, right: str) -> Iterator[None]:
    try:
        yield
    except Outage:
        raise
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            raise
        if not is_remote(location):
            remedy = "Choose another place, or change its permissions or its mount."
        elif isinstance(error, PermissionError):
            remedy = f"This needs {right if scheme(location).startswith('s3') else 'that right'} on that prefix."
        elif location.startswith("s3"):
            remedy = "Check the URL, the bucket's name and AWS_ENDPOINT_URL."
        else:
            remedy = "Check the URL."
        raise UserError(f"Cannot {verb} {redact_url(location)}: {describe(error)}. {remedy}") from None
