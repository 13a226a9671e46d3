"""JSON files that carry a checksum of their own content."""

import json
import zlib
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError

KEY = "checksum"


class Damaged(UserError):
    """A stored file is not what was written. Storage that does not answer raises an `OSError` instead."""


def crc32(*pieces: bytes | memoryview) -> str:
    """Return the CRC-32 of the pieces end to end, in hex."""
    value = 0
    for piece in pieces:
        value = zlib.crc32(piece, value)
    return f"{value:08x}"


def write_json(location: str, version: int, content: dict[str, Any]) -> None:
    """Write a JSON file with its format's version and a checksum of its content."""
    content = json.loads(storage.to_json({"format": version} | content))  # as a reader will see it
    storage.write_json(location, version, {"format": version, KEY: ""} | content | {KEY: _checksum_of(content)})


def read_json(location: str, version: int) -> dict[str, Any]:
    """Return a JSON file's content, or raise `Damaged`. A format newer than `version` is refused.

    The checksum, if there is one, is tested first: one flipped bit would make a file look like a newer release's.
    """
    try:
        content: dict[str, Any] = json.loads(storage.read(location))
        is_newer = content["format"] > version
    except (ValueError, KeyError, TypeError, RecursionError):
        raise Damaged(f"{location} is cut short, or is not Vitrail's JSON") from None
    if not holds(content):
        raise Damaged(f"{location} does not match its checksum")
    if is_newer:
        raise UserError(f"{location} has format {content['format']}, and this Vitrail reads up to {version}. Upgrade.")
    return content


def holds(content: dict[str, Any]) -> bool:
    """Return whether the content matches its checksum, or has none, as older files do."""
    return KEY not in content or bool(content[KEY] == _checksum_of(content))


def _checksum_of(content: dict[str, Any]) -> str:
    return crc32(json.dumps({key: value for key, value in content.items() if key != KEY}).encode())
