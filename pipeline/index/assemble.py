"""From scans to an index: settle the numbering of the classes, then write the records in shard order."""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.errors import UserError
from vitrail.pipeline.index.layout import RECORD
from vitrail.pipeline.index.scans import LABEL_COLUMNS, Scan, label_columns, rows_of
from vitrail.pipeline.index.writer import IndexWriter, Numbering
from vitrail.pipeline.sources import origins, shards
from vitrail.pipeline.sources.account import Account
from vitrail.pipeline.sources.classes import Classes, LabelSource, Value, settle_classes
from vitrail.pipeline.sources.label_files import LabelRow, SideLabels
from vitrail.pipeline.sources.labels import (
    NEGATIVE,
    Label,
    Labels,
    pairs_are_vectors,
    settled,
)
from vitrail.pipeline.sources.shards import Source
from vitrail.pipeline.sources.splits import choose_split, find_split


@dataclass(frozen=True)
class IndexInputs:
    """All that an index is made from."""

    home: str
    scans: list[Scan]
    side: SideLabels | None
    class_names: tuple[str, ...] | None
    class_names_file: str | None
    labelled: bool
    source: Source
    shards_are_split: bool  # whether the shards were chosen by the source's `split`

    @cached_property
    def forms(self) -> set[str]:
        """The forms that labels take in any shard: see `labels.forms`."""
        return {form for scan in self.scans for form in scan.forms}

    def tables(self) -> Iterator[tuple[Scan, pa.Table]]:
        """Yield each shard's samples, with the labels that they will have. A label file adds `split` and `is_null`."""
        for scan, table in rows_of([scan for scan in self.scans if scan.rows]):
            if self.side:
                names = zip(table["key"].to_pylist(), table["file"].to_pylist(), strict=True)
                rows = [self._side_row(self.side, scan, *name) for name in names]
                if self.labelled:
                    table = _relabelled(table, [-1 if row.label is None else row.label for row in rows])
                table = table.append_column("split", pa.array([row.split.casefold() for row in rows], pa.string()))
                table = table.append_column("is_null", pa.array([row.label is None for row in rows], pa.bool_()))
            elif set(scan.forms) - {"other"}:
                columns = [table[column].to_pylist() for column in LABEL_COLUMNS.names]
                table = _relabelled(table, list(map(self._settled, *columns)))
            yield scan, table

    def _side_row(self, side: SideLabels, scan: Scan, key: str, file: str | None) -> LabelRow:
        for name in filter(None, (file, key)):
            if row := side.find(name, scan.name):
                return row
        if not (self.labelled or side.has_splits):  # it will be counted as a sample with no caption
            return LabelRow(key, "", None)
        raise UserError(
            f"{side.name} has no label for sample {key!r} of {self.url(scan)}. Its keys look like {side.example!r}: "
            "`key:` (--key) picks another column. Give a sample the label -1 to leave it out."
        )

    def _settled(self, numbers: list[int], names: list[str]) -> Label:
        is_pair = len(numbers) == 2 and {0, 1}.issuperset(numbers)
        return settled(Labels(tuple(names) or tuple(numbers), pair=is_pair), pairs_are_vectors(self.forms))

    def url(self, scan: Scan) -> str:
        """Return a shard's location, without secrets, for a message."""
        return storage.redact(shards.locate(self.home, scan.name))

    def sample(self, scan: Scan, table: pa.Table, column: str, place: int) -> str:
        """Return words for the sample that owns entry `place` of a column's flattened lists."""
        row = pc.list_parent_indices(table[column].combine_chunks())[place].as_py()
        return f"sample {table['key'][row].as_py()!r} of {self.url(scan)}"


def _relabelled(table: pa.Table, labels: list[Label]) -> pa.Table:
    for field, column in zip(LABEL_COLUMNS, label_columns(labels), strict=True):
        table = table.set_column(table.schema.get_field_index(field.name), field, column)
    return table


def _owner(contents: IndexInputs, label: Value) -> str:
    """Return words that name the first sample with this label, for a message."""
    column = "names" if isinstance(label, str) else "numbers"
    matches = ((scan, table, _flat(table, column).index(label).as_py()) for scan, table in contents.tables())
    scan, table, place = next((scan, table, place) for scan, table, place in matches if place >= 0)
    within = f", in {contents.side.name}," if contents.side else ""
    return f"The {contents.sample(scan, table, column, place)}{within}"


def _flat(table: pa.Table, column: str) -> pa.Array:
    return table[column].combine_chunks().flatten()


def _count_labels(contents: IndexInputs) -> dict[str, Counter[Value]]:
    """Return how often each label occurs in each split of the label file. With no splits, there is the one ""."""
    counts = defaultdict[str, Counter[Value]](Counter)
    tallies = defaultdict[str, NDArray[np.int64]](lambda: np.zeros(0, np.int64))  # class numbers may be very many
    for _, table in contents.tables():
        splits = table["split"].unique().to_pylist() if contents.side else [""]
        for split in splits:
            rows = table.filter(pc.equal(table["split"], split)) if contents.side else table
            words, numbers = pc.value_counts(_flat(rows, "names")), _flat(rows, "numbers").to_numpy()
            counts[split].update(dict(zip(words.field(0).to_pylist(), words.field(1).to_pylist(), strict=True)))
            counts[split].update(numbers[numbers < 0].tolist())
            tally = np.bincount(numbers[numbers >= 0], minlength=len(tallies[split]))
            tally[: len(tallies[split])] += tallies[split]
            tallies[split] = tally
    for split, tally in tallies.items():
        counts[split].update({number: int(tally[number]) for number in np.flatnonzero(tally).tolist()})
    return dict(counts)


def _chosen_split(contents: IndexInputs, splits: list[str]) -> str | None:
    """Return the label file's split whose samples are kept, or None to keep all."""
    wanted, side = contents.source.split, contents.side
    if not side or (len(splits) == 1 and (not wanted or contents.shards_are_split)):
        return None
    if not side.has_splits:
        raise UserError(
            f"Neither {contents.source} nor {side.name} is divided into splits, so there is no split {wanted!r}."
        )
    names = {split or "other": split for split in splits}
    chosen = find_split(names, wanted) if wanted else None
    if not chosen:
        raise choose_split(side.name, sorted(names), wanted)
    return names[chosen]


def _numbering(contents: IndexInputs, counts: dict[str, Counter[Value]]) -> tuple[Numbering, Classes]:
    side, scans = contents.side, contents.scans
    if not contents.labelled:
        return Numbering(classes=0), Classes()
    readers = [side] if side else scans
    pair_width = 2 if pairs_are_vectors(contents.forms) else 0
    width = max(pair_width, *(reader.classes for reader in readers))  # of multi-hot vectors
    multi_label = any(reader.multi_label for reader in readers)
    source = LabelSource(
        side.name if side else storage.redact(contents.home),
        partial(_owner, contents),
        listed=contents.class_names or (side.class_names if side else None),
        listed_in=storage.redact(contents.class_names_file or ""),
        in_file=side is not None,
        column=side.column if side else None,
        guessed=side is not None and side.guessed,
        signed=not side or side.has_negatives,
        multi_label=multi_label,
        numbered=width > 0 or (not side and origins.is_packed(shards.locate(contents.home, scans[0].name))),
        separator=contents.source.label_separator,
    )
    classes = settle_classes(counts, source)
    labels = {label for split_counts in counts.values() for label in split_counts}
    largest = max((label for label in labels if isinstance(label, int)), default=-1)
    count = len(classes.names) if classes.names else max(width, largest + 1)
    return Numbering(count, classes.names, any(isinstance(label, str) for label in labels), multi_label), classes


def _padded_labels(table: pa.Table, number_of: dict[Value, int]) -> tuple[NDArray[np.int32], NDArray[np.bool_]]:
    """Return [n, width] labels padded with -1, and which samples to keep: a negative label means skip.

    `number_of` has the number of each label that is not its own number.
    """
    columns = [table[column].combine_chunks() for column in LABEL_COLUMNS.names]
    lengths = [lists.value_lengths().to_numpy() for lists in columns]
    labels = np.full((len(table), max(1, *(counts.max() for counts in lengths))), -1, np.int32)
    keep = np.ones(len(table), bool)
    for lists, counts in zip(columns, lengths, strict=True):
        values = lists.flatten()
        if number_of:
            coded = values.dictionary_encode()
            distinct = [number_of.get(label, label) for label in coded.dictionary.to_pylist()]
            values = pa.array(distinct, pa.int32()).take(coded.indices)
        numbers = values.cast(pa.int32()).to_numpy()
        labels[np.arange(labels.shape[1]) < counts[:, None]] = numbers
        keep[np.repeat(np.arange(len(table)), counts)[numbers < 0]] = False
    return labels, keep


def _without_repeats(labels: NDArray[np.int32]) -> NDArray[np.int32]:
    """Return each row with its labels once: a sample may have had two spellings of one class."""
    repeated = np.tril(labels[:, :, None] == labels[:, None, :], -1).any(axis=2)
    labels = np.where(repeated, np.int32(-1), labels)
    return np.take_along_axis(labels, np.argsort(labels < 0, axis=1, kind="stable"), axis=1)


def assemble(folder: str, contents: IndexInputs) -> None:
    """Write the index of these scans in `folder`, and remove what earlier builds left there."""
    scans = contents.scans
    account = Account()
    for scan in scans:
        if scan.account:
            account.add(Account.from_json(scan.account), scan.name if len(scans) > 1 else "")
    label_counts = _count_labels(contents) if contents.labelled or contents.side else {}
    split = _chosen_split(contents, list(label_counts))
    numbering, classes = _numbering(contents, label_counts)
    account.doubt(*classes.doubts)
    if contents.labelled and not numbering.classes:
        raise UserError(f"No sample in {storage.redact(contents.home)} has a label: all are negative or empty.")
    number_of = classes.numbers() if numbering.string_labels or classes.renamed else {}
    # Two processes that index the same shards at once write the same files under the same names.
    made_from = repr([folder.rpartition("/")[2], [(scan.size, scan.content) for scan in scans]])
    salt = int.from_bytes(hashlib.sha256(made_from.encode()).digest()[:6])
    counts: dict[str, int] = {}
    left_out = 0
    with IndexWriter(folder, salt, numbering) as writer:
        for scan, table in contents.tables():
            if split is not None:
                table = table.filter(pc.equal(table["split"], split))
                if not len(table):
                    continue
            labels, keep = _padded_labels(table, number_of)
            if classes.renamed and numbering.multi_label:
                labels = _without_repeats(labels)
            if not contents.labelled:
                labels[:] = -1
            if skipped := table["key"].filter(~keep)[:3].to_pylist():
                nulls = table["is_null"].filter(~keep).to_numpy().sum() if contents.side else 0
                account.leave_out("image", NEGATIVE, *skipped, count=int((~keep).sum()), lost=int(nulls))
                account.used -= int((~keep).sum())
            records = np.zeros(len(table), RECORD)
            for column in ("offset", "length", "checksum"):
                records[column] = table[column].to_numpy()
            keys, paths = (table[column].combine_chunks().filter(keep) for column in ("key", "file"))
            writer.add(records[keep], labels[keep], keys, paths)
            counts[scan.name] = int(keep.sum())
            left_out += int((~keep).sum())
        columns = ("name", "size", "stamp", "content", "probe", "problem")
        shard_table = {column: [getattr(scan, column) for scan in scans] for column in columns}
        shard_table["samples"] = [counts.get(scan.name, 0) for scan in scans]
        if not any(counts.values()):
            raise UserError(f"Every sample in {storage.redact(contents.home)} has a negative label, which means skip.")
        fields: Counter[str] = Counter()
        for scan in scans:
            fields.update(scan.fields)
        if contents.side:
            account.add(contents.side.account())
        writer.finish(shard_table, dict(fields.most_common(50)), left_out, account, classes.loss)
    for name in storage.names(folder):
        if re.fullmatch("[0-9a-f]{16}", name) and name != f"{salt:016x}":  # an earlier build's
            storage.remove(f"{folder}/{name}")
