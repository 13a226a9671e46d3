"""Keep a local copy of a file no more readable than its source."""

import os
import stat
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from vitrail.cluster.storage.locations import is_remote

_READ, _ENTER = 0o4, 0o1  # as bits of one class of users


@dataclass(frozen=True)
class Readers:
    """Who may read a file beside its owner: everyone, the members of one group, or nobody."""

    everyone: bool = False
    group: int | None = None

    def __and__(self, other: "Readers") -> "Readers":
        """Return those who are among both."""
        if self.everyone:
            return other
        if other.everyone or other == self:
            return self
        return OWNER


EVERYONE, OWNER = Readers(everyone=True), Readers()


def readers_of(sources: Iterable[str], copy: str) -> Readers:
    """Return who may read all of `sources`, and so may read what is made of them at or below `copy`.

    A source is a file or a folder. The folders above it count too, except those that are above `copy` as well, since
    they guard both alike. A source in a store, or one that is gone, is taken to be private.
    """
    seen = set() if is_remote(copy) else set(map(str, Path(copy).resolve().parents))
    readers = EVERYONE
    for source in sources:
        if is_remote(source):
            return OWNER
        try:
            readers &= _allowed(source, _READ)
            paths = [source, os.path.realpath(source)] if os.path.islink(source) else [source]
            for path in paths:
                readers &= _allowed_above(path, seen)
        except OSError:
            return OWNER
        if readers == OWNER:
            break
    return readers


def _allowed_above(path: str, seen: set[str]) -> Readers:
    """Return who may enter the folders above `path` that are not in `seen`, and add those folders to it."""
    readers, parent = EVERYONE, os.path.dirname(os.path.abspath(path))
    if parent not in seen:
        real = Path(parent).resolve()
        for folder in map(str, (real, *real.parents)):
            if folder not in seen:
                readers &= _allowed(folder, _ENTER)
                seen.add(folder)
        seen.add(parent)
    return readers


def _allowed(path: str, bits: int) -> Readers:
    status = os.stat(path)
    if stat.S_ISDIR(status.st_mode):
        bits |= _ENTER
    group_may = ((status.st_mode >> 3) & bits) == bits
    others_may = (status.st_mode & bits) == bits
    if group_may and others_may:
        return EVERYONE
    return Readers(group=status.st_gid) if group_may and not _has_access_list(path) else OWNER


def _has_access_list(path: str | Path) -> bool:
    """Return whether a POSIX ACL applies, in which case the group's bits do not say what the group may do."""
    with suppress(AttributeError, OSError):  # macOS has no such call, and some file systems no attributes
        return "system.posix_acl_access" in os.listxattr(path)
    return False


def restrict(location: str | Path, readers: Readers) -> None:
    """Take all rights to a file or a folder away from those who are not among `readers`. None is ever added.

    A closed folder guards all that lies in it. Nothing is done in a store, whose own policy decides, nor where the
    file is missing, is another user's, or lies on a mount that has no modes.
    """
    if readers.everyone or is_remote(str(location)):
        return
    with suppress(OSError):
        before = stat.S_IMODE(os.stat(location).st_mode)
        mode = before & ~stat.S_IRWXO
        if not _give_to_group(location, readers.group):
            mode &= ~stat.S_IRWXG
        if mode != before:  # even an idle chmod changes the file's stamp, and a shard would be read again for it
            os.chmod(location, mode)


def _give_to_group(path: str | Path, group: int | None) -> bool:
    """Return whether the path now belongs to `group`, and its group bits apply to that group alone."""
    if group is None or _has_access_list(path):
        return False
    try:
        if os.stat(path).st_gid != group:
            os.chown(path, -1, group)
    except OSError:  # we are no member of it
        return False
    return True


def make_folder(location: str, readers: Readers) -> None:
    """Make a local folder and its parents if they are missing, and close the folder to all but `readers`."""
    if not is_remote(location):
        Path(location).mkdir(parents=True, exist_ok=True)
        restrict(location, readers)


def make_empty_file(path: Path, readers: Readers) -> None:
    """Make a new file with the usual mode for `readers`, which nobody else could open at any moment."""
    path.touch(exist_ok=False)
    usual = stat.S_IMODE(path.stat().st_mode)  # the umask cannot be read without changing it for every thread
    path.unlink()
    path.touch(0o600, exist_ok=False)
    if _give_to_group(path, readers.group):
        with suppress(OSError):
            path.chmod(usual & ~stat.S_IRWXO)
