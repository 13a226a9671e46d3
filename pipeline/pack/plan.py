"""Which image goes into which shard: one numbering of the classes, and a global shuffle that is sorted on disk."""

import hashlib
import json
import logging
import sqlite3
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.pack.inputs import Entry, class_layout
from vitrail.pipeline.pack.writer import SHARD_BYTES
from vitrail.pipeline.sources import tar
from vitrail.pipeline.sources.labels import MAX_CLASSES, Label, Labels, plain_name

log = logging.getLogger(__name__)

Numbered = int | tuple[int, ...]


@dataclass(frozen=True)
class PlannedShard:
    split: str
    number: int
    entries: list[Entry]
    labels: list[Numbered]


class Plan:
    """Call `add` for each source, then `settle`, then read `shards`. Memory grows with the classes alone."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._database = sqlite3.connect("")  # a temporary file, which SQLite removes
        self._database.execute("CREATE TABLE entries (rank BLOB, origin INTEGER, entry TEXT)")
        # An origin is a source and a folder in it, or None for its samples that bring their own labels.
        self._origins: dict[tuple[str, str | None], int] = {}
        self._sizes: Counter[int] = Counter()
        self._meaning: dict[int, tuple[str, str | None]] = {}  # origin -> split, class
        self._names: set[str] = set()
        self._largest = -1
        self._number_of: dict[str, int] = {}
        self.samples = self.unlabelled = 0

    def close(self) -> None:
        self._database.close()

    def add(self, source: str, split: str, entries: Iterable[Entry], lone_class: str | None = None) -> None:
        """`lone_class` is the class of the images if none of them is in a folder."""
        folders: dict[str | None, int] = {}

        def rows() -> Iterator[tuple[bytes, int, str]]:
            for place, entry in enumerate(entries):
                if entry.length > tar.MAX_MEMBER_BYTES:
                    raise UserError(
                        f"{storage.redact(entry.url)} is past the limit of {tar.MAX_MEMBER_BYTES >> 20} MiB."
                    )
                if isinstance(entry.label, int) and entry.label < 0:
                    self.unlabelled += 1
                    continue
                folder = entry.path.rpartition("/")[0] if entry.label is None else None
                origin = folders[folder] = self._origins.setdefault((source, folder), len(self._origins))
                self._sizes[origin] += 1
                self._note(entry.label)
                rank = hashlib.blake2b(ascii((self._seed, source, place)).encode(), digest_size=12).digest()
                yield rank, origin, json.dumps(entry)

        self._database.executemany("INSERT INTO entries VALUES (?, ?, ?)", rows())
        layout = class_layout(folder for folder in folders if folder is not None)
        if not any(name for _, name in layout.values()):
            layout = dict.fromkeys(layout, ("", lone_class))
        for folder, origin in folders.items():
            its_split, name = ("", None) if folder is None else layout[folder]
            name = plain_name(name or "") or None
            if folder is None or name is not None:
                self._meaning[origin] = (its_split or split, name)
                self._note(name)
                self.samples += self._sizes[origin]
            else:
                self.unlabelled += self._sizes[origin]

    def _note(self, label: Label | None) -> None:
        for value in label.values if isinstance(label, Labels) else [label]:
            if isinstance(value, str):
                self._names.add(value)
            elif value is not None:
                self._largest = max(self._largest, value)

    @property
    def splits(self) -> list[str]:
        return sorted({split for split, _ in self._meaning.values()})

    def settle(self, where: str, given: Sequence[str] | None, others: set[str]) -> Sequence[str] | None:
        """Number the classes, and return their names. `given` came with the data; `others` are sibling splits'."""
        if not self.samples:
            raise UserError(
                f"No image in {where} has a class. Expected <class>/<image>.jpg, <split>/<class>/<image>.jpg, "
                "or WebDataset shards with labels (--label picks the field)."
            )
        if self._names and self._largest >= 0:
            raise UserError(f"{where} mixes class numbers with class names, such as {min(self._names)!r}.")
        if given and self._largest >= len(given):
            raise UserError(f"{where} has the label {self._largest}, but names only {len(given)} classes.")
        if self.unlabelled:
            log.warning(
                "%s images are in no class folder or have a negative label. They are left out.", self.unlabelled
            )
        if not self._names:
            return given
        names = given if given and self._names <= set(given) else sorted(self._names | set(map(plain_name, others)))
        if len(names) > MAX_CLASSES:
            raise UserError(f"{where} is past the limit of {MAX_CLASSES:,} classes.")
        self._number_of = {name: number for number, name in enumerate(names)}
        return names

    def _numbered(self, label: object) -> Numbered:
        if isinstance(label, list):  # `Labels`, after JSON
            return tuple(self._number_of[value] if isinstance(value, str) else value for value in label[0])
        return label if isinstance(label, int) else self._number_of[str(label)]

    def shards(self, shard_samples: int) -> Iterator[PlannedShard]:
        """The same shards on every call, and in every process."""
        filling = {split: PlannedShard(split, 0, [], []) for split in self.splits}
        sizes: dict[str, int] = defaultdict(int)
        for origin, text in self._database.execute("SELECT origin, entry FROM entries ORDER BY rank"):
            if origin not in self._meaning:
                continue
            split, name = self._meaning[origin]
            entry, shard = Entry(*json.loads(text)), filling[split]
            shard.entries.append(entry)
            shard.labels.append(self._numbered(entry.label if name is None else name))
            sizes[split] += entry.length
            if len(shard.entries) == shard_samples or sizes[split] >= SHARD_BYTES:
                yield shard
                filling[split], sizes[split] = PlannedShard(split, shard.number + 1, [], []), 0
        yield from (shard for shard in filling.values() if shard.entries)
