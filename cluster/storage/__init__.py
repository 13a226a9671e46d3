"""Files on a local disk or in a store, behind one set of functions.

A location is an absolute path or a URL. Each request to a store is tried again while it fails in a way that may pass,
and then raises `Outage`. Any other failure is the `OSError` that a disk would give, or a `UserError`.
"""

from vitrail.cluster.storage.cache import cache_folder, preferred_cache_folder
from vitrail.cluster.storage.clients import filesystem, retry
from vitrail.cluster.storage.files import (
    begin_read,
    copy,
    create,
    download,
    exists,
    files_below,
    local_copy,
    names,
    open_file,
    read,
    read_json,
    read_ranges,
    remove,
    remove_file,
    staged,
    to_json,
    write,
    write_json,
)
from vitrail.cluster.storage.locations import LENT, is_remote, join, resolve
from vitrail.cluster.storage.permissions import EVERYONE, OWNER, Readers, make_folder, readers_of, restrict
from vitrail.cluster.storage.probes import answers, check_readable, check_writable
from vitrail.cluster.storage.redaction import redact, redact_url
from vitrail.cluster.storage.retries import patience

__all__ = [
    "EVERYONE",
    "LENT",
    "OWNER",
    "Readers",
    "answers",
    "begin_read",
    "cache_folder",
    "check_readable",
    "check_writable",
    "copy",
    "create",
    "download",
    "exists",
    "files_below",
    "filesystem",
    "is_remote",
    "join",
    "local_copy",
    "make_folder",
    "names",
    "open_file",
    "patience",
    "preferred_cache_folder",
    "read",
    "read_json",
    "read_ranges",
    "readers_of",
    "redact",
    "redact_url",
    "remove",
    "remove_file",
    "resolve",
    "restrict",
    "retry",
    "staged",
    "to_json",
    "write",
    "write_json",
]
