"""Put an export's files in a folder, replacing none but those that an earlier export wrote there."""

import hashlib
import shutil
from pathlib import Path

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.model.weights.formats.files import sha256

FORMAT = 1
RECORD_FILE = ".vitrail-export.json"  # for each file that an export wrote, the SHA-256s that it may have


def publish(draft: Path, folder: str) -> None:
    """Copy every file of `draft` into `folder`, or none if one would replace a file that no export made."""
    record_file = storage.join(folder, RECORD_FILE)
    written: dict[str, list[str]] = {}
    if storage.exists(record_file):
        written = storage.read_json(record_file, FORMAT)["sha256"]

    names = sorted(file.name for file in draft.iterdir())
    for name in names:
        digests = {sha256(draft / name)}
        target = storage.join(folder, name)
        if storage.exists(target):
            with storage.open_file(target) as file:
                existing = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
            if existing not in digests and existing not in written.get(name, ()):
                raise UserError(
                    f"The export would overwrite {storage.redact(target)}, which no export wrote or which has been "
                    "changed since. Give another folder."
                )
            digests.add(existing)
        written[name] = sorted(digests)

    # The record comes first, and has the old contents too, so that an export that is cut short can be run again.
    storage.write_json(record_file, FORMAT, {"sha256": written})
    for name in names:
        with storage.staged(storage.join(folder, name)) as place:
            shutil.copyfile(draft / name, place)
