"""Where a node keeps its copies of remote files."""

import functools
import os
import tempfile
from pathlib import Path

from vitrail.errors import UserError


def preferred_cache_folder() -> Path:
    """Return `VITRAIL_CACHE`, or else `~/.cache/vitrail`, whether or not it can be written."""
    return Path(os.path.abspath(os.path.expanduser(os.environ.get("VITRAIL_CACHE") or "~/.cache/vitrail")))


def cache_folder() -> Path:
    """Return a folder that can be written: the preferred one, or else this user's own among the temporary files.

    A container often has a read-only root, and a node need not have the folder that the driver's variable names.
    """
    preferred = preferred_cache_folder()
    if _is_writable(preferred):
        return preferred
    spare = Path(tempfile.gettempdir(), f"vitrail-cache-{os.getuid()}")
    spare.mkdir(mode=0o700, exist_ok=True)
    if spare.is_symlink() or spare.stat().st_uid != os.getuid():  # whoever made it could put their own files there
        raise UserError(
            f"The cache {preferred} cannot be written, and {spare} is not yours. "
            "Set VITRAIL_CACHE to a folder that you can write to."
        )
    return spare


@functools.cache
def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return False
    return True
