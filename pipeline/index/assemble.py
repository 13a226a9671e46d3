"""From scans to an index: settle the numbering of the classes, then write the records in shard order."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.cluster.errors import UserError
from vitrail.pipeline.index.layout import RECORD
from vitrail.pipeline.index.scans import LABEL_COLUMNS, Scan, label_columns, rows_of
from vitrail.pipeline.index.writer import IndexWriter, Numbering
from vitrail.pipeline.sources import class_names, shards
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.label_files import SideLabels
from vitrail.pipeline.sources.labels import (
    MAX_CLASSES,
    NEGATIVE,
    Label,
    Labels,
    pair_doubts,
    pairs_are_vectors,
    settled,
)


@dataclass(frozen=True)
class Contents:
    """All that an index is made from."""

    home: str
    scans: list[Scan]
    side: SideLabels | None
    class_names: tuple[str, ...] | None
    class_names_file: str | None
    labelled: bool = True
    separator: str | None = None

    @cached_property
    def forms(self) -> set[str]:
        return {form for scan in self.scans for form in scan.forms}

    def tables(self) -> Iterator[tuple[Scan, pa.Table]]:
        """Each shard's samples, with the labels that they will have."""
        for scan, table in rows_of([scan for scan in self.scans if scan.rows]):
            if self.side:
                names = zip(table["key"].to_pylist(), table["file"].to_pylist(), strict=True)
                table = _relabelled(table, [self._side_label(self.side, scan, *name) for name in names])
            elif set(scan.forms) - {"other"}:
                table = _relabelled(
                    table, list(map(self._settled, *(table[c].to_pylist() for c in LABEL_COLUMNS.names)))
                )
            yield scan, table

    def _side_label(self, side: SideLabels, scan: Scan, key: str, file: str | None) -> Label:
        for name in filter(None, (file, key)):
            if (label := side.find(name, scan.name)) is not None:
                return label
        raise UserError(
            f"{side.name} has no label for sample {key!r} of {self.url(scan)}. Its keys look like {side.example!r}: "
            "`key:` (--key) picks another column. Give a sample the label -1 to leave it out."
        )

    def _settled(self, numbers: list[int], names: list[str]) -> Label:
        is_pair = len(numbers) == 2 and {0, 1}.issuperset(numbers)
        return settled(Labels(tuple(names) or tuple(numbers), pair=is_pair), pairs_are_vectors(self.forms))

    def url(self, scan: Scan) -> str:
        return storage.redact(shards.locate(self.home, scan.name))

    def sample(self, scan: Scan, table: pa.Table, column: str, place: int) -> str:
        """Words for the sample that owns entry `place` of a column's flattened lists."""
        row = pc.list_parent_indices(table[column].combine_chunks())[place].as_py()
        return f"sample {table['key'][row].as_py()!r} of {self.url(scan)}"


def _relabelled(table: pa.Table, labels: list[Label]) -> pa.Table:
    for field, column in zip(LABEL_COLUMNS, label_columns(labels), strict=True):
        table = table.set_column(table.schema.get_field_index(field.name), field, column)
    return table


def _owner(contents: Contents, name: str) -> str:
    found = ((scan, table, _flat(table, "names").index(name).as_py()) for scan, table in contents.tables())
    scan, table, place = next(each for each in found if each[2] >= 0)
    return f"The {contents.sample(scan, table, 'names', place)}" + (
        f", in {contents.side.name}," if contents.side else ""
    )


def _flat(table: pa.Table, column: str) -> pa.Array:
    return table[column].combine_chunks().flatten()


def _numbering(contents: Contents, account: Account) -> Numbering:
    if not contents.labelled:
        return Numbering(classes=0)
    known = contents.class_names or (contents.side.class_names if contents.side else None)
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
                raise UserError(
                    f"The labels in {storage.redact(contents.home)} are past the limit of {MAX_CLASSES:,} classes."
                )
    if numbered and named:
        raise UserError(f"Labels are all numbers or all names, but {numbered} and {named}.")
    if known and largest >= len(known):
        raise UserError(
            f"The {numbered}, but {contents.class_names_file} names {len(known)} classes, 0 to {len(known) - 1}."
        )
    if not known:
        account.doubt(*class_names.check_labels(names, contents.separator, partial(_owner, contents)))
    account.doubt(*class_names.spelt_twice(known or names), *pair_doubts(contents.forms))
    ordered = known or (tuple(sorted(names)) if names else None)
    sources = [contents.side] if contents.side else contents.scans
    fewest = 2 if pairs_are_vectors(contents.forms) else largest + 1
    return Numbering(
        classes=len(ordered) if ordered else max(fewest, *(source.classes for source in sources)),
        names=ordered,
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
    account = Account()
    for scan in scans:
        if scan.account:
            account.add(Account.from_json(scan.account), scan.name if len(scans) > 1 else "")
    numbering = _numbering(contents, account)
    if contents.labelled and not numbering.classes:
        raise UserError(f"No sample in {storage.redact(contents.home)} has a label: all are negative or empty.")
    number_of = {name: i for i, name in enumerate(numbering.names or ())} if numbering.string_labels else None
    # Two processes that index the same shards at once write the same files under the same names.
    made_from = repr([folder.rpartition("/")[2], [(scan.size, scan.content) for scan in scans]])
    salt = int.from_bytes(hashlib.sha256(made_from.encode()).digest()[:6])
    counts: dict[str, int] = {}
    with IndexWriter(folder, salt, numbering) as writer:
        for scan, table in contents.tables():
            labels, kept = _padded_labels(table, number_of)
            if not contents.labelled:
                labels[:] = -1
            if skipped := table["key"].filter(~kept)[:3].to_pylist():
                account.leave_out("image", NEGATIVE, *skipped, count=int((~kept).sum()))
                account.used -= int((~kept).sum())
            records = np.zeros(len(table), RECORD)
            for column in ("offset", "length", "checksum"):
                records[column] = table[column].to_numpy()
            keys, paths = (table[column].combine_chunks().filter(kept) for column in ("key", "file"))
            writer.add(records[kept], labels[kept], keys, paths)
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
        if contents.side:
            account.add(contents.side.account())
        writer.finish(shard_table, dict(fields.most_common(50)), left_out, account)
    for name in set(storage.names(folder)) - {"manifest.json", f"{salt:016x}"}:
        storage.remove(f"{folder}/{name}")
