"""Paths and URLs as text."""

import os
import re
from pathlib import Path

from vitrail.cluster.storage.redaction import redact_url
from vitrail.errors import UserError

S3 = ("s3", "s3a")
HTTP = ("http", "https")
GOOGLE = ("gs", "gcs")
AZURE = ("az", "abfs", "abfss")
LENT = "VITRAIL_DRIVER_"  # on a worker, the start of the names of the driver's temporary AWS keys
_SCHEME = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://")


def is_remote(location: str) -> bool:
    """Return whether a location is a URL, and not a path."""
    return _SCHEME.match(location) is not None


def scheme(location: str) -> str:
    """Return a URL's scheme, such as `s3`, or `file` for a path."""
    match = _SCHEME.match(location)
    return match[1] if match else "file"


def resolve(location: str, base: str | Path = ".") -> str:
    """Return a location in absolute form. `~` is the home folder, and a relative path starts at `base`."""
    if location.startswith("pipe:"):
        # The command is not shown: its arguments may be a token.
        raise UserError("pipe: URLs run a shell, so they are not read. Give a path or an s3:// URL.")
    location = location.removeprefix("file://")
    if not is_remote(location):
        return os.path.abspath(os.path.join(base, os.path.expanduser(location)))
    check_credentials(location)
    return location.rstrip("/")


def check_credentials(url: str) -> None:
    """Refuse a URL that a client would misread, since it would send a piece of the password as the host's name."""
    shown, rest = redact_url(url), url.partition("://")[2]
    if scheme(url) in S3 + GOOGLE + AZURE and re.match(r"[^/]*:.*@", rest, re.DOTALL):
        raise UserError(
            f"{shown}: a bucket's URL cannot hold credentials. Take them out, and set them as variables, such as "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY."
        )
    authority = re.split("[/?#]", rest, maxsplit=1)[0]
    has_password = ":" in authority and not re.fullmatch(r"[^@]*:\d+|\[.*\]", authority)
    if scheme(url) in HTTP and has_password and "@" in rest[len(authority) :]:
        raise UserError(f"{shown}: in a URL with a password, write / as %2F, ? as %3F, # as %23 and @ as %40.")


def join(location: str, *parts: str) -> str:
    """Return a path or URL with `parts` appended, each after a slash."""
    return "/".join([location.rstrip("/"), *parts])
