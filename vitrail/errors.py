"""The failures that are reported as a message, those that new workers mend, and the phrases that messages share."""

import difflib
import errno
import traceback
from collections.abc import Iterable


class UserError(Exception):
    """A mistake in the user's settings or data. The message names the file, key, shard or sample. Exit status 2."""


class RunError(Exception):
    """A failure whose cause is known and is no mistake of the user's, such as a full disk. Exit status 1."""


class WorkersLost(Exception):
    """A worker or its node is gone. New workers can carry on from the last checkpoint."""


class Outage(OSError):
    """Storage kept failing in a way that may pass. Its one argument is a message that names the location."""


class NotPlaced(Exception):
    """The cluster had no free room for the workers in time."""


def explained(error: BaseException) -> UserError | RunError:
    """Any error as one to report. Only a bug keeps its traceback. The message may hold a URL's password."""
    if isinstance(error, UserError | RunError):
        return (UserError if isinstance(error, UserError) else RunError)(str(error).strip())
    if isinstance(error, Outage):
        return RunError(f"{error} Run the same command again when the storage is back.")
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return RunError(f"The disk is full: {error}. Free some space, and run the same command again.")
    if isinstance(error, OSError) and error.filename:
        return (UserError if isinstance(error, PermissionError) else RunError)(f"{error.filename}: {error.strerror}")
    return RunError("".join(traceback.format_exception(error)).rstrip())


def exit_status(error: UserError | RunError) -> int:
    return 2 if isinstance(error, UserError) else 1


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the known name nearest to `word`, or lists them all."""
    names = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word.lower(), names, n=1, cutoff=0.5):
        return f"Did you mean `{names[close[0]]}`?"
    return f"Choose from: {', '.join(names.values()) or '(there are none)'}."


def counted(count: float, noun: str) -> str:
    """1 shard, 2,000 classes, 0.5 CPUs."""
    return f"{count:,.12g} {noun}" + ("" if count == 1 else "es" if noun.endswith("s") else "s")
