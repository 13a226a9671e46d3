"""Writing an index from a stream of samples, in constant memory."""

import hashlib
import json
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from vitrail.cluster import storage
from vitrail.pipeline.index.layout import FORMAT, KEYS_A_GROUP, label_seals, manifest_check, seals
from vitrail.pipeline.sources.account import Account

PART_SAMPLES = 1 << 22
_KEYS = pa.schema([("id", pa.int64()), ("key", pa.string()), ("file", pa.string())])


@dataclass(frozen=True)
class Numbering:
    """The facts about the labels that must be known before the first record is written."""

    classes: int  # 0 for samples with no labels
    names: tuple[str, ...] | None = None
    string_labels: bool = False
    multi_label: bool = False


class IndexWriter(AbstractContextManager["IndexWriter"]):
    """Writes an index: call `add` with the samples in stored order, then `finish`, which writes the manifest last.

    The index exists once its manifest does.
    """

    def __init__(self, folder: str, salt: int, numbering: Numbering) -> None:
        self._folder, self._salt, self._numbering = folder, salt, numbering
        self._part = ExitStack()
        self._files: dict[str, int] = {}
        self._hashes: dict[str, str] = {}
        self._images, self._labels = hashlib.sha256(), hashlib.sha256()
        self._counts = np.zeros(numbering.classes, np.int64)
        self._first_label_counts = np.zeros(
            numbering.classes + 1, np.int64
        )  # by a sample's first label, the unlabelled at 0
        self._samples = self._bytes = self._equal_neighbours = self._largest = self._flat_length = 0
        self._smallest, self._most_labels, self._last_label = 1 << 32, 1, -2
        self._waiting_keys: list[pa.Table] = []

    def __exit__(self, *error: Any) -> None:
        self._part.__exit__(*error)

    def add(
        self, records: NDArray[np.void], labels: NDArray[np.int32], keys: pa.Array, paths: pa.Array | None = None
    ) -> None:
        """Append samples. `records` have their offset, length and checksum set.

        `labels` is [n, any width], padded with -1.
        """
        names = pa.table({"key": keys, "file": pa.nulls(len(keys), pa.string()) if paths is None else paths})
        done = 0
        while done < len(records):
            if self._samples % PART_SAMPLES == 0:
                self._start_part()
            count = min(len(records) - done, PART_SAMPLES - self._samples % PART_SAMPLES)
            self._write(records[done : done + count].copy(), labels[done : done + count], names.slice(done, count))
            done += count

    def _url(self, name: str) -> str:
        return f"{self._folder}/{self._salt:016x}/{name}"

    def _open(self, name: str) -> Any:
        draft = self._part.enter_context(storage.staged(self._url(name)))
        self._part.callback(lambda: self._files.update({name: draft.stat().st_size}))
        return self._part.enter_context(draft.open("wb"))

    def _start_part(self) -> None:
        self._end_part()
        part = self._samples // PART_SAMPLES
        self._records_file = self._open(f"records-{part:05}.bin")
        if self._numbering.multi_label:
            self._labels_file, self._flat_length = self._open(f"labels-{part:05}.bin"), 0
        self._keys_file = self._part.enter_context(
            pq.ParquetWriter(
                self._open(f"keys-{part:05}.parquet"),
                _KEYS,
                compression="zstd",
                use_dictionary=False,
                column_encoding={"id": "DELTA_BINARY_PACKED", "key": "PLAIN", "file": "PLAIN"},
                write_statistics=False,
                write_page_checksum=True,
            )
        )

    def _end_part(self) -> None:
        self._flush_keys(whole_groups=False)
        self._part.close()

    def _flush_keys(self, whole_groups: bool) -> None:
        if not self._waiting_keys:
            return
        table = pa.concat_tables(self._waiting_keys)
        ready = len(table) // KEYS_A_GROUP * KEYS_A_GROUP if whole_groups else len(table)
        if ready:
            self._keys_file.write_table(table.slice(0, ready), row_group_size=KEYS_A_GROUP)
        self._waiting_keys = [table.slice(ready).combine_chunks()] if ready < len(table) else []

    def _write(self, records: NDArray[np.void], labels: NDArray[np.int32], names: pa.Table) -> None:
        ids = np.arange(self._samples, self._samples + len(records))
        if self._numbering.multi_label:
            counts = (labels >= 0).sum(axis=1, dtype=np.int32)
            rows = np.column_stack([label_seals(labels, ids, self._salt), counts, labels]).astype("<i4")
            not_padding = np.arange(rows.shape[1]) < counts[:, None] + 2
            records["label"] = self._flat_length + np.cumsum(counts + 2) - (counts + 2)
            self._flat_length += self._labels_file.write(rows[not_padding].tobytes()) // 4
            self._labels.update(rows[:, 1:][not_padding[:, 1:]].tobytes())
            self._most_labels = max(self._most_labels, int(counts.max()))
        else:
            records["label"] = labels[:, 0]
            self._labels.update(labels[:, 0].astype("<i4").tobytes())
        records["seal"] = seals(records, ids, self._salt)
        self._records_file.write(records.data)
        # Offsets and keys are left out: the same images and labels in the same order train the same.
        self._images.update(records.view("<u8")[1::3].tobytes())
        self._waiting_keys.append(pa.table([ids, *names.columns], schema=_KEYS))
        self._flush_keys(whole_groups=True)
        self._count(records["length"], labels)

    def _count(self, lengths: NDArray[np.uint32], labels: NDArray[np.int32]) -> None:
        first = labels[:, 0]
        np.add.at(self._counts, labels[labels >= 0], 1)
        np.add.at(self._first_label_counts, first + 1, 1)
        self._equal_neighbours += int((first[1:] == first[:-1]).sum())
        if first[0] == self._last_label:
            self._equal_neighbours += 1
        self._last_label = int(first[-1])
        self._bytes += int(lengths.sum(dtype=np.int64))
        self._smallest, self._largest = min(self._smallest, int(lengths.min())), max(self._largest, int(lengths.max()))
        self._samples += len(first)

    def _mixing(self) -> float:
        """Return how often neighbours differ in class, over how often they would if shuffled: 1 is mixed, 0 sorted."""
        samples, firsts = self._samples, self._first_label_counts.astype(np.float64)
        shuffled = (samples - 1) - float((firsts * (firsts - 1)).sum()) / samples
        return min(1.0, (samples - 1 - self._equal_neighbours) / shuffled) if shuffled > 0.5 else 1.0

    def _write_json(self, name: str, content: dict[str, Any]) -> None:
        data = json.dumps(content, separators=(",", ":")).encode()
        storage.write(self._url(name), data)
        self._files[name], self._hashes[name] = len(data), hashlib.sha256(data).hexdigest()

    def finish(
        self,
        shard_table: dict[str, list[Any]],
        fields: dict[str, int],
        left_out: int,
        account: Account,
        loss: str | None = None,
    ) -> None:
        """Close the last part, and write the tables of shards and classes and then the manifest."""
        self._end_part()
        numbering = self._numbering
        self._write_json("shards.json", shard_table)
        self._write_json("classes.json", {"names": numbering.names, "counts": self._counts.tolist()})
        identity = [self._images.hexdigest(), self._labels.hexdigest(), numbering.classes, numbering.names]
        manifest = {
            "digest": hashlib.sha256(json.dumps(identity).encode()).hexdigest(),
            "salt": self._salt,
            "samples": self._samples,
            "left_out": left_out,
            "shards": len(shard_table["name"]),
            "classes": numbering.classes,
            "string_labels": numbering.string_labels,
            "multi_label": numbering.multi_label,
            "most_labels": self._most_labels,
            "image_bytes": self._bytes,
            "smallest_image": self._smallest,
            "largest_image": self._largest,
            "mixing": self._mixing(),
            "fields": fields,
            "account": account.to_json(),
            "loss": loss,
            "part_samples": PART_SAMPLES,
            "files": self._files,
            "hashes": self._hashes,
        }
        storage.write_json(f"{self._folder}/manifest.json", FORMAT, {**manifest, "check": manifest_check(manifest)})
