"""From scans to an index: settle the numbering of the classes, then write the records in shard order."""

import hashlib
import logging
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.index.reader import RECORD
from vitrail.pipeline.index.scans import Scan, rows_of
from vitrail.pipeline.index.writer import IndexWriter, Numbering
from vitrail.pipeline.sources import shards
from vitrail.pipeline.sources.label_files import SideLabels
from vitrail.pipeline.sources.labels import MAX_CLASSES

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Contents:
    """All that an index is made from."""

    home: str
    scans: list[Scan]
    side: SideLabels | None
    class_names: tuple[str, ...] | None
    class_names_file: str | None

    def tables(self) -> Iterator[tuple[Scan, pa.Table]]:
        for scan, table in rows_of([scan for scan in self.scans if scan.rows]):
            yield scan, self.side.attach(table, self.url(scan)) if self.side else table

    def url(self, scan: Scan) -> str:
        return storage.redact(shards.locate(self.home, scan.name))

    def sample(self, scan: Scan, table: pa.Table, column: str, place: int) -> str:
        """Words for the sample that owns entry `place` of a column's flattened lists."""
        row = pc.list_parent_indices(table[column].combine_chunks())[place].as_py()
        return f"sample {table['key'][row].as_py()!r} of {self.url(scan)}"


def _flat(table: pa.Table, column: str) -> pa.Array:
    return table[column].combine_chunks().flatten()


def _numbering(contents: Contents) -> Numbering:
    known = contents.class_names
    allowed = set(known or ())
    largest, names = -1, set[str]()
    numbered = named = None
    for scan, table in contents.tables():
        numbers = _flat(table, "numbers").to_numpy()
        if len(numbers) and numbers.max() > largest:
            largest = int(numbers.max())
            numbered = f"{contents.sample(scan, table, 'numbers', int(numbers.argmax()))} has the label {largest}"
        words = _flat(table, "names")
        if new := set(words.unique().to_pylist()) - names:
            names |= new
            word = min(new - allowed or new)
            named = f"{contents.sample(scan, table, 'names', words.index(word).as_py())} has the label {word!r}"
            if known and word not in allowed:
                raise UserError(f"The {named}, which is not in {contents.class_names_file}.")
            if len(names) > MAX_CLASSES:
                raise UserError(f"The labels in {contents.home} are past the limit of {MAX_CLASSES:,} classes.")
    if numbered and named:
        raise UserError(f"Labels are all numbers or all names, but {numbered} and {named}.")
    if known and largest >= len(known):
        raise UserError(
            f"The {numbered}, but {contents.class_names_file} names {len(known)} classes, 0 to {len(known) - 1}."
        )
    spellings = Counter(name.casefold() for name in names)
    if alike := sorted(name for name in names if spellings[name.casefold()] > 1):
        log.warning("Some labels differ only in letter case, and are separate classes: %s", ", ".join(alike[:10]))
    class_names = known or (tuple(sorted(names)) if names else None)
    sources = [contents.side] if contents.side else contents.scans
    return Numbering(
        classes=len(class_names) if class_names else max(largest + 1, *(source.classes for source in sources)),
        names=class_names,
        string_labels=bool(names),
        multi_label=any(source.multi_label for source in sources),
    )


def _padded_labels(table: pa.Table, number_of: dict[str, int] | None) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """[n, width] labels padded with -1, and which samples to keep: a negative label means skip."""
    lists = table["numbers"].combine_chunks()
    values = lists.flatten().to_numpy()
    kept = np.ones(len(table), bool)
    kept[np.repeat(np.arange(len(table)), lists.value_lengths().to_numpy())[values < 0]] = False
    if number_of is not None:
        lists = table["names"].combine_chunks()
        words = lists.flatten().dictionary_encode()
        values = np.array([number_of[word] for word in words.dictionary.to_pylist()], int)[words.indices.to_numpy()]
    counts = lists.value_lengths().to_numpy()
    labels = np.full((len(table), max(1, counts.max())), -1, np.int32)
    labels[np.arange(labels.shape[1]) < counts[:, None]] = values
    return labels, kept


def assemble(folder: str, contents: Contents) -> None:
    scans = contents.scans
    numbering = _numbering(contents)
    if not numbering.classes:
        raise UserError(f"No sample in {storage.redact(contents.home)} has a label: all are negative or empty.")
    number_of = {name: i for i, name in enumerate(numbering.names or ())} if numbering.string_labels else None
    # Two processes that index the same shards at once write the same files under the same names.
    made_from = repr([folder.rpartition("/")[2], [(scan.size, scan.content) for scan in scans]])
    salt = int.from_bytes(hashlib.sha256(made_from.encode()).digest()[:6])
    counts: dict[str, int] = {}
    with IndexWriter(folder, salt, numbering) as writer:
        for scan, table in contents.tables():
            labels, kept = _padded_labels(table, number_of)
            records = np.zeros(len(table), RECORD)
            for column in ("offset", "length", "checksum"):
                records[column] = table[column].to_numpy()
            writer.add(records[kept], labels[kept], table["key"].combine_chunks().filter(kept))
            counts[scan.name] = int(kept.sum())
        columns = ("name", "size", "stamp", "content", "probe", "problem")
        shard_table = {column: [getattr(scan, column) for scan in scans] for column in columns}
        shard_table["samples"] = [counts.get(scan.name, 0) for scan in scans]
        if not any(counts.values()):
            raise UserError(f"Every sample in {storage.redact(contents.home)} has a negative label, which means skip.")
        fields: Counter[str] = Counter()
        for scan in scans:
            fields.update(scan.fields)
        left_out = sum(scan.rows for scan in scans) - sum(counts.values())
        writer.finish(shard_table, dict(fields.most_common(50)), left_out)
    if left_out:
        log.info("%s samples have a negative label and are left out.", f"{left_out:,}")
    for name in set(storage.names(folder)) - {"manifest.json", f"{salt:016x}"}:
        storage.remove(f"{folder}/{name}")
