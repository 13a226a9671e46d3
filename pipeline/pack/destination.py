"""The folder that `pack` writes to. Nothing there is replaced or removed unless `pack` made it."""

import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.indexing import UNFINISHED
from vitrail.pipeline.pack.writer import shard_name
from vitrail.pipeline.sources import files
from vitrail.pipeline.sources.labels import read_class_names
from vitrail.pipeline.sources.shards import FOLDER, ORIGINS, UNLABELLED

FORMAT = 1
_NOTES = {
    UNFINISHED: b"`vitrail pack` has not finished this folder.\n",
    UNLABELLED: b"These shards were packed with `--label none`.\n",
}
_DRAFT = re.compile(r"\.shard-\d{6,}\.(tar|json)\.[0-9a-f]{32}\.part")


class Destination:
    """The folder that shards are packed into, with the record that `pack` keeps there.

    `record` is what an earlier `pack` noted here: empty, its state alone, or with its `shards` once it finished.
    """

    def __init__(self, url: str) -> None:
        if files.file_at(url):
            raise UserError(f"{storage.redact(url)} is a file. Give a folder for the shards.")
        self.url, self.spool, self._record_url = url, f"{url}/{FOLDER}/spool", f"{url}/{FOLDER}/pack.json"
        self.record = storage.read_json(self._record_url, FORMAT) if files.file_at(self._record_url) else {}
        self.record.pop("format", None)

    def at(self, *parts: str) -> str:
        """Return the location of a path within this folder. Empty parts are ignored."""
        return storage.join(self.url, *filter(None, parts))

    def save_record(self, record: dict[str, Any], readers: storage.Readers) -> None:
        """Store the record, unless it is unchanged."""
        if record != self.record:
            storage.make_folder(self.at(FOLDER), readers)
            storage.write_json(self._record_url, FORMAT, record)
            self.record = record

    def finished_shards(self) -> dict[str, int] | None:
        """Return how many shards each folder has, if an earlier `pack` finished and they are all still there."""
        written: dict[str, int] = self.record.get("shards", {})
        whole = all(
            set(map(shard_name, range(n))) <= set(storage.names(self.at(folder))) for folder, n in written.items()
        )
        return written if written and whole else None

    def holds_shards(self) -> bool:
        """Return whether this folder, or one directly in it, has a tar file."""
        folders = ["", *(name for name in files.list_folder(self.url).folders if name != FOLDER)]
        return any(name.endswith(".tar") for folder in folders for name in storage.names(self.at(folder)))

    def taken(self) -> UserError:
        """Return the error for a folder that already holds other shards."""
        return UserError(
            f"{storage.redact(self.url)} already holds shards that were not packed from these files with these "
            "options. Give another folder, or delete it."
        )

    @contextmanager
    def nothing_left_if_refused(self) -> Iterator[None]:
        """Remove the spool, the record and any new folders if the block raises UserError while there is no shard."""
        own = Path(self.at(FOLDER))
        new = [] if storage.is_remote(self.url) else [path for path in (own, *own.parents) if not path.exists()]
        try:
            yield
        except UserError:
            if not self.holds_shards():
                storage.remove(self.spool)
                storage.remove(self._record_url)
                for path in new:
                    with suppress(OSError):  # something else has been put there since
                        path.rmdir()
            raise

    def expect_room(self, folders: Iterable[str], class_names: list[str] | None) -> None:
        """Raise UserError if a file that `pack` writes, or that would change its shards' meaning, is someone's own."""
        for folder in sorted({"", *folders}):
            if folder and files.file_at(self.at(folder)):
                raise self._in_the_way(self.at(folder))
            for name, note in _NOTES.items():
                url = self.at(folder, name)
                if files.file_at(url) and storage.read(url) != note:
                    raise self._in_the_way(url)
            url = self.at(folder, "classnames.txt")
            if class_names and files.file_at(url) and list(read_class_names(url)) != class_names:
                raise self._in_the_way(url)

    def _in_the_way(self, url: str) -> UserError:
        return UserError(
            f"{storage.redact(url)} is in the way, and is never overwritten. Move it, or pack into another folder."
        )

    def leave_note(self, folder: str, name: str) -> None:
        """Write the marker file `name`, which is UNFINISHED or UNLABELLED, in a split's folder."""
        storage.write(self.at(folder, name), _NOTES[name])

    def remove_drafts(self, folder: str) -> None:
        """Remove the halves of shards that a killed `pack` left."""
        if storage.is_remote(self.url):
            return
        for place in (self.at(folder), self.at(folder, ORIGINS)):
            for draft in Path(place).glob(".shard-*.part"):
                if _DRAFT.fullmatch(draft.name):
                    draft.unlink(missing_ok=True)

    def restrict(self, written: Mapping[str, int], readers: storage.Readers) -> None:
        """Close the shards, and all that names their images, to those who cannot read the source."""
        storage.restrict(self.at(FOLDER), readers)
        for folder, count in written.items():
            for name in (FOLDER, ORIGINS, *map(shard_name, range(count))):
                storage.restrict(self.at(folder, name), readers)
