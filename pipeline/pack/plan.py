"""Which image goes into which shard: a global shuffle that is sorted on disk."""

import hashlib
import marshal
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.pack.inputs import Entry
from vitrail.pipeline.pack.options import SHARD_BYTES
from vitrail.pipeline.sources import tar
from vitrail.pipeline.sources.labels import Labels

Numbered = int | tuple[int, ...] | None


class Origin(NamedTuple):
    """Where a group of images comes from: a container, and a folder in it."""

    source: str  # a container's name, or "" for a tree
    folder: str | None  # None for samples and rows


# An image's split, its labels and its entry with any captions from a table; or None if it is left out.
Assign = Callable[[Origin, Entry], tuple[str, Numbered, Entry] | None]


@dataclass(frozen=True)
class PlannedShard:
    """The images of one shard that is still to be written, with their class numbers."""

    split: str
    number: int
    entries: list[Entry]
    labels: list[Numbered]


class Plan:
    """Every image of a source, in a temporary SQLite table, so that memory grows only with the number of folders."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._database = sqlite3.connect("")  # a temporary file, which SQLite removes
        self._database.execute("CREATE TABLE entries (rank BLOB, origin INTEGER, entry BLOB)")
        self.origins: list[Origin] = []
        self.sizes = Counter[int]()  # the images of each origin, by its place in `origins`
        self.captioned = 0  # images that bring a caption along

    def close(self) -> None:
        """Close the table, which deletes its file."""
        self._database.close()

    def add(self, source: str, entries: Iterable[Entry], in_folders: bool) -> None:
        """Add the images of one container or tree. With `in_folders`, each folder is an origin of its own."""
        numbers: dict[str | None, int] = {}
        # An image's rank in the shuffle is a hash of the text of the tuple (seed, source, position).
        front = ascii((self._seed, source, 0)).removesuffix("0)")

        def rows() -> Iterator[tuple[bytes, int, bytes]]:
            for place, entry in enumerate(entries):
                if entry.length > tar.MAX_MEMBER_BYTES:
                    raise UserError(
                        f"{storage.redact(entry.url)} is past the limit of {tar.MAX_MEMBER_BYTES >> 20} MiB."
                    )
                folder = entry.path.rpartition("/")[0] if in_folders else None
                if folder not in numbers:
                    numbers[folder] = len(self.origins)
                    self.origins.append(Origin(source, folder))
                plain = (*entry[:5], tuple(entry.label), *entry[6:]) if isinstance(entry.label, Labels) else entry[:]
                self.sizes[numbers[folder]] += 1
                self.captioned += 1 if entry.caption else 0
                rank = hashlib.blake2b(f"{front}{place})".encode(), digest_size=12).digest()
                yield rank, numbers[folder], marshal.dumps(plain)

        self._database.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows())

    def entries(self, shuffled: bool = False) -> Iterator[tuple[Origin, Entry]]:
        """Yield every image with its origin, in the order in which they were added or in the seed's shuffle."""
        query = "SELECT origin, entry FROM entries"
        if shuffled:
            query += " ORDER BY rank"
        for origin, row in self._database.execute(query):
            entry = Entry._make(marshal.loads(row))
            if isinstance(entry.label, tuple):
                entry = entry._replace(label=Labels(*entry.label))
            yield self.origins[origin], entry

    def shards(self, shard_samples: int, assign: Assign) -> Iterator[PlannedShard]:
        """Yield the shuffled images as shards of one split each: the same on every call, and in every process."""
        filling: dict[str, PlannedShard] = {}
        sizes: dict[str, int] = defaultdict(int)
        for origin, entry in self.entries(shuffled=True):
            if (assigned := assign(origin, entry)) is None:
                continue
            split, label, entry = assigned
            if split not in filling:
                filling[split] = PlannedShard(split, 0, [], [])
            shard = filling[split]
            shard.entries.append(entry)
            shard.labels.append(label)
            sizes[split] += entry.length
            if len(shard.entries) == shard_samples or sizes[split] >= SHARD_BYTES:
                yield shard
                filling[split], sizes[split] = PlannedShard(split, shard.number + 1, [], []), 0
        yield from (filling[split] for split in sorted(filling) if filling[split].entries)
